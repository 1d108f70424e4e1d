//! A disk's bytes, in whatever format the host keeps them.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use nix::errno::Errno;
use nix::unistd::{Whence, lseek};

pub(crate) trait Backend: Send + Sync {
    fn read_bytes(&self, bytes: &mut [u8], offset: u64) -> io::Result<()>;

    fn write_bytes(&self, bytes: &[u8], offset: u64) -> io::Result<()>;

    /// Makes the writes so far outlive this process.
    fn write_back(&self) -> io::Result<()>;

    /// Makes them outlive a crash of the host.
    fn sync(&self) -> io::Result<()>;

    /// Skips zeros from `offset` on, where that is cheap. `None` if there is nothing else.
    fn next_data(&self, offset: u64) -> Option<u64>;
}

impl Backend for File {
    fn read_bytes(&self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        self.read_exact_at(bytes, offset)
    }

    fn write_bytes(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn write_back(&self) -> io::Result<()> {
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }

    fn next_data(&self, offset: u64) -> Option<u64> {
        match lseek(self, offset as i64, Whence::SeekData) {
            Ok(data) => Some(data as u64),
            Err(Errno::ENXIO) => None,
            // A block device has no holes to skip.
            Err(_) => Some(offset),
        }
    }
}
