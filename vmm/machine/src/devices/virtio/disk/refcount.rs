//! Keeps a qcow2 image sound if we are killed just after it has gained a table.
//!
//! imago 0.2 writes the entry that points to a new table at once, and that table's refcount only
//! at the next flush. In between, the file has a cluster that is both in use and free. So we count
//! the cluster first. The library later writes the same count.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

/// The fields of the header (QEMU's docs/interop/qcow2), each big-endian.
const VERSION_AT: u64 = 4;
const CLUSTER_BITS_AT: u64 = 20;
const REFCOUNT_TABLE_AT: u64 = 48;
const REFCOUNT_ORDER_AT: u64 = 96;
/// Version 2 has no such field, and 16-bit refcounts.
const USUAL_ORDER: u32 = 4;
const OFFSET_IN_AN_ENTRY: u64 = (1 << 56) - 512;

fn read<const N: usize>(file: &File, offset: u64) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    file.read_exact_at(&mut bytes, offset).map(|()| bytes)
}

/// Makes the table that `entry` points to, and a refcount for it, durable.
pub(super) fn count_table(file: &File, entry: [u8; 8]) -> io::Result<()> {
    let word = |offset| read(file, offset).map(u32::from_be_bytes);
    let long = |offset| read(file, offset).map(u64::from_be_bytes);
    let cluster_bits = word(CLUSTER_BITS_AT)?;
    let order = match word(VERSION_AT)? {
        2 => USUAL_ORDER,
        _ => word(REFCOUNT_ORDER_AT)?,
    };
    // They were in range when it was opened, but a damaged table can point at the header.
    if !(9..=21).contains(&cluster_bits) || order > 6 {
        return Err(io::Error::other("the image's header is damaged"));
    }
    let cluster = (u64::from_be_bytes(entry) & OFFSET_IN_AN_ENTRY) >> cluster_bits;
    let per_block = 1 << (cluster_bits + 3 - order);
    let table = long(REFCOUNT_TABLE_AT)? & OFFSET_IN_AN_ENTRY;
    let block = long(table + cluster / per_block * 8)? & OFFSET_IN_AN_ENTRY;
    // Otherwise it is a new block of refcounts, which has its own.
    if block != 0 {
        // Narrow refcounts fill a byte from its lowest bit. Wide ones end with their lowest byte.
        let first_bit = (cluster % per_block) << order;
        let lowest_byte = block + (first_bit + (1 << order) - 1) / 8;
        let [byte] = read(file, lowest_byte)?;
        file.write_all_at(&[byte | 1 << (first_bit % 8)], lowest_byte)?;
    }
    file.sync_data()
}
