//! Reads the pages of a file that are not zeros, and takes its fingerprint.

use std::io;

use serde::{Deserialize, Serialize};

use crate::devices::virtio::Backend;

const PAGE: usize = 4096;
/// The most bytes in a run of pages.
pub(super) const LONGEST_RUN: usize = 256 << 10;

/// It is the same whether a file's zeros are holes or not.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Fingerprint {
    pub(super) size: u64,
    /// CRC-32 of the offset and the bytes of each page that is not zeros.
    checksum: u32,
}

#[derive(Default)]
pub(super) struct Checksum(crc32fast::Hasher);

impl Checksum {
    pub(super) fn add(&mut self, offset: u64, run: &[u8]) {
        for (index, page) in run.chunks(PAGE).enumerate() {
            self.0
                .update(&offset.wrapping_add((index * PAGE) as u64).to_le_bytes());
            self.0.update(page);
        }
    }

    pub(super) fn finish(self, size: u64) -> Fingerprint {
        let checksum = self.0.finalize();
        Fingerprint { size, checksum }
    }
}

/// Shows `each` the runs of pages that are not zeros, with their offsets. It gets an empty one now
/// and then too, however many zeros there are.
pub(super) fn read(
    file: &dyn Backend,
    size: u64,
    mut each: impl FnMut(u64, &[u8]) -> io::Result<()>,
) -> io::Result<Fingerprint> {
    let (mut checksum, mut buffer) = (Checksum::default(), vec![0; LONGEST_RUN]);
    let mut offset = 0;
    while offset < size {
        let Some(data) = file.next_data(offset) else {
            break;
        };
        offset = offset.max(data / PAGE as u64 * PAGE as u64);
        let chunk = &mut buffer[..size.saturating_sub(offset).min(LONGEST_RUN as u64) as usize];
        file.read_bytes(chunk, offset)?;
        let has_data = Vec::from_iter(
            chunk
                .chunks(PAGE)
                .map(|page| page != &[0; PAGE][..page.len()]),
        );
        each(offset, &[])?;
        let mut rest = &*chunk;
        for pages in has_data.chunk_by(|a, b| a == b) {
            let run;
            (run, rest) = rest.split_at(rest.len().min(pages.len() * PAGE));
            if pages[0] {
                checksum.add(offset, run);
                each(offset, run)?;
            }
            offset += run.len() as u64;
        }
    }
    Ok(checksum.finish(size))
}

pub(super) fn fingerprint(file: &dyn Backend, size: u64) -> io::Result<Fingerprint> {
    read(file, size, |_, _| Ok(()))
}
