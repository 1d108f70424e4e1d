//! The lab's RAM, filled as the PVH boot protocol asks.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use linux_loader::loader::KernelLoader;
use linux_loader::loader::elf::start_info::{
    hvm_memmap_table_entry, hvm_modlist_entry, hvm_start_info,
};
use linux_loader::loader::elf::{Elf, PvhBootCapability};
use nix::sys::memfd::{MFdFlags, memfd_create};
use tallyvm_virtio::Memory;
use vm_memory::{ByteValued, Bytes, FileOffset, GuestAddress, GuestMemoryMmap};

use super::Error;

const MIB: u64 = 1 << 20;
const PAGE: u64 = 4096;

pub(super) const START_INFO: u64 = 0x6000;
const MODULE_LIST: u64 = 0x6100;
const MEMORY_MAP: u64 = 0x6200;
const CMDLINE: u64 = 0x7000;
/// Not in the usual place, where Bochs has its ROM.
pub(super) const ACPI: Range<u64> = 0x8_0000..0xa_0000;
const HOLE: Range<u64> = 3 << 30..4 << 30;

const START_MAGIC: u32 = 0x336e_c578;
const E820_RAM: u32 = 1;
const E820_RESERVED: u32 = 2;

pub(super) struct Ram {
    /// An offset in it is a physical address.
    pub(super) file: Arc<File>,
    pub(super) memory: Memory,
    ranges: Vec<Range<u64>>,
}

impl Ram {
    pub(super) fn new(bytes: u64) -> io::Result<Self> {
        let size = bytes / MIB * MIB;
        let low = size.min(HOLE.start);
        let mut ranges = vec![0..low, HOLE.end..HOLE.end.saturating_add(size - low)];
        ranges.retain(|range| !range.is_empty());

        let file = Arc::new(File::from(memfd_create("lab RAM", MFdFlags::MFD_CLOEXEC)?));
        file.set_len(ranges.last().map_or(0, |range| range.end))?;
        let regions = ranges.iter().map(|&Range { start, end }| {
            let backing = FileOffset::from_arc(file.clone(), start);
            (GuestAddress(start), (end - start) as usize, Some(backing))
        });
        let memory = GuestMemoryMmap::from_ranges_with_files(regions).map_err(io::Error::other)?;
        Ok(Self {
            memory: memory.into(),
            file,
            ranges,
        })
    }

    /// The address after its last byte.
    pub(super) fn end(&self) -> u64 {
        self.ranges.last().map_or(0, |range| range.end)
    }

    /// Returns the kernel's entry point.
    pub(super) fn load(
        &self,
        kernel: &Path,
        initramfs: &Path,
        cmdline: &str,
        acpi_tables: &[u8],
    ) -> Result<u64, Error> {
        let (entry, kernel_end) = self.load_kernel(kernel)?;
        let module = (self.load_initramfs(initramfs, kernel_end))
            .map_err(|error| Error::Load(initramfs.into(), error))?;

        let ram = (self.ranges.iter()).map(|ram| (ram.start.max(MIB)..ram.end, E820_RAM));
        let map = [(0..ACPI.start, E820_RAM), (ACPI.start..MIB, E820_RESERVED)].into_iter();
        let map = Vec::from_iter(map.chain(ram).map(|(range, type_)| hvm_memmap_table_entry {
            addr: range.start,
            size: range.end - range.start,
            type_,
            reserved: 0,
        }));
        let start_info = hvm_start_info {
            magic: START_MAGIC,
            version: 1,
            nr_modules: 1,
            modlist_paddr: MODULE_LIST,
            cmdline_paddr: CMDLINE,
            rsdp_paddr: ACPI.start,
            memmap_paddr: MEMORY_MAP,
            memmap_entries: map.len() as u32,
            ..Default::default()
        };
        let map = Vec::from_iter(map.iter().map(ByteValued::as_slice)).concat();
        for (address, bytes) in [
            (START_INFO, start_info.as_slice()),
            (MODULE_LIST, module.as_slice()),
            (MEMORY_MAP, &map),
            (CMDLINE, cmdline.as_bytes()),
            (ACPI.start, acpi_tables),
        ] {
            self.write(address, bytes).map_err(Error::Board)?;
        }
        Ok(entry)
    }

    /// Returns its entry point and its end.
    fn load_kernel(&self, path: &Path) -> Result<(u64, u64), Error> {
        let failed = |error| Error::Load(path.into(), error);
        let mut file = File::open(path).map_err(failed)?;
        if !crate::kernel::has_pvh_entry(path) {
            return Err(Error::NoPvh(path.into()));
        }
        let loaded = Elf::load(&*self.memory, None, &mut file, None)
            .map_err(|error| failed(io::Error::other(error)))?;
        match loaded.pvh_boot_cap {
            PvhBootCapability::PvhEntryPresent(entry) => Ok((entry.0, loaded.kernel_end)),
            _ => Err(Error::NoPvh(path.into())),
        }
    }

    fn load_initramfs(&self, path: &Path, kernel_end: u64) -> io::Result<hvm_modlist_entry> {
        let contents = fs::read(path)?;
        let size = contents.len() as u64;
        let paddr = self.ranges[0].end.saturating_sub(size) / PAGE * PAGE;
        if paddr < kernel_end {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        self.write(paddr, &contents)?;
        Ok(hvm_modlist_entry {
            paddr,
            size,
            ..Default::default()
        })
    }

    fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        (self.memory.write_slice(bytes, GuestAddress(address))).map_err(io::Error::other)
    }
}
