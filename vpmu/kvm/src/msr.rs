//! Reads and writes single MSRs of KVM's.

use kvm_bindings::{Msrs, kvm_msr_entry};
use kvm_ioctls::{Kvm, VcpuFd};

use crate::error::{Context, Result};

/// IA32_MISC_ENABLE.
pub const MISC_ENABLE: u32 = 0x1a0;
/// Its bit that says that there is no branch trace store.
pub const MISC_ENABLE_NO_BTS: u64 = 1 << 11;
/// Its bit that says that there is no PEBS.
pub const MISC_ENABLE_NO_PEBS: u64 = 1 << 12;
pub(crate) const STAR: u32 = 0xc000_0081;
pub(crate) const CSTAR: u32 = 0xc000_0083;

fn one(index: u32, data: u64) -> Result<Msrs> {
    let entry = kvm_msr_entry {
        index,
        data,
        ..Default::default()
    };
    Msrs::from_entries(&[entry]).context("name an MSR")
}

/// Returns whether KVM took the value.
pub fn set(vcpu: &VcpuFd, index: u32, data: u64) -> Result<bool> {
    Ok(vcpu.set_msrs(&one(index, data)?).context("write an MSR")? == 1)
}

/// An MSR that KVM does not have reads as zero.
pub fn get(vcpu: &VcpuFd, index: u32) -> Result<u64> {
    try_get(vcpu, index).map(Option::unwrap_or_default)
}

/// `None` if KVM does not have it.
pub fn try_get(vcpu: &VcpuFd, index: u32) -> Result<Option<u64>> {
    let mut msrs = one(index, 0)?;
    let count = vcpu.get_msrs(&mut msrs).context("read an MSR")?;
    Ok((count == 1).then(|| msrs.as_slice()[0].data))
}

/// What KVM supports of an MSR that describes the CPU.
pub fn feature(kvm: &Kvm, index: u32) -> Result<u64> {
    let mut msrs = one(index, 0)?;
    kvm.get_msrs(&mut msrs).context("read a feature MSR")?;
    Ok(msrs.as_slice()[0].data)
}
