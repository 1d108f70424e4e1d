//! A file, as the qcow2 library uses it.
//!
//! The library's own reads zeros past the end, so a truncated image would seem to be whole.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{fmt, io};

use imago::Storage;
use imago::io_buffers::{IoVector, IoVectorMut};
use imago::storage::drivers::CommonStorageHelper;

use super::refcount;

#[derive(Debug)]
pub(super) struct ImageFile {
    file: File,
    size: AtomicU64,
    /// The last cluster may be only partly there.
    cluster_size: u64,
    /// Whether it outlives this process.
    is_lasting: bool,
    helper: CommonStorageHelper,
}

impl ImageFile {
    pub(super) fn new(file: File, size: u64, cluster_size: u64) -> Self {
        Self {
            size: size.into(),
            helper: CommonStorageHelper::default(),
            is_lasting: true,
            file,
            cluster_size,
        }
    }

    pub(super) fn temporary(file: File, cluster_size: u64) -> Self {
        Self {
            is_lasting: false,
            ..Self::new(file, 0, cluster_size)
        }
    }

    /// Fails if `offset` is in a cluster that the file does not have.
    pub(super) fn check_has(&self, offset: u64) -> io::Result<()> {
        match offset < self.size.load(Relaxed).next_multiple_of(self.cluster_size) {
            true => Ok(()),
            false => Err(io::Error::other(
                "the file is truncated, or one of its tables is damaged",
            )),
        }
    }
}

impl fmt::Display for ImageFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an image's file")
    }
}

// The methods are unsafe only in that they bypass the library's locks, which it takes itself.
#[allow(unsafe_code)]
impl Storage for ImageFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.size.load(Relaxed))
    }

    unsafe fn pure_readv(&self, buffers: IoVectorMut<'_>, mut offset: u64) -> io::Result<()> {
        self.check_has(offset)?;
        for mut buffer in buffers.into_inner() {
            let left = self.size.load(Relaxed).saturating_sub(offset);
            let length = buffer.len();
            let (present, beyond) = buffer.split_at_mut(left.min(length as u64) as usize);
            self.file.read_exact_at(present, offset)?;
            beyond.fill(0);
            offset += length as u64;
        }
        Ok(())
    }

    unsafe fn pure_writev(&self, buffers: IoVector<'_>, mut offset: u64) -> io::Result<()> {
        for buffer in buffers.into_inner() {
            // Only an entry of the L1 table or of the refcount table is written alone.
            if let (Ok(entry), true) = (buffer[..].try_into(), self.is_lasting) {
                refcount::count_table(&self.file, entry)?;
            }
            self.file.write_all_at(&buffer, offset)?;
            offset += buffer.len() as u64;
            self.size.fetch_max(offset, Relaxed);
        }
        Ok(())
    }

    fn flush(&self) -> io::Result<()> {
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    unsafe fn invalidate_cache(&self) -> io::Result<()> {
        Ok(())
    }

    fn get_storage_helper(&self) -> &CommonStorageHelper {
        &self.helper
    }
}
