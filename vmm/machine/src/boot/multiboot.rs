//! The multiboot specification, version 0.6.96.

use std::ops::Range;

use vm_memory::GuestMemoryMmap;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::image::{Flaw, Image, Segment};
use super::{Entry, Kernel, KernelKind, memory_map, write_low};
use crate::memory::{self, BOOT_INFO, CMDLINE, CONVENTIONAL_END, MIB};

/// The header lies within this many bytes of the file's start.
pub(super) const SEARCH_LIMIT: u64 = 8192;
/// What the kernel finds in EAX.
pub(super) const LOADER_MAGIC: u64 = 0x2bad_b002;
const HEADER_MAGIC: u32 = 0x1bad_b002;
const HEADER_HAS_ADDRESSES: u32 = 1 << 16;

const INFO_HAS_SIZES: u32 = 1;
const INFO_HAS_CMDLINE: u32 = 1 << 2;
const INFO_HAS_MODULES: u32 = 1 << 3;
const INFO_HAS_MAP: u32 = 1 << 6;
const MODULE: u64 = BOOT_INFO + 0x100;
const MAP: u64 = BOOT_INFO + 0x200;

#[derive(FromBytes)]
#[repr(C)]
struct Addresses {
    header: u32,
    load: u32,
    load_end: u32,
    bss_end: u32,
    entry: u32,
}

pub(super) struct Header {
    offset: u64,
    addresses: Option<Addresses>,
}

impl Header {
    pub(super) fn find(head: &[u8]) -> Option<Self> {
        (0..head.len()).step_by(4).find_map(|offset| {
            let ([magic, flags, checksum], rest) =
                <[u32; 3]>::read_from_prefix(&head[offset..]).ok()?;
            let sum = magic.wrapping_add(flags).wrapping_add(checksum);
            (magic == HEADER_MAGIC && sum == 0).then(|| Self {
                offset: offset as u64,
                addresses: (Addresses::read_from_prefix(rest).ok())
                    .filter(|_| flags & HEADER_HAS_ADDRESSES != 0)
                    .map(|(addresses, _)| addresses),
            })
        })
    }

    /// The layout that the header gives, if it does not leave that to an ELF header.
    pub(super) fn own_layout(&self, file_size: u64) -> Option<Result<Image, Flaw>> {
        let addresses = self.addresses.as_ref()?;
        let size_up_to = |end: u32| end.checked_sub(addresses.load).map(u64::from);
        let segment = || {
            let offset = self.offset.checked_sub(size_up_to(addresses.header)?)?;
            Some(Segment {
                offset,
                file_size: match addresses.load_end {
                    0 => file_size - offset,
                    end => size_up_to(end)?,
                },
                address: addresses.load.into(),
                memory_size: size_up_to(addresses.bss_end).unwrap_or(0),
            })
        };
        let image = segment().map(|segment| Image {
            kind: KernelKind::Multiboot,
            segments: vec![segment],
            entry: addresses.entry.into(),
            setup_header: None,
        });
        Some(image.ok_or(Flaw::Foreign(
            "its multiboot header has impossible addresses",
        )))
    }
}

#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
struct Info {
    flags: u32,
    lower_kib: u32,
    upper_kib: u32,
    boot_device: u32,
    cmdline: u32,
    module_count: u32,
    modules: u32,
    symbols: [u32; 4],
    map_size: u32,
    map: u32,
}

#[derive(IntoBytes, Immutable)]
#[repr(C, packed)]
struct MapEntry {
    /// Of the other fields.
    size: u32,
    start: u64,
    length: u64,
    usage: u32,
}

pub(super) fn prepare(
    memory: &GuestMemoryMmap,
    kernel: &Kernel,
    module: Option<Range<u64>>,
) -> Entry {
    let entry = |(range, usage): (Range<u64>, _)| MapEntry {
        size: size_of::<MapEntry>() as u32 - 4,
        start: range.start,
        length: range.end - range.start,
        usage: usage as u32,
    };
    let map: Vec<_> = memory_map(memory).into_iter().map(entry).collect();
    write_low(memory, MAP, map.as_bytes());
    if let Some(module) = &module {
        write_low(
            memory,
            MODULE,
            [module.start as u32, module.end as u32].as_bytes(),
        );
    }
    let info = Info {
        flags: INFO_HAS_SIZES | INFO_HAS_CMDLINE | INFO_HAS_MODULES | INFO_HAS_MAP,
        lower_kib: (CONVENTIONAL_END >> 10) as u32,
        upper_kib: ((memory::low_end(memory) - MIB) >> 10) as u32,
        cmdline: CMDLINE as u32,
        module_count: module.is_some().into(),
        modules: MODULE as u32,
        map_size: map.as_bytes().len() as u32,
        map: MAP as u32,
        ..Default::default()
    };
    write_low(memory, BOOT_INFO, info.as_bytes());
    Entry::Multiboot(kernel.image.entry)
}
