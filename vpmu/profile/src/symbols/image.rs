//! Reads parts of a file that a guest may have written, and may be changing.

use std::ops::Range;

use object::ReadRef;
pub(super) use vpmu_base::elf::open;

/// No larger table or section is read. A sparse file can claim any size.
const LARGEST_PART: u64 = 256 << 20;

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
