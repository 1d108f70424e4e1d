//! A plain, blocking connection to the broker.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockType, UnixAddr, sockopt};
use nix::sys::time::TimeVal;
use vmm_sys_util::sock_ctrl_msg::ScmSocket;

use crate::protocol::{
    self, ExtraReply, ExtraRequest, MAX_REPLY, MAX_REQUEST, Malformed, Reply, Request,
};

/// Longer than the broker waits for etcd.
const TIMEOUT: Duration = Duration::from_secs(15);

/// Why the broker did not do it.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// It is not there, or has stopped answering.
    #[error("the broker cannot be reached: {0}")]
    Down(#[from] io::Error),
    /// It has said no, for this reason.
    #[error("{0}")]
    Refused(String),
    /// One side cannot read the other.
    #[error("a message to or from the broker is bad: {0}")]
    Malformed(#[from] Malformed),
    /// It has answered another question.
    #[error("the broker's answer makes no sense; use the same tallyvm on both sides")]
    Unexpected,
}

/// A connection to the broker.
pub struct Connection(UnixStream);

impl Connection {
    /// A stream to the socket at `path`. A broker that has stopped accepting cannot hold it up.
    pub fn dial(path: &Path) -> io::Result<UnixStream> {
        let flags = SockFlag::SOCK_CLOEXEC;
        let socket = socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
        let timeout = TimeVal::new(TIMEOUT.as_secs() as _, 0);
        socket::setsockopt(&socket, sockopt::SendTimeout, &timeout)?;
        socket::connect(socket.as_raw_fd(), &UnixAddr::new(path)?)?;
        Ok(socket.into())
    }

    /// Takes over a stream that leads to the broker.
    pub fn new(stream: UnixStream) -> io::Result<Self> {
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.set_write_timeout(Some(TIMEOUT))?;
        Ok(Self(stream))
    }

    /// Makes a request, and gives its reply. A refusal is an error, and new terms are passed over.
    pub fn call(&mut self, request: &Request) -> Result<Reply, Error> {
        self.send(request)?;
        loop {
            match self.receive()? {
                (Reply::Terms(_), _) => {}
                (Reply::Refused { reason }, _) => return Err(Error::Refused(reason)),
                (reply, _) => return Ok(reply),
            }
        }
    }

    /// The same for the further requests, on a connection that has no lease.
    pub fn call_extra(&mut self, request: &ExtraRequest) -> Result<ExtraReply, Error> {
        self.write(request)?;
        match self.read()?.0 {
            ExtraReply::Refused { reason } => Err(Error::Refused(reason)),
            reply => Ok(reply),
        }
    }

    /// Sends one message. If that fails, the broker has not had the whole of it.
    pub fn send(&mut self, request: &Request) -> Result<(), Error> {
        self.write(request)
    }

    fn write(&mut self, request: &impl serde::Serialize) -> Result<(), Error> {
        let bytes = protocol::encode(request);
        if bytes.len() > MAX_REQUEST {
            return Err(Malformed::TooLarge(bytes.len(), MAX_REQUEST).into());
        }
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            match socket::send(self.0.as_raw_fd(), rest, MsgFlags::MSG_NOSIGNAL) {
                Err(Errno::EINTR) => {}
                sent => rest = &rest[sent.map_err(|errno| explain(errno.into()))?..],
            }
        }
        Ok(())
    }

    /// Waits for one message, and any descriptor that comes with it.
    pub fn receive(&mut self) -> Result<(Reply, Option<OwnedFd>), Error> {
        self.read()
    }

    fn read<T: serde::de::DeserializeOwned>(&mut self) -> Result<(T, Option<OwnedFd>), Error> {
        let mut header = [[0; 4]; 2];
        let (length, file) = self.first_bytes(header.as_flattened_mut())?;
        (self.0.read_exact(&mut header.as_flattened_mut()[length..])).map_err(explain)?;
        let mut body = vec![0; protocol::body_size(header, MAX_REPLY)?];
        self.0.read_exact(&mut body).map_err(explain)?;
        let reply = serde_json::from_slice(&body).map_err(Malformed::from)?;
        Ok((reply, file.map(OwnedFd::from)))
    }

    fn first_bytes(&self, into: &mut [u8]) -> io::Result<(usize, Option<File>)> {
        loop {
            match self.0.recv_with_fd(into) {
                Err(error) if error.errno() == Errno::EINTR as i32 => {}
                Err(error) => return Err(explain(error.into())),
                Ok((length, file)) => {
                    if let Some(file) = &file {
                        fcntl(file, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
                    }
                    return Ok((length, file));
                }
            }
        }
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn explain(error: io::Error) -> io::Error {
    match error.kind() {
        io::ErrorKind::WouldBlock => io::Error::new(io::ErrorKind::TimedOut, "it does not answer"),
        io::ErrorKind::UnexpectedEof => io::Error::new(error.kind(), "it has hung up"),
        _ => error,
    }
}
