//! Serves a host folder to a guest over vhost-user-fs, from a confined process of its own.
//!
//! The server is the calling program, executed again, so that program's `main` must begin with
//!
//! ```no_run
//! if tallyvm_share::is_server() {
//!     tallyvm_share::main()
//! }
//! ```
//!
//! The guest's kernel writes the requests and is not trusted. Two walls keep it inside the
//! export, and either is meant to be enough: `guard` vets each request, and `confine` has the
//! host's kernel refuse whatever gets past.

mod backend;
mod confine;
mod guard;
mod nodes;
mod serve;

use std::io::{self, BufRead, BufReader};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command};

use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr};

pub use serve::main;

/// The server's `argv[0]`. Its arguments are the access mode, the folder, and perhaps [`NO_JAIL`].
const PROGRAM_NAME: &str = "tallyvm-share";
const READ_ONLY: &str = "ro";
const READ_WRITE: &str = "rw";
const NO_JAIL: &str = "no-jail";
/// The line with which the server reports success. Any other says what went wrong.
const READY: &str = "ready";

/// A host folder to serve.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Export {
    /// The folder, with all that is mounted below it. Under `/`, the guest finds `/proc`, `/sys`
    /// and `/dev` empty.
    pub path: PathBuf,
    /// Whether the guest may change it. A guest caches a read-only export for as long as it
    /// runs, and sees the host's changes to a writable one within a second.
    pub writable: bool,
    /// Whether its server runs under a seccomp filter.
    pub is_jailed: bool,
}

/// Why an export cannot be served.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The host would not give us a socket or a process.
    #[error("cannot start the file server")]
    Spawn(#[from] io::Error),
    /// The server started and gave up.
    #[error("cannot share {}: {reason}", path.display())]
    Refused {
        /// The export's folder.
        path: PathBuf,
        /// What the server said.
        reason: String,
    },
}

/// A running file server. It ends when this is dropped, or when the process that holds this dies.
#[derive(Debug)]
pub struct Server {
    process: Child,
    /// The server exits when this closes. Unlike a parent-death signal, that survives its
    /// changes of user and the end of the thread that spawned it.
    lifeline: UnixStream,
}

impl Server {
    /// Starts a server. The stream is the front end's side of a vhost-user-fs connection with a
    /// high-priority queue and one request queue.
    pub fn spawn(export: &Export) -> Result<(Self, UnixStream), Error> {
        let (listener, front_end) = connected_listener()?;
        let (lifeline, servers_end) = UnixStream::pair()?;
        let process = Command::new("/proc/self/exe")
            .arg0(PROGRAM_NAME)
            .arg(if export.writable {
                READ_WRITE
            } else {
                READ_ONLY
            })
            .arg(&export.path)
            .args((!export.is_jailed).then_some(NO_JAIL))
            .stdin(listener)
            .stdout(OwnedFd::from(servers_end))
            // Out of the foreground group: Ctrl-C is for the guest, which still needs its files.
            .process_group(0)
            .spawn()?;
        let server = Self { process, lifeline };

        let mut verdict = String::new();
        BufReader::new(&server.lifeline).read_line(&mut verdict)?;
        let reason = match verdict.trim_end() {
            READY => return Ok((server, front_end)),
            "" => "the file server died while starting",
            reason => reason,
        };
        Err(Error::Refused {
            path: export.path.clone(),
            reason: reason.to_owned(),
        })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // It buffers nothing: a write that the guest saw complete is in the host's page cache.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Whether [`Server::spawn`] started this process, which must then call [`main`].
pub fn is_server() -> bool {
    std::env::args_os()
        .next()
        .is_some_and(|name| name == PROGRAM_NAME)
}

/// A listening socket, and the connection that its first `accept` will return.
///
/// The vhost-user library takes a listener, not half of a socket pair. Anyone may connect to an
/// abstract address, but a backlog of zero holds a single connection: if ours goes through
/// without blocking, nobody is ahead of it.
fn connected_listener() -> io::Result<(OwnedFd, UnixStream)> {
    let new_socket = |flags| socket::socket(AddressFamily::Unix, SockType::Stream, flags, None);

    let listener = new_socket(SockFlag::SOCK_CLOEXEC)?;
    socket::bind(listener.as_raw_fd(), &UnixAddr::new_unnamed())?;
    socket::listen(&listener, Backlog::new(0)?)?;
    let address: UnixAddr = socket::getsockname(listener.as_raw_fd())?;

    let stream = UnixStream::from(new_socket(
        SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK,
    )?);
    socket::connect(stream.as_raw_fd(), &address)?;
    stream.set_nonblocking(false)?;
    Ok((listener, stream))
}

#[cfg(test)]
mod tests {
    use nix::errno::Errno;

    use super::*;

    #[test]
    fn the_listener_has_room_for_nobody_else() {
        let (listener, _ours) = connected_listener().unwrap();
        let address: UnixAddr = socket::getsockname(listener.as_raw_fd()).unwrap();
        let flags = SockFlag::SOCK_NONBLOCK;
        let other = socket::socket(AddressFamily::Unix, SockType::Stream, flags, None).unwrap();
        assert_eq!(
            socket::connect(other.as_raw_fd(), &address),
            Err(Errno::EAGAIN)
        );
    }
}
