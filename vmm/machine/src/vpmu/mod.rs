//! Wires the virtual PMU to KVM: chooses its model and source, and sets its traps.

mod driver;
mod fit;
mod ledger;
mod lenient;
mod lvtpc;
mod names;
mod native;
mod options;
mod paravirt;
mod supply;
mod trap;

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use kvm_bindings::{KVM_CAP_HALT_POLL, KVM_CAP_X86_USER_SPACE_MSR, KVM_MSR_EXIT_REASON_FILTER};
use kvm_ioctls::{MsrFilterDefaultAction, MsrFilterRange, MsrFilterRangeFlags, VcpuFd, VmFd};
use vpmu_core::paravirt::DOORBELL;
use vpmu_core::{BranchTrace, Cpuid, Identity, Layout, Vendor};
use vpmu_lease::Lease;
use vpmu_source::host_vendor;

pub(crate) use driver::{PmuState, VcpuPmu};
pub use ledger::{LossReport, VpmuStatus};
pub(crate) use lenient::{is_lenient, rewrite_restored_rdpmcs};
pub(crate) use native::Native;
pub use options::{Model, OnLoss, SourceKind, VpmuOptions};

use crate::error::{Context, Result};
use crate::machine::enable_cap;
use crate::vcpu::{MISC_ENABLE_NO_BTS, MSR_MISC_ENABLE, get_msr, set_msr};

use fit::{Counters, Fit};
use ledger::Ledger;
use supply::Supply;

/// Why the vPMU asked for is not to be had.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Options(#[from] options::ParseError),
    #[error(transparent)]
    Counters(vpmu_source::Error),
    #[error("source=hardware is not to be had: {0}; or take source=clock, which has cycles only")]
    NoHardware(vpmu_source::Error),
    #[error("this CPU is neither Intel's nor AMD's; choose model=intel or model=amd")]
    UnknownVendor,
    #[error("this host's KVM cannot hand its PMU over; upgrade it to Linux 5.18 or later")]
    OldKvm,
    #[error(
        "this host's KVM answers RDPMC itself, so this guest's counts would be wrong; load the \
         host's module, take model=paravirt, or upgrade the host to Linux 6.9"
    )]
    LenientKvm,
    #[error("{0}")]
    Quota(String),
    #[error(
        "this host's KVM has no vPMU of its own: the CPU has no PMU or is hybrid, or kvm.enable_pmu \
         is off; leave model= out"
    )]
    NoNative,
    #[error("model=native can have {0:?} counters on this host; take one of those")]
    NativeCounters(Vec<u8>),
}

/// The model, as it has been fitted to the host.
enum Shape {
    Registers {
        layout: Layout,
        is_intel_on_amd: bool,
    },
    Paravirt {
        counters: u8,
        vendor: Vendor,
        can_trace: bool,
    },
}

/// What a VM's vCPUs share of its vPMU. None of it is touched on the way to an MSR.
pub(crate) struct Shared {
    shape: Shape,
    supply: Supply,
    /// Whether the guest has RDPMC, and it will not fault for us to serve.
    pub(crate) misses_rdpmc: bool,
    only_steps: bool,
    dropped_branches: AtomicU64,
    on_loss: OnLoss,
    ledger: Ledger,
    interrupts: AtomicU64,
}

impl Shared {
    /// Prepares `vm` and `cpuid` for vCPUs with this vPMU. `None` if the quota has none for them.
    /// A restored guest keeps its `known` layout.
    pub(crate) fn attach(
        options: &VpmuOptions,
        known: Option<Layout>,
        lease: Option<&Lease>,
        is_linux: bool,
        vm: &VmFd,
        cpuid: &mut Cpuid,
    ) -> Result<Option<Arc<Self>>> {
        let model = options
            .implied_model()
            .or(host_vendor().map(Model::Registers))
            .ok_or(Error::UnknownVendor)?;
        options.check(model).map_err(Error::Options)?;
        // KVM_CAP_PMU_CAPABILITY reads zero both where KVM has no PMU and where it is too old
        // to turn it off. This capability came in the same release, and tells the two apart.
        if vm.check_extension_raw(kvm_bindings::KVM_CAP_DISABLE_QUIRKS2.into()) == 0 {
            return Err(Error::OldKvm.into());
        }
        let Some(Fit {
            supply,
            counters,
            can_trace,
        }) = Fit::new(options, model, lease)?
        else {
            return Ok(None);
        };
        if options.cpu.is_none() && !options.keeps_cpu && cpuid.fit_model_number() {
            log::debug!("the guest is shown a generic Intel CPU; cpu=host shows it the host's");
        }
        let shape = match counters {
            Counters::Registers(layout) => {
                let layout = match (can_trace, is_linux) {
                    (true, true) => layout.with_branch_trace(BranchTrace::Wide),
                    (true, false) => layout.with_branch_trace(BranchTrace::ByMode),
                    (false, _) => layout,
                };
                Shape::registers(known.unwrap_or(layout), options.cpu, is_linux, vm, cpuid)?
            }
            Counters::Paravirt(counters) => Shape::paravirt(counters, can_trace, vm, cpuid)?,
        };
        if matches!(supply, Supply::Clock { has_module: false }) {
            // Polling would make halted time look like run time.
            enable_cap(vm, KVM_CAP_HALT_POLL, 0).to("turn halt polling off")?;
        }
        Ok(Some(Arc::new(Self {
            ledger: Ledger::new(&supply, lease.is_some()),
            misses_rdpmc: matches!(shape, Shape::Registers { .. })
                && supply.reserved().is_none()
                && is_lenient()?,
            only_steps: options.only_steps,
            dropped_branches: AtomicU64::new(0),
            on_loss: options.on_loss,
            interrupts: AtomicU64::new(0),
            shape,
            supply,
        })))
    }

    pub(crate) fn prepare(&self, vcpu: &VcpuFd) -> Result<()> {
        if self
            .layout()
            .is_some_and(|layout| layout.has_branch_trace())
        {
            let misc = get_msr(vcpu, MSR_MISC_ENABLE)?;
            set_msr(vcpu, MSR_MISC_ENABLE, misc & !MISC_ENABLE_NO_BTS)?;
        }
        Ok(())
    }

    pub(crate) fn layout(&self) -> Option<Layout> {
        match self.shape {
            Shape::Registers { layout, .. } => Some(layout),
            Shape::Paravirt { .. } => None,
        }
    }

    /// The options that ask for this very vPMU, by name.
    pub(crate) fn options(&self) -> VpmuOptions {
        let (model, counters, can_trace) = self.shape.summary();
        VpmuOptions {
            model: Some(model),
            source: Some(self.supply.kind()),
            counters: Some(counters),
            cpu: None,
            keeps_cpu: false,
            bts: Some(can_trace),
            only_steps: self.only_steps,
            on_loss: self.on_loss,
        }
    }

    pub(crate) fn status(&self) -> VpmuStatus {
        let (model, counters, _) = self.shape.summary();
        VpmuStatus {
            model: model.to_string(),
            source: self.supply.kind().to_string(),
            reserved: self.supply.reserved(),
            dropped_branches: self.dropped_branches.load(Ordering::Relaxed),
            counters,
            estimated: self.ledger.has_estimates(),
            interrupts: self.interrupts.load(Ordering::Relaxed),
            losses: self.ledger.reports(),
        }
    }
}

impl Shape {
    /// The model, its general counters, and whether it traces branches.
    fn summary(&self) -> (Model, u8, bool) {
        match *self {
            Self::Registers { layout, .. } => (
                Model::Registers(layout.vendor()),
                layout.general(),
                layout.has_branch_trace(),
            ),
            Self::Paravirt {
                counters,
                can_trace,
                ..
            } => (Model::Paravirt, counters, can_trace),
        }
    }

    fn registers(
        layout: Layout,
        cpu: Option<Identity>,
        is_linux: bool,
        vm: &VmFd,
        cpuid: &mut Cpuid,
    ) -> Result<Self> {
        let vendor = layout.vendor();
        let is_foreign = host_vendor() != Some(vendor);
        if is_foreign {
            log::warn!(
                "model={vendor} is not this host's vendor: only generic events count, and the \
                 guest picks its speculation mitigations for the wrong CPU"
            );
        }
        if let Some(identity) = cpu.or(is_foreign.then_some(Identity::Generic(vendor))) {
            cpuid.impersonate(identity);
        }
        cpuid.advertise(&layout);

        let registers = layout
            .msr_ranges()
            .iter()
            .map(|msrs| (msrs, MsrFilterRangeFlags::all()));
        let aliases = trap::rdpmc_aliases(is_linux)
            .iter()
            .map(|msrs| (msrs, MsrFilterRangeFlags::READ));
        filter_msrs(vm, registers.chain(aliases))?;
        Ok(Self::Registers {
            is_intel_on_amd: is_foreign && vendor == Vendor::Intel,
            layout,
        })
    }

    fn paravirt(counters: u8, can_trace: bool, vm: &VmFd, cpuid: &mut Cpuid) -> Result<Self> {
        cpuid.advertise_paravirt(counters, can_trace);
        filter_msrs(
            vm,
            [(&(DOORBELL..=DOORBELL), MsrFilterRangeFlags::WRITE)].into_iter(),
        )?;
        // On a third vendor's CPU the source refuses raw events, whoever's they are taken to be.
        let vendor = host_vendor().unwrap_or(Vendor::Intel);
        Ok(Self::Paravirt {
            counters,
            vendor,
            can_trace,
        })
    }
}

/// Makes these accesses to these registers exit to us.
fn filter_msrs<'a>(
    vm: &VmFd,
    trapped: impl Iterator<Item = (&'a RangeInclusive<u32>, MsrFilterRangeFlags)>,
) -> Result<()> {
    // A clear bit makes an exit. KVM reads the bitmap in whole longs.
    const ALL_EXIT: [u8; 8] = [0; 8];
    let ranges: Vec<_> = trapped
        .map(|(msrs, flags)| MsrFilterRange {
            flags,
            base: *msrs.start(),
            msr_count: msrs.end() - msrs.start() + 1,
            bitmap: &ALL_EXIT,
        })
        .collect();
    enable_cap(vm, KVM_CAP_X86_USER_SPACE_MSR, KVM_MSR_EXIT_REASON_FILTER)
        .and_then(|()| vm.set_msr_filter(MsrFilterDefaultAction::ALLOW, &ranges))
        .to("trap the PMU's registers")
}
