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
/// Enough for 64 TiB, at the usual sizes.
const MOST_GROUPS: u64 = 1 << 19;
const SUPERBLOCK_AT: u64 = 1024;
const MAGIC_AT: u64 = SUPERBLOCK_AT + 0x38;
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
        (self.device).read_exact_at(bytes, self.start.saturating_add(offset))?;
        match (offset, bytes.first_chunk()) {
            (SUPERBLOCK_AT, Some(superblock)) => Ok(check_sizes(superblock)?),
            _ => Ok(()),
        }
    }
}

/// The library allocates by these numbers, and a failed allocation would abort the process.
fn check_sizes(superblock: &[u8; 1024]) -> Result<(), &'static str> {
    let word = |at| partitions::number::<4>(superblock, at);
    let (blocks, blocks_per_group) = (word(0x150) << 32 | word(0x4), word(0x20));
    let log_of_kibibytes = word(0x18);
    if log_of_kibibytes > 6 || blocks > MOST_GROUPS * blocks_per_group {
        return Err("its superblock claims blocks of over 64 KiB, or over 524,288 groups of them");
    }
    Ok(())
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
