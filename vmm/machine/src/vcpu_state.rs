//! What KVM holds of a vCPU, as plain data.

use kvm_bindings::{
    kvm_debugregs, kvm_lapic_state, kvm_mp_state, kvm_regs, kvm_sregs, kvm_vcpu_events, kvm_xcrs,
    kvm_xsave,
};
use kvm_ioctls::{Kvm, VcpuFd};
use serde::{Deserialize, Serialize};
use vpmu_core::{Layout, Vendor};
use vpmu_kvm::{VcpuPmuState, msr};

use crate::error::{Context, Result, SnapshotError};

const MSR_TSC: u32 = 0x10;
/// Its lowest bit enables KVM's clock.
const MSR_KVM_SYSTEM_TIME_NEW: u32 = 0x4b56_4d01;
/// Mostly the flaws that the CPU is free of. KVM would take any value.
pub(crate) const MSR_ARCH_CAPABILITIES: u32 = 0x10a;
/// AMD's HWCR: the TSC counts at the P0 frequency. It only spares the guest a line in its log, and
/// before Linux 6.7 would cost the host one.
pub(crate) const HWCR: (u32, u64) = (0xc001_0015, 1 << 24);
const PEBS_MSRS: std::ops::RangeInclusive<u32> = 0x3f1..=0x3f2;
/// KVM lists these, though no guest of ours is told of them.
const HYPER_V_MSRS: std::ops::Range<u32> = 0x4000_0000..0x4001_0000;

/// The registers that hold a vCPU's state.
pub(crate) fn msr_list(kvm: &Kvm) -> Result<Vec<u32>> {
    let listed = kvm.get_msr_index_list().context("list KVM's MSRs")?;
    let listed = listed.as_slice().iter().copied();
    let mtrrs = (0x200..=0x20f)
        .chain([0x250, 0x258, 0x259, 0x2ff])
        .chain(0x268..=0x26f);
    Ok(listed
        .filter(|msr| !HYPER_V_MSRS.contains(msr))
        .chain(mtrrs)
        .collect())
}

/// Those of `msrs` that a reset changes. The others describe the CPU, and are fixed once it has run.
pub(crate) fn without_features(kvm: &Kvm, msrs: &[u32]) -> Result<Vec<u32>> {
    let features = kvm
        .get_msr_feature_index_list()
        .context("list KVM's MSRs")?;
    Ok(msrs
        .iter()
        .copied()
        .filter(|msr| !features.as_slice().contains(msr))
        .collect())
}

fn is_of_the_pmu(msr: u32) -> bool {
    let layouts = [Vendor::Intel, Vendor::Amd].map(|vendor| Layout::new(vendor, 0, |_| true));
    let mut ranges = layouts
        .iter()
        .flat_map(Layout::msr_ranges)
        .chain([&PEBS_MSRS]);
    ranges.any(|range| range.contains(&msr))
}

/// A vCPU in a snapshot.
#[derive(Serialize, Deserialize)]
pub(crate) struct SavedVcpu {
    pub(crate) kvm: State,
    pub(crate) pmu: Option<VcpuPmuState>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct State {
    regs: kvm_regs,
    sregs: kvm_sregs,
    xsave: Box<kvm_xsave>,
    xcrs: kvm_xcrs,
    debug: kvm_debugregs,
    lapic: Box<kvm_lapic_state>,
    msrs: Vec<(u32, u64)>,
    events: kvm_vcpu_events,
    run_state: kvm_mp_state,
}

impl State {
    /// KVM must not be part of the way through an instruction.
    pub(crate) fn save(vcpu: &VcpuFd, msrs: &[u32]) -> Result<Self> {
        const READ: &str = "read a vCPU's state";
        // First, since it takes in a pending INIT or start-up IPI.
        let run_state = vcpu.get_mp_state().context(READ)?;
        let msr = |&index| {
            msr::try_get(vcpu, index)
                .map(|value| Some((index, value?)))
                .transpose()
        };
        Ok(Self {
            regs: vcpu.get_regs().context(READ)?,
            sregs: vcpu.get_sregs().context(READ)?,
            xsave: vcpu.get_xsave().context(READ)?.into(),
            xcrs: vcpu.get_xcrs().context(READ)?,
            debug: vcpu.get_debug_regs().context(READ)?,
            lapic: vcpu.get_lapic().context(READ)?.into(),
            msrs: msrs.iter().filter_map(msr).collect::<Result<_, _>>()?,
            events: vcpu.get_vcpu_events().context(READ)?,
            run_state,
        })
    }

    pub(crate) fn tsc(&self) -> Option<u64> {
        self.msrs
            .iter()
            .find(|(index, _)| *index == MSR_TSC)
            .map(|&(_, value)| value)
    }

    pub(crate) fn has_kvms_clock(&self) -> bool {
        (self.msrs.iter()).any(|&(index, value)| index == MSR_KVM_SYSTEM_TIME_NEW && value & 1 != 0)
    }

    /// KVM keeps the TSCs of vCPUs in step if they are given the same `tsc`. Without one it runs on.
    /// Unless `with_pmu`, the registers of KVM's PMU are left alone: they differ between hosts.
    pub(crate) fn restore(&self, vcpu: &VcpuFd, tsc: Option<u64>, with_pmu: bool) -> Result<()> {
        let refused =
            |what: &str| SnapshotError::Unrunnable(format!("its KVM refuses the guest's {what}"));
        let set = |what, outcome: Result<(), kvm_ioctls::Error>| outcome.map_err(|_| refused(what));
        // Setting these clears pending events, and moves the APIC; and the timer's MSR needs that.
        set("registers", vcpu.set_regs(&self.regs))?;
        set("control registers", vcpu.set_sregs(&self.sregs))?;
        #[allow(unsafe_code)]
        // SAFETY: this process asks for no feature that makes the area larger than `kvm_xsave`.
        set("vector registers", unsafe { vcpu.set_xsave(&self.xsave) })?;
        if self.xcrs.nr_xcrs > 0 {
            set("XCR0", vcpu.set_xcrs(&self.xcrs))?;
        }
        set("debug registers", vcpu.set_debug_regs(&self.debug))?;
        set("local APIC", vcpu.set_lapic(&self.lapic))?;
        if let Some(tsc) = tsc {
            msr::set(vcpu, MSR_TSC, tsc)?;
        }
        let is_wanted = |index| index != MSR_TSC && (with_pmu || !is_of_the_pmu(index));
        for &(index, value) in self.msrs.iter().filter(|(index, _)| is_wanted(*index)) {
            let own = msr::get(vcpu, index)?;
            // This bit is the host's to choose, and an older KVM refuses it.
            let value = match index == HWCR.0 {
                true => value & !HWCR.1 | own & HWCR.1,
                false => value,
            };
            let would_mislead = index == MSR_ARCH_CAPABILITIES && value & !own != 0;
            if would_mislead || own != value && !msr::set(vcpu, index, value)? {
                return Err(refused(&format!("MSR {index:#x} = {value:#x}")).into());
            }
        }
        set("run state", vcpu.set_mp_state(self.run_state))?;
        Ok(set("pending events", vcpu.set_vcpu_events(&self.events))?)
    }
}
