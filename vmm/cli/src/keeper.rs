//! A VM's keeper process: serves its API, and removes its files even if the VMM is killed.
//!
//! The jailed VMM could write no snapshot. So the API is a client of the control socket, like any command.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitCode, Stdio};
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Context, anyhow};
use nix::unistd::getppid;
use tallyvm_machine::control::{self, Name};

use crate::api;
use crate::process::fatal_signals;

const PROGRAM_NAME: &str = "tallyvm-keeper";

/// The VMM's end. Dropping it waits until the API's socket is gone.
pub(crate) struct Keeper {
    process: Child,
    /// Gets a byte if the VMM ends in good order, and closes in any case.
    lifeline: UnixStream,
}

impl Keeper {
    pub(crate) fn spawn(vm: &Name, api: Option<&Path>) -> anyhow::Result<Self> {
        let listener = api.map(listen).transpose()?;
        let (lifeline, theirs) = UnixStream::pair()?;
        let process = Command::new("/proc/self/exe")
            .arg0(PROGRAM_NAME)
            .args([vm.to_string(), std::process::id().to_string()])
            .args(api)
            .stdin(listener.map_or(Stdio::null(), |it| OwnedFd::from(it).into()))
            .stdout(OwnedFd::from(theirs))
            // Ctrl-C is for the guest.
            .process_group(0)
            .spawn()
            .context("cannot start the VM's keeper process")?;
        Ok(Self { process, lifeline })
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        let _ = self.lifeline.write_all(&[0]);
        let _ = self.process.wait();
    }
}

/// Takes the place of a socket that nobody serves, but of nothing else.
fn listen(path: &Path) -> anyhow::Result<UnixListener> {
    let is_stale = path
        .symlink_metadata()
        .is_ok_and(|it| it.file_type().is_socket())
        && UnixStream::connect(path).is_err_and(|it| it.kind() == ErrorKind::ConnectionRefused);
    if is_stale {
        let _ = fs::remove_file(path);
    }
    let private = |it| fs::set_permissions(path, PermissionsExt::from_mode(0o600)).map(|()| it);
    UnixListener::bind(path).and_then(private).map_err(|error| {
        let path = path.display();
        match error.kind() {
            ErrorKind::AddrInUse => anyhow!("cannot listen on {path}: it is in use, as a file or another VM's socket; give --api a new path"),
            _ => anyhow!("cannot listen on {path}: {error}; give --api a path of under 108 bytes, in a folder that exists and that you may write to"),
        }
    })
}

/// Whether a VMM has started this process as its keeper, which must then call [`main`].
pub(crate) fn is_keeper() -> bool {
    env::args_os()
        .next()
        .is_some_and(|name| name == PROGRAM_NAME)
}

pub(crate) fn main() -> anyhow::Result<ExitCode> {
    let word = |index| {
        env::args_os()
            .nth(index)
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned()
    };
    let (vm, vmm): (Name, i32) = (word(1).parse()?, word(2).parse()?);
    nix::sys::prctl::set_name(c"tallyvm-keeper")?;
    // It ends after its VMM. Past `ulimit -f` a snapshot's write is to fail.
    for signal in fatal_signals().into_iter().chain([libc::SIGXFSZ]) {
        signal_hook::flag::register(signal, Arc::default())?;
    }
    let mut lifeline = UnixStream::from(io::stdout().as_fd().try_clone_to_owned()?);
    let socket = env::args_os().nth(3).map(PathBuf::from);
    let serve = |_| api::Server::start(io::stdin().as_fd().try_clone_to_owned()?.into(), vm);
    let server = socket.as_ref().map(serve).transpose();

    let was_killed = lifeline.read_exact(&mut [0]).is_err();
    socket.inspect(|socket| _ = fs::remove_file(socket));
    if was_killed {
        // Its lock may outlast its sockets by a moment.
        while getppid().as_raw() == vmm {
            thread::sleep(Duration::from_millis(10));
        }
        control::sweep();
    }
    server?.into_iter().for_each(api::Server::finish);
    Ok(ExitCode::SUCCESS)
}
