//! The guest's RAM, and the map of its physical address space.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::VmFd;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::memfd::{MFdFlags, memfd_create};
pub(crate) use tallyvm_virtio::Memory;
use vm_memory::{
    Bytes, FileOffset, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion,
};
use vpmu_kvm::CachePlace;

use crate::error::{Context, Error, Result};

pub(crate) const MIB: u64 = 1 << 20;

// What the boot protocols need, in conventional memory.
pub(crate) const GDT: u64 = 0x500;
pub(crate) const BOOT_INFO: u64 = 0x7000;
pub(crate) const BOOT_STACK_TOP: u64 = 0x9000;
pub(crate) const PAGE_TABLES: u64 = 0x9000;
pub(crate) const CMDLINE: u64 = 0x2_0000;
pub(crate) const CONVENTIONAL_END: u64 = 0xa_0000;
/// Where a kernel looks for the RSDP if nobody tells it.
pub(crate) const ACPI: Range<u64> = 0xe_0000..0xf_0000;

// The hole below 4 GiB.
pub(crate) const PCI_BARS: Range<u64> = 0xc000_0000..0xe000_0000;
pub(crate) const PCI_ECAM: Range<u64> = 0xe000_0000..0xe010_0000;
pub(crate) const IOAPIC: u32 = 0xfec0_0000;
pub(crate) const LAPIC: u32 = 0xfee0_0000;
const KVM_TSS: usize = 0xfffb_d000;
const HIGH_RAM: u64 = 1 << 32;

/// RAM that file servers can map too.
pub(crate) fn allocate(bytes: u64) -> Result<Memory> {
    let mebibytes = bytes.div_ceil(MIB);
    Error::check_range("MiB of memory", mebibytes, 2..=512 << 10)?;
    let size = mebibytes * MIB;
    let file =
        memfd_create("guest RAM", MFdFlags::MFD_CLOEXEC).context("create the guest's RAM")?;
    let file = Arc::new(File::from(file));
    file.set_len(size).context("size the guest's RAM")?;

    let low = size.min(PCI_BARS.start);
    let regions = [(0, 0..low), (HIGH_RAM, low..size)]
        .into_iter()
        .filter(|(_, part)| !part.is_empty())
        .map(|(address, part)| {
            let backing = FileOffset::from_arc(Arc::clone(&file), part.start);
            (
                GuestAddress(address),
                (part.end - part.start) as usize,
                Some(backing),
            )
        });
    let memory: GuestMemoryMmap =
        GuestMemoryMmap::from_ranges_with_files(regions).context("map the guest's RAM")?;
    // Before anything is loaded: a range that has a small page gets no huge one.
    for region in memory.iter() {
        #[allow(unsafe_code)]
        // SAFETY: this advice changes no contents. Hosts without huge pages refuse it, harmlessly.
        unsafe {
            libc::madvise(region.as_ptr().cast(), region.size(), libc::MADV_HUGEPAGE);
        }
    }
    Ok(Arc::new(memory))
}

/// The physical addresses that are RAM, in order.
pub(crate) fn ram(memory: &GuestMemoryMmap) -> impl Iterator<Item = Range<u64>> {
    let span = |region: &vm_memory::GuestRegionMmap| {
        region.start_addr().0..region.start_addr().0 + region.len()
    };
    memory.iter().map(span)
}

pub(crate) fn size(memory: &GuestMemoryMmap) -> u64 {
    memory.iter().map(GuestMemoryRegion::len).sum()
}

/// The file that holds all of the RAM, without the hole.
pub(crate) fn file(memory: &GuestMemoryMmap) -> &File {
    let backing = memory.iter().find_map(|region| region.file_offset());
    backing.expect("`allocate` gives RAM a file").file()
}

/// Writes what that file is to have at `offset`, but through the mapping, which gets huge pages.
pub(crate) fn write_at(memory: &GuestMemoryMmap, offset: u64, bytes: &[u8]) -> Option<()> {
    let below = PCI_BARS
        .start
        .saturating_sub(offset)
        .min(bytes.len() as u64);
    let (low, high) = bytes.split_at(below as usize);
    let beyond = HIGH_RAM.checked_add(offset.saturating_sub(PCI_BARS.start))?;
    let mut parts = [(offset, low), (beyond, high)]
        .into_iter()
        .filter(|(_, part)| !part.is_empty());
    parts
        .try_for_each(|(address, part)| memory.write_slice(part, GuestAddress(address)))
        .ok()
}

/// Makes it all zeros, and gives its pages back to the host.
pub(crate) fn wipe(memory: &GuestMemoryMmap) -> Result<()> {
    let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
    fallocate(file(memory), punch, 0, size(memory) as i64).context("clear the guest's RAM")
}

/// The end of the RAM below 4 GiB.
pub(crate) fn low_end(memory: &GuestMemoryMmap) -> u64 {
    ram(memory).next().map_or(0, |low| low.end)
}

/// The place for translated code: the first slot and gibibyte that RAM of this size cannot take.
pub(crate) fn code_cache(bytes: u64) -> CachePlace {
    CachePlace {
        slot: 2,
        address: (HIGH_RAM + bytes).next_multiple_of(1 << 30),
    }
}

/// Gives `memory` to the guest. Whoever runs a vCPU must hold a clone of it.
pub(crate) fn register(vm: &VmFd, memory: &Memory) -> Result<()> {
    vm.set_tss_address(KVM_TSS)
        .context("place KVM's task state segment")?;
    for (slot, region) in (0..).zip(memory.iter()) {
        let region = kvm_userspace_memory_region {
            slot,
            flags: 0,
            guest_phys_addr: region.start_addr().0,
            memory_size: region.len(),
            userspace_addr: region.as_ptr() as u64,
        };
        #[allow(unsafe_code)]
        // SAFETY: the regions do not overlap, and each vCPU thread keeps them mapped.
        unsafe { vm.set_user_memory_region(region) }.context("give the guest its RAM")?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn a_write_may_span_the_hole() {
        let (memory, mut found) = (allocate(PCI_BARS.start + MIB).unwrap(), [0; 4]);
        write_at(&memory, PCI_BARS.start - 2, b"hole").unwrap();
        file(&memory)
            .read_exact_at(&mut found, PCI_BARS.start - 2)
            .unwrap();
        assert_eq!(&found, b"hole");
        assert_eq!(write_at(&memory, size(&memory) - 2, b"past"), None);
    }
}
