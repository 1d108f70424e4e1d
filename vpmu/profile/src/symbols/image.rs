//! Reads parts of a file that a guest may have written, and may be changing.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use object::{ReadCache, ReadRef};

/// No larger table or section is read. A sparse file can claim any size.
const LARGEST_PART: u64 = 256 << 20;

/// Opens a regular file. It is read and not mapped, since a mapped file that shrinks raises SIGBUS.
pub(super) fn open(path: &Path) -> Option<ReadCache<File>> {
    let open = |path: &Path, flags| {
        File::options()
            .read(true)
            .custom_flags(flags)
            .open(path)
            .ok()
    };
    let is_regular = |file: &File| file.metadata().is_ok_and(|metadata| metadata.is_file());
    // Merely opening a device can have effects, so pin the inode and look at it first.
    let pinned = open(path, libc::O_PATH).filter(is_regular)?;
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    let file = match Path::new("/proc/self/fd") {
        descriptors if descriptors.exists() => {
            open(&descriptors.join(pinned.as_raw_fd().to_string()), flags)
        }
        _ => open(path, flags).filter(is_regular),
    };
    file.map(ReadCache::new)
}

/// Refuses reads beyond [`LARGEST_PART`].
#[derive(Clone, Copy)]
pub(super) struct Bounded<R>(pub(super) R);

impl<'a, R: ReadRef<'a>> ReadRef<'a> for Bounded<R> {
    fn len(self) -> Result<u64, ()> {
        self.0.len()
    }

    fn read_bytes_at(self, offset: u64, size: u64) -> Result<&'a [u8], ()> {
        if size > LARGEST_PART {
            return Err(());
        }
        self.0.read_bytes_at(offset, size)
    }

    fn read_bytes_at_until(self, range: Range<u64>, delimiter: u8) -> Result<&'a [u8], ()> {
        self.0.read_bytes_at_until(range, delimiter)
    }
}
