//! The CPUID table: what KVM supports, as one socket of single-threaded cores.

use kvm_bindings::CpuId;
use kvm_ioctls::{Cap, Kvm};
use vpmu_core::{Cpuid, Leaf};

use crate::error::Result;

/// The most vCPUs that a machine can have.
pub const MAX_CPUS: u8 = 64;

const FEATURES: u32 = 1;
const INTEL_CACHES: u32 = 4;
const STRUCTURED_FEATURES: u32 = 7;
const TOPOLOGY: u32 = 0xb;
const XSAVE: u32 = 0xd;
const AMX_TILES: u32 = 0x1d;
const AMX_TMUL: u32 = 0x1e;
const TOPOLOGY_V2: u32 = 0x1f;
const EXTENDED_FEATURES: u32 = 0x8000_0001;
const AMD_SIZES: u32 = 0x8000_0008;
const AMD_CACHES: u32 = 0x8000_001d;
const AMD_TOPOLOGY: u32 = 0x8000_001e;
const AMD_SEV: u32 = 0x8000_001f;

const ECX_VMX: u32 = 1 << 5;
const ECX_TSC_DEADLINE: u32 = 1 << 24;
const ECX_HYPERVISOR: u32 = 1 << 31;
const EDX_MANY_CPUS: u32 = 1 << 28;
const EXTENDED_ECX_SVM: u32 = 1 << 2;
/// AMX-BF16, AMX-TILE and AMX-INT8.
const EDX_AMX: u32 = 1 << 22 | 1 << 24 | 1 << 25;
const EAX_AMX_FP16: u32 = 1 << 21;
const EDX_AMX_COMPLEX: u32 = 1 << 8;
const XCR0_AMX: u32 = 0b11 << 17;

/// What every vCPU has in common, before the vPMU edits it.
pub(crate) fn supported(kvm: &Kvm) -> Result<Cpuid> {
    let mut cpuid = vpmu_kvm::cpuid::supported(kvm)?;
    hide_unusable(&mut cpuid);
    cpuid.leaf(FEATURES).ecx |= ECX_HYPERVISOR;
    if kvm.check_extension(Cap::TscDeadlineTimer) {
        cpuid.leaf(FEATURES).ecx |= ECX_TSC_DEADLINE;
    }
    // No nested guests: their events would count as their host's.
    cpuid.leaf(FEATURES).ecx &= !ECX_VMX;
    cpuid.leaf(EXTENDED_FEATURES).ecx &= !EXTENDED_ECX_SVM;
    Ok(cpuid)
}

/// Removes what KVM may list although no guest of ours can use it.
///
/// AMX takes a permission that would make the XSAVE area outgrow a snapshot's 4 KiB. Without it,
/// KVM before Linux 6.4 still offers half of AMX's state, and a guest that enables that half dies.
pub(crate) fn hide_unusable(cpuid: &mut Cpuid) {
    cpuid.0.retain(|leaf| {
        let id = (leaf.function, leaf.index.unwrap_or(0));
        !matches!(id, (XSAVE, 17 | 18) | (AMX_TILES | AMX_TMUL | AMD_SEV, _))
    });
    for leaf in &mut cpuid.0 {
        match (leaf.function, leaf.index.unwrap_or(0)) {
            (STRUCTURED_FEATURES, 0) => leaf.edx &= !EDX_AMX,
            (STRUCTURED_FEATURES, 1) => {
                leaf.eax &= !EAX_AMX_FP16;
                leaf.edx &= !EDX_AMX_COMPLEX;
            }
            (XSAVE, 0) => leaf.eax &= !XCR0_AMX,
            _ => {}
        }
    }
}

/// The table of vCPU `id` out of `count`.
pub(crate) fn for_vcpu(common: &Cpuid, id: u8, count: u8) -> Result<CpuId> {
    let mut cpuid = common.clone();
    set_topology(&mut cpuid, id.into(), count.into());
    Ok(vpmu_kvm::cpuid::to_kvm(&cpuid)?)
}

fn set_topology(cpuid: &mut Cpuid, id: u32, count: u32) {
    let ids = count.next_power_of_two();
    let id_bits = ids.ilog2();
    for leaf in &mut cpuid.0 {
        match leaf.function {
            FEATURES => {
                leaf.ebx = leaf.ebx & 0xffff | ids << 16 | id << 24;
                leaf.edx |= EDX_MANY_CPUS;
            }
            INTEL_CACHES | AMD_CACHES if leaf.eax != 0 => {
                let level = leaf.eax >> 5 & 7;
                let other_sharers = if level >= 3 { ids - 1 } else { 0 };
                leaf.eax = leaf.eax & 0x3fff | other_sharers << 14;
                if leaf.function == INTEL_CACHES {
                    leaf.eax |= (ids - 1) << 26;
                }
            }
            AMD_SIZES => leaf.ecx = (count - 1) | id_bits << 12,
            AMD_TOPOLOGY => [leaf.eax, leaf.ebx, leaf.ecx] = [id, id, 0],
            _ => {}
        }
    }

    cpuid
        .0
        .retain(|leaf| ![TOPOLOGY, TOPOLOGY_V2].contains(&leaf.function));
    // The thread level, the core level, and the end of the list.
    let levels = [(0, 1, 1), (id_bits, count, 2), (0, 0, 0)];
    cpuid
        .0
        .extend((0..).zip(levels).map(|(index, (shift, cpus, kind))| Leaf {
            function: TOPOLOGY,
            index: Some(index),
            eax: shift,
            ebx: cpus,
            ecx: index | kind << 8,
            edx: id,
        }));
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As Linux 6.1's KVM describes Sapphire Rapids: XTILECFG, but not XTILEDATA.
    #[test]
    fn no_half_of_amx_is_left() {
        let leaf = |function, index, eax, edx| Leaf {
            function,
            index: Some(index),
            eax,
            edx,
            ..Leaf::default()
        };
        let mut cpuid = Cpuid(vec![
            leaf(7, 0, 1, 0x03c1_4000),
            leaf(0xd, 0, 0x2_02e7, 0),
            leaf(0xd, 17, 64, 0),
            leaf(0x1d, 0, 1, 0),
        ]);
        hide_unusable(&mut cpuid);
        assert_eq!(
            cpuid.0,
            [leaf(7, 0, 1, 0x0081_4000), leaf(0xd, 0, 0x2e7, 0)]
        );
    }
}
