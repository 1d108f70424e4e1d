//! The control socket, through which `ps`, `stop` and the profiler reach a running VM.
//!
//! A VM [claims](Claim) a name in its user's runtime folder and [serves](Server) requests under
//! it. Clients [find](running) it there. Nothing here knows what a VM is: requests go to a
//! [`Service`], which may as well pass them on to a VM elsewhere.

mod name;
mod protocol;
mod registry;
mod server;
#[cfg(test)]
mod tests;

use std::io;
use std::path::PathBuf;

pub use name::Name;
pub use protocol::{
    AnyRequest, ExtraRequest, Request, Response, Sampling, Status, exchange, receive, send,
};
pub use registry::{
    Claim, RUNTIME_DIR_VARIABLE, Vm, default_socket_path, running, runtime_folder, sweep,
};
pub use server::{Answer, Client, Server, Service};

/// Why a VM cannot be named, found or spoken to.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The text cannot be a VM's name.
    #[error(
        "a name is 1 to {} letters, digits, '.', '_' or '-', and starts with a letter or digit",
        Name::MAX_LEN
    )]
    BadName,
    /// A running VM of this user has the name.
    #[error(
        "a VM named {0} is already running; choose another name, or end it with `tallyvm stop {0}`"
    )]
    NameInUse(Name),
    /// Somebody else could tamper with the runtime folder.
    #[error(
        "{} is not a folder private to you; remove it, or set {RUNTIME_DIR_VARIABLE} to another place",
        .0.display()
    )]
    NotPrivate(PathBuf),
    /// The runtime folder cannot be used.
    #[error("cannot use {} (set {RUNTIME_DIR_VARIABLE} to choose another place)", .0.display())]
    Folder(PathBuf, #[source] io::Error),
    /// The socket in a user's folder is served by another user.
    #[error("its control socket belongs to another user")]
    Impostor,
    /// The other side took too long.
    #[error("it does not answer; if it is suspended, resume it with `fg` or `kill -CONT`")]
    Timeout,
    /// The other side speaks another version of the protocol.
    #[error("it speaks version {0} of the control protocol; use the tallyvm that started it")]
    Version(u32),
    /// A message is larger than the protocol allows.
    #[error("a control message of {0} bytes is too large")]
    TooLarge(usize),
    /// A message is not one that this version knows.
    #[error("unintelligible control message")]
    Malformed(#[from] serde_json::Error),
    /// The socket failed.
    #[error("the control socket failed")]
    Io(#[source] io::Error),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => Self::Timeout,
            _ => Self::Io(error),
        }
    }
}

impl From<nix::Error> for Error {
    fn from(errno: nix::Error) -> Self {
        io::Error::from(errno).into()
    }
}
