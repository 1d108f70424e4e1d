//! Facts of the host, and the VM capabilities that the vPMU needs.

use std::sync::{Mutex, MutexGuard, PoisonError};

use kvm_bindings::{
    KVM_CAP_PMU_CAPABILITY, KVM_CAP_X86_USER_SPACE_MSR, KVM_MSR_EXIT_REASON_FILTER,
    KVM_PMU_CAP_DISABLE, kvm_enable_cap,
};
use kvm_ioctls::VmFd;
use vpmu_core::Vendor;

use crate::error::{Context, Result};

/// The vendor whose raw events a policy or a paravirt guest means. On a third vendor's CPU the
/// source refuses raw events anyway.
pub(crate) fn vendor() -> Vendor {
    vpmu_source::host_vendor().unwrap_or(Vendor::Intel)
}

/// The host kernel's major and minor version.
pub fn linux_version() -> (u32, u32) {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let mut numbers =
        (release.split(|c: char| !c.is_ascii_digit())).map(|n| n.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}

pub(crate) fn has_kvms_pmu(vm: &VmFd) -> bool {
    vm.check_extension_raw(KVM_CAP_PMU_CAPABILITY.into()) as u32 & KVM_PMU_CAP_DISABLE != 0
}

/// Left on, KVM's own PMU would answer RDPMC from counters that nobody programs.
pub(crate) fn disable_kvms_pmu(vm: &VmFd) -> Result<()> {
    if has_kvms_pmu(vm) {
        enable_cap(vm, KVM_CAP_PMU_CAPABILITY, KVM_PMU_CAP_DISABLE)
            .context("turn KVM's own PMU off")?;
    }
    Ok(())
}

pub(crate) fn exit_on_filtered_msrs(vm: &VmFd) -> Result<()> {
    enable_cap(vm, KVM_CAP_X86_USER_SPACE_MSR, KVM_MSR_EXIT_REASON_FILTER)
        .context("have KVM pass MSR accesses to user space")
}

pub(crate) fn enable_cap(vm: &VmFd, cap: u32, argument: u32) -> Result<(), kvm_ioctls::Error> {
    vm.enable_cap(&kvm_enable_cap {
        cap,
        args: [argument.into(), 0, 0, 0],
        ..Default::default()
    })
}

/// Ignores poisoning: after one thread's panic the others must still be able to end.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
