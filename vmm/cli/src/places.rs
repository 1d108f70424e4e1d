//! Where the broker is, and whether this host insists on it.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use nix::unistd::geteuid;
use tallyvm_images::lab::HOST_CONFIG_FOLDER;

const SYSTEM_SOCKET: &str = "/run/tallyvm-broker/socket";
const LARGEST_CONFIG: u64 = 64 << 10;

/// The broker that root has named for every VM. A file that cannot be trusted or read is an error,
/// since it may have been meant to name one.
pub(crate) fn required_broker() -> anyhow::Result<Option<PathBuf>> {
    let path = Path::new(HOST_CONFIG_FOLDER).join("config.toml");
    let read = |file: File| {
        let metadata = file.metadata()?;
        ensure!(
            metadata.uid() == 0 && metadata.mode() & 0o022 == 0,
            "others than root can change it; give it to root, with mode 644"
        );
        let mut bytes = Vec::new();
        file.take(LARGEST_CONFIG).read_to_end(&mut bytes)?;
        Ok(vpmu_broker::named_socket(&bytes)?)
    };
    match File::open(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => bail!("cannot read {}: {error}; give it mode 644", path.display()),
        Ok(file) => read(file).with_context(|| path.display().to_string()),
    }
}

/// The broker that this user means without naming one.
pub(crate) fn usual_broker() -> anyhow::Result<PathBuf> {
    let own = || own_broker_socket().ok().filter(|socket| socket.exists());
    Ok(required_broker()?
        .or_else(own)
        .unwrap_or(SYSTEM_SOCKET.into()))
}

/// Where a broker that this user starts listens.
pub(crate) fn own_broker_socket() -> anyhow::Result<PathBuf> {
    match geteuid().is_root() {
        true => Ok(required_broker()?.unwrap_or(SYSTEM_SOCKET.into())),
        false => Ok(broker_state()?.join("socket")),
    }
}

pub(crate) fn broker_state() -> anyhow::Result<PathBuf> {
    if geteuid().is_root() {
        return Ok("/var/lib/tallyvm".into());
    }
    let chosen = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from);
    let usual = || std::env::home_dir().map(|home| home.join(".local/state"));
    let folder = chosen.filter(|folder| folder.is_absolute()).or_else(usual);
    Ok(folder
        .context("you have no home folder; give --state and --socket")?
        .join("tallyvm"))
}

/// What to say of a broker that has not done it.
pub(crate) fn broker_failure(socket: &Path, error: vpmu_lease::Error) -> anyhow::Error {
    match error {
        vpmu_lease::Error::Down(error)
            if matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::WouldBlock) =>
        {
            anyhow!(
                "the broker at {} is stuck, and may yet do as it was asked; resume or restart it, then check",
                socket.display()
            )
        }
        vpmu_lease::Error::Down(error) => anyhow!(
            "no broker answers at {}: {error}; start `tallyvm broker`, or name its socket with --broker",
            socket.display()
        ),
        error => anyhow!(crate::text::inert(&error.to_string())),
    }
}
