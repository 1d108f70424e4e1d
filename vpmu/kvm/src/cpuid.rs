//! Converts between KVM's CPUID table and the one that the vPMU edits.

use kvm_bindings::{
    CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2,
};
use kvm_ioctls::Kvm;
use vpmu_core::{Cpuid, Leaf};

use crate::error::{Context, Result};

/// All that KVM supports.
pub fn supported(kvm: &Kvm) -> Result<Cpuid> {
    let table = (kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)).context("read KVM's CPUID")?;
    let leaves = table.as_slice().iter().map(|entry| Leaf {
        function: entry.function,
        index: (entry.flags & KVM_CPUID_FLAG_SIGNIFCANT_INDEX != 0).then_some(entry.index),
        eax: entry.eax,
        ebx: entry.ebx,
        ecx: entry.ecx,
        edx: entry.edx,
    });
    Ok(Cpuid(leaves.collect()))
}

/// The table for `KVM_SET_CPUID2`.
pub fn to_kvm(cpuid: &Cpuid) -> Result<CpuId> {
    let entry = |leaf: &Leaf| kvm_cpuid_entry2 {
        function: leaf.function,
        index: leaf.index.unwrap_or(0),
        flags: leaf.index.map_or(0, |_| KVM_CPUID_FLAG_SIGNIFCANT_INDEX),
        eax: leaf.eax,
        ebx: leaf.ebx,
        ecx: leaf.ecx,
        edx: leaf.edx,
        ..Default::default()
    };
    let entries: Vec<_> = cpuid.0.iter().map(entry).collect();
    CpuId::from_entries(&entries).context("build the CPUID table")
}
