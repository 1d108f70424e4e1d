//! The server process. Its standard input is the listener and its standard output the lifeline.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Duration;
use std::{env, process, thread};

use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::geteuid;
use vhost::vhost_user::Listener;
use vhost_user_backend::VhostUserDaemon;
use virtiofsd::filesystem::FileSystem;
use virtiofsd::passthrough::read_only::PassthroughFsRo;
use virtiofsd::passthrough::{CachePolicy, Config, PassthroughFs};
use vm_memory::GuestMemoryMmap;

use crate::backend::{Backend, Memory};
use crate::guard::{Guard, Rules};
use crate::nodes::Nodes;
use crate::{Export, NO_JAIL, PROGRAM_NAME, READ_WRITE, READY, confine};

/// Descriptors kept from the guest, for memory regions, event fds and a request's temporaries.
const RESERVED_FDS: u64 = 128;
/// The kernel's default for `fs.nr_open`, above which not even root can go.
const MOST_FDS: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("the file server is started by tallyvm, not by hand")]
    Usage,
    #[error("it is not a folder; share the folder that holds it")]
    NotAFolder,
    #[error("cannot open /proc/self/fd ({0}); mount /proc")]
    Proc(io::Error),
    #[error(transparent)]
    Confine(#[from] confine::Error),
    #[error(transparent)]
    Jail(#[from] tallyvm_jail::Error),
    #[error("vhost-user: {0}")]
    Daemon(vhost_user_backend::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Serves the export that the arguments name, until the front end or the parent goes away.
pub fn main() -> ! {
    if let Err(error) = run() {
        let _ = writeln!(io::stdout(), "{error}");
        process::exit(1);
    }
    process::exit(0)
}

fn run() -> Result<(), Error> {
    // Otherwise `top` would show "exe".
    let _ = prctl::set_name(c"tallyvm-share");

    let arguments: Vec<_> = env::args_os().collect();
    let [_, mode, path, rest @ ..] = arguments.as_slice() else {
        return Err(Error::Usage);
    };
    let export = Export {
        path: fs::canonicalize(path)?,
        writable: mode == READ_WRITE,
        is_jailed: rest != [NO_JAIL],
    };
    if !export.path.is_dir() {
        return Err(Error::NotAFolder);
    }
    let rules = Rules {
        whole_host: export.path.parent().is_none(),
        impersonate: geteuid().is_root(),
        writable: export.writable,
    };

    let (cache_policy, timeout) = if export.writable {
        (CachePolicy::Auto, Duration::from_secs(1))
    } else {
        (CachePolicy::Always, Duration::from_secs(24 * 60 * 60))
    };
    let descriptors = raise_fd_limit()?.saturating_sub(RESERVED_FDS);
    let config = Config {
        cache_policy,
        entry_timeout: timeout,
        attr_timeout: timeout,
        // Confinement leaves us in the export.
        root_dir: ".".into(),
        // overlayfs will not cross the automount points that announced submounts become.
        announce_submounts: false,
        proc_sfd_rawfd: Some(File::open("/proc/self/fd").map_err(Error::Proc)?),
        guest_fd_limit: descriptors,
        ..Config::default()
    };

    confine::enter(&export)?;
    if export.writable {
        let files = Guard::new(PassthroughFs::new(config)?, rules);
        serve(Nodes::new(files, descriptors), export.is_jailed)
    } else {
        let files = Guard::new(PassthroughFsRo::new(config)?, rules);
        serve(Nodes::new(files, descriptors), export.is_jailed)
    }
}

/// The more descriptors, the fewer nodes have to be looked up again. Returns the new limit.
fn raise_fd_limit() -> io::Result<u64> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    if hard < MOST_FDS && setrlimit(Resource::RLIMIT_NOFILE, MOST_FDS, MOST_FDS).is_ok() {
        return Ok(MOST_FDS);
    }
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?;
    Ok(hard)
}

fn serve<F>(files: F, is_jailed: bool) -> Result<(), Error>
where
    F: FileSystem + Send + Sync + 'static,
{
    let memory = Memory::new(GuestMemoryMmap::new());
    let backend = Arc::new(Backend::new(files, memory.clone()));
    let mut daemon =
        VhostUserDaemon::new(PROGRAM_NAME.into(), backend, memory).map_err(Error::Daemon)?;
    let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    daemon
        .start(&mut Listener::from(listener))
        .map_err(Error::Daemon)?;

    let mut lifeline = UnixStream::from(io::stdout().as_fd().try_clone_to_owned()?);
    if is_jailed {
        tallyvm_jail::enter(tallyvm_jail::Role::FileServer)?;
    }
    writeln!(lifeline, "{READY}")?;
    thread::Builder::new()
        .name("lifeline".into())
        .spawn(move || {
            let _ = io::copy(&mut lifeline, &mut io::sink());
            process::exit(0)
        })?;

    // However the connection ends, the front end knows more about it than we do.
    let _ = daemon.wait();
    Ok(())
}
