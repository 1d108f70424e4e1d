//! What this host can do for a machine.

use std::arch::x86_64::{__cpuid, CpuidResult};

use vpmu_core::{Cpuid, Leaf};
use vpmu_source::{HostModule, HostPmu};

use crate::error::{Error, Result};

/// Whether guests can run here.
#[derive(Debug)]
pub enum Kvm {
    /// They can.
    Usable,
    /// They cannot, for this reason.
    Absent(String),
    /// They could, if this user had permission.
    Denied(Error),
}

/// Whether guests can run here.
pub fn kvm() -> Kvm {
    match open_kvm() {
        Ok(_) => Kvm::Usable,
        Err(Error::KvmAbsent(reason)) => Kvm::Absent(reason),
        Err(error) => Kvm::Denied(error),
    }
}

/// How many hardware counters are free for guests.
pub fn counters() -> Result<u8> {
    let pmu = HostPmu::probe().map_err(vpmu_kvm::Error::Counters)?;
    Ok(pmu.free_counters())
}

/// How many counters the host's module would reserve for a guest now.
pub fn reservable_counters() -> std::io::Result<u8> {
    Ok(HostModule::open()?.attach()?.reserve(u8::MAX))
}

/// Why the host's module cannot serve a guest's PMU accesses in the kernel, if it cannot.
pub fn fast_path_lack() -> Option<String> {
    match open_kvm() {
        Ok(kvm) => vpmu_kvm::test_fast_path(&kvm)
            .err()
            .map(|why| why.to_string()),
        Err(why) => Some(why.to_string()),
    }
}

/// Whether KVM itself answers RDPMC, with zero, in a guest that the host's module does not follow.
pub fn answers_rdpmc() -> Result<bool> {
    Ok(vpmu_kvm::kvm_answers_rdpmc(&open_kvm()?)?)
}

/// Whether a guest with a vPMU is shown another model number than this CPU's, by default.
pub fn hides_cpu_model() -> bool {
    let leaf = |function| {
        let CpuidResult { eax, ebx, .. } = __cpuid(function);
        Leaf {
            function,
            eax,
            ebx,
            ..Leaf::default()
        }
    };
    Cpuid([0, 1].map(leaf).into()).fit_model_number()
}

/// The CPU vendor's name for itself, such as `GenuineIntel`.
pub fn vendor() -> String {
    let leaf = __cpuid(0);
    let name = [leaf.ebx, leaf.edx, leaf.ecx].map(u32::to_le_bytes);
    String::from_utf8_lossy(name.as_flattened()).into_owned()
}

pub(crate) fn open_kvm() -> Result<kvm_ioctls::Kvm> {
    const VMX: u32 = 1 << 5;
    const SVM: u32 = 1 << 2;
    // Some hosts offer a /dev/kvm made of software, on which stock kernels do not boot.
    if __cpuid(1).ecx & VMX == 0 && __cpuid(0x8000_0001).ecx & SVM == 0 {
        return Err(Error::KvmAbsent("the CPU has neither vmx nor svm".into()));
    }
    kvm_ioctls::Kvm::new().map_err(|error| match error.errno() {
        libc::EACCES | libc::EPERM => Error::KvmDenied,
        libc::ENOENT => Error::KvmAbsent("there is no /dev/kvm".into()),
        _ => Error::KvmAbsent(format!("/dev/kvm does not open: {error}")),
    })
}
