//! A socket that a VM talks on, read without ever waiting for it.

use std::io::{self, Read};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// One talkative VM must not keep the rings from being drained.
const MOST_AT_ONCE: u64 = 4 << 20;

pub(super) struct Stream {
    socket: UnixStream,
    has_ended: bool,
}

impl Stream {
    pub(super) fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        let has_ended = false;
        Ok(Self { socket, has_ended })
    }

    /// Appends whatever has arrived.
    pub(super) fn read(&mut self, bytes: &mut Vec<u8>) {
        match (&self.socket).take(MOST_AT_ONCE).read_to_end(bytes) {
            Ok(length) => self.has_ended |= (length as u64) < MOST_AT_ONCE,
            Err(error) => self.has_ended |= error.kind() != io::ErrorKind::WouldBlock,
        }
    }

    pub(super) fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// Asks the other side to say the rest, and hang up.
    pub(super) fn ask_to_end(&self) {
        let _ = self.socket.shutdown(Shutdown::Write);
    }

    pub(super) fn abandon(&mut self) {
        self.has_ended = true;
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Returns when one of the streams or rings has something to say, or after `timeout`.
pub(super) fn wait<'a>(sources: impl Iterator<Item = BorrowedFd<'a>>, timeout: Duration) {
    let mut sources = Vec::from_iter(sources.map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
    // A signal only ends the wait early.
    let _ = poll(
        &mut sources,
        PollTimeout::try_from(timeout).unwrap_or(PollTimeout::ZERO),
    );
}
