//! Reads the files on a guest's disk from outside: ext2, ext3 or ext4, on the whole disk or in a
//! partition. The disk is hostile, and may be changing.

mod kernel;
mod partitions;

use std::cell::Cell;
use std::error::Error;
use std::io;
use std::rc::Rc;

pub use ext4_view::{Ext4 as FileSystem, Ext4Error, File};
pub use kernel::{Kernel, KernelError};

/// Enough for 2 GiB of files. Structures that loop or claim to be huge end here.
const MOST_READS: u32 = 1 << 19;
const MAGIC_AT: u64 = 0x438;
const MAGIC: [u8; 2] = [0x53, 0xef];

/// A disk, as its guest sees it.
pub trait Device {
    /// Fills `bytes`, or fails.
    fn read_exact_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<()>;
}

struct Partition {
    device: Rc<dyn Device>,
    start: u64,
    reads_left: Rc<Cell<u32>>,
}

impl ext4_view::Ext4Read for Partition {
    fn read(&mut self, offset: u64, bytes: &mut [u8]) -> Result<(), Box<dyn Error + Send + Sync>> {
        let left = self
            .reads_left
            .get()
            .checked_sub(bytes.len().div_ceil(4096) as u32);
        self.reads_left
            .set(left.ok_or("reading it takes too long")?);
        Ok(self
            .device
            .read_exact_at(bytes, self.start.saturating_add(offset))?)
    }
}

/// Each file system that says that it is of the ext family, in the order of the partitions.
pub fn file_systems(device: Rc<dyn Device>) -> impl Iterator<Item = Result<FileSystem, Ext4Error>> {
    let reads_left = Rc::new(Cell::new(MOST_READS));
    let starts = [0].into_iter().chain(partitions::starts(&*device));
    starts.filter_map(move |start| {
        let mut magic = [0; 2];
        device
            .read_exact_at(&mut magic, start.checked_add(MAGIC_AT)?)
            .ok()?;
        let (device, reads_left) = (device.clone(), reads_left.clone());
        (magic == MAGIC).then(|| {
            FileSystem::load(Box::new(Partition {
                device,
                start,
                reads_left,
            }))
        })
    })
}
