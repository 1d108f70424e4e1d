//! The memory for a VM's translated code.

use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::VmFd;
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryMmap};
use vpmu_core::{Cpuid, Leaf};
use vpmu_trace::Translator;

use crate::error::{Context, Result};
use crate::hooks::HOOK_PORT;

const ADDRESS_SIZES: u32 = 0x8000_0008;
const KVM_FEATURES: u32 = 0x4000_0001;
/// PV_TLB_FLUSH.
const KVM_SKIPS_PREEMPTED_VCPUS: u32 = 1 << 9;

/// A memory slot and physical addresses that the VMM does not use, and does not tell the guest of.
#[derive(Clone, Copy, Debug)]
pub struct CachePlace {
    /// KVM's number for the slot.
    pub slot: u32,
    /// Aligned to 2 MiB. Each vCPU takes [`Self::SIZE_PER_VCPU`] from there on.
    pub address: u64,
}

impl CachePlace {
    /// In bytes. Only the part that is used takes the host's memory.
    pub const SIZE_PER_VCPU: u64 = Translator::CACHE_SIZE;

    /// Whether a guest that is already running with this CPUID can have a code cache.
    pub fn suits(cpuid: &Cpuid, vcpus: u8) -> bool {
        let skips = |leaf: &Leaf| {
            leaf.function == KVM_FEATURES && leaf.eax & KVM_SKIPS_PREEMPTED_VCPUS != 0
        };
        vcpus == 1 || !cpuid.0.iter().any(skips)
    }
}

pub(crate) struct CodeCache {
    place: CachePlace,
    memory: GuestMemoryMmap,
}

impl CodeCache {
    /// `None` if the CPU cannot address the place, or if KVM shadows the guest's page tables, and
    /// so would miss our changes to them.
    pub(crate) fn new(
        vm: &VmFd,
        cpuid: &mut Cpuid,
        place: CachePlace,
        vcpus: u8,
    ) -> Result<Option<Self>> {
        let switches = ["kvm_intel/parameters/ept", "kvm_amd/parameters/npt"];
        let is_off = |name| {
            std::fs::read(format!("/sys/module/{name}")).is_ok_and(|it| it.starts_with(b"N"))
        };
        let size = u64::from(vcpus) * CachePlace::SIZE_PER_VCPU;
        let address_bits = cpuid.leaf(ADDRESS_SIZES).eax & 0x3f;
        if switches.into_iter().any(is_off) || place.address + size > 1 << address_bits {
            return Ok(None);
        }
        // A vCPU in the cache has a copy of a page table, so it must get every shootdown's IPI.
        if vcpus > 1 {
            cpuid.leaf(KVM_FEATURES).eax &= !KVM_SKIPS_PREEMPTED_VCPUS;
        }
        let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(place.address), size as usize)])
            .map_err(std::io::Error::other)
            .context("map the code cache")?;
        let start = GuestAddress(place.address);
        let region = kvm_userspace_memory_region {
            slot: place.slot,
            flags: 0,
            guest_phys_addr: place.address,
            memory_size: size,
            userspace_addr: memory
                .get_host_address(start)
                .expect("it has just been mapped") as u64,
        };
        #[allow(unsafe_code)]
        // SAFETY: the mapping is ours alone, and outlives every `VcpuPmu`, and so every run.
        unsafe { vm.set_user_memory_region(region) }.context("give the guest its code cache")?;
        Ok(Some(Self { place, memory }))
    }

    pub(super) fn translator<'a>(
        &'a self,
        memory: &'a GuestMemoryMmap,
        vcpu: u16,
    ) -> Option<Translator<'a>> {
        let start = self.place.address + u64::from(vcpu) * CachePlace::SIZE_PER_VCPU;
        Translator::new(memory, &self.memory, GuestAddress(start), HOOK_PORT)
    }
}
