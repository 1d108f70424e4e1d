//! Our own PMU, as opposed to KVM's: its model and source on one VM, and its MSR filter.

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU64, Ordering};

use kvm_bindings::KVM_CAP_HALT_POLL;
use kvm_ioctls::{Kvm, MsrFilterDefaultAction, MsrFilterRange, MsrFilterRangeFlags, VcpuFd, VmFd};
use vm_memory::GuestMemoryMmap;
use vpmu_core::paravirt::{DOORBELL, Paravirt};
use vpmu_core::{BranchTrace, Cpuid, Identity, Layout, Plan, Source, Vendor, Vpmu};
use vpmu_lease::Lease;
use vpmu_source::{Exact, host_vendor};

use crate::backend::Backend;
use crate::engine::{Engine, Ram};
use crate::error::{Context, Error, Result};
use crate::host::{self, enable_cap};
use crate::losses::{LossLog, VpmuStatus};
use crate::options::{Model, OnLoss, Options, ParseError, SourceKind};
use crate::resolve::{Counters, Resolved};
use crate::{msr, rdpmc};

/// The model, as it has been fitted to the host.
pub(crate) enum Shape {
    Registers {
        layout: Layout,
        is_intel_on_amd: bool,
    },
    Paravirt {
        counters: u8,
        vendor: Vendor,
        can_trace: bool,
        has_lbr: bool,
    },
}

/// What a VM's vCPUs share of its vPMU. An MSR access writes to none of it.
pub(crate) struct EmulatedPmu {
    pub(crate) shape: Shape,
    pub(crate) backend: Backend,
    /// Whether the guest has RDPMC, and it will not fault for us to serve.
    pub(crate) misses_rdpmc: bool,
    pub(crate) has_fast_path: bool,
    pub(crate) is_linux: bool,
    pub(crate) only_steps: bool,
    pub(crate) on_loss: OnLoss,
    pub(crate) losses: LossLog,
    pub(crate) dropped_branches: AtomicU64,
    pub(crate) interrupts: AtomicU64,
}

impl EmulatedPmu {
    /// Prepares `vm` and `cpuid` for vCPUs with this vPMU. `None` if the quota has none for them.
    /// A restored guest keeps its `known` layout.
    pub(crate) fn attach(
        options: &Options,
        known: Option<Layout>,
        lease: Option<&Lease>,
        is_linux: bool,
        (kvm, vm): (&Kvm, &VmFd),
        cpuid: &mut Cpuid,
    ) -> Result<Option<Self>> {
        let model = options
            .implied_model()
            .or(host_vendor().map(Model::Registers))
            .ok_or(Error::UnknownVendor)?;
        options.check(model).map_err(Error::Options)?;
        // KVM_CAP_PMU_CAPABILITY reads zero both where KVM has no PMU and where it is too old
        // to turn it off. This capability came in the same release, and tells the two apart.
        if vm.check_extension_raw(kvm_bindings::KVM_CAP_DISABLE_QUIRKS2.into()) == 0 {
            return Err(Error::OldKvm);
        }
        let Some(Resolved {
            backend,
            counters,
            can_trace,
        }) = Resolved::new(options, model, lease)?
        else {
            return Ok(None);
        };
        let chooses_cpu = options.cpu.is_none() && !options.keeps_cpu;
        if chooses_cpu && cpuid.fit_model_number() {
            log::debug!("the guest is shown a generic Intel CPU; cpu=host shows it the host's");
        }
        let shape = match counters {
            Counters::Registers(layout) => {
                let layout = match (can_trace, is_linux) {
                    (true, true) => layout.with_branch_trace(BranchTrace::Wide),
                    (true, false) => layout.with_branch_trace(BranchTrace::ByMode),
                    (false, _) => layout,
                };
                let layout = if options.lbr {
                    layout.with_lbr()
                } else {
                    layout
                };
                // Linux finds Intel's LBR by the model number.
                let needs_skylake =
                    options.lbr && layout.vendor() == Vendor::Intel && known.is_none();
                if needs_skylake && options.keeps_cpu {
                    return Err(Error::Options(ParseError::NoLbr));
                }
                let cpu = options.cpu.or(needs_skylake.then_some(Identity::Skylake));
                Shape::registers(known.unwrap_or(layout), cpu, cpuid)
            }
            Counters::Paravirt(counters) => {
                Shape::paravirt(counters, can_trace, options.lbr, cpuid)
            }
        };
        let is_foreign = matches!(model, Model::Registers(vendor) if host_vendor() != Some(vendor));
        if chooses_cpu && !is_foreign && backend.kind() == SourceKind::Exact {
            cpuid.fit_model_to_exact_source();
        }
        // Only Linux's #GP hook stays in place without exits, and such a guest's RDPMC can need it.
        let needs_exits = !is_linux
            && matches!(
                shape,
                Shape::Registers {
                    is_intel_on_amd: true,
                    ..
                }
            );
        let has_fast_path = !needs_exits && backend.has_fast_path(kvm);
        shape.filter_msrs(vm, is_linux, has_fast_path)?;
        if matches!(backend, Backend::Clock { has_module: false }) {
            // Polling would make halted time look like run time.
            enable_cap(vm, KVM_CAP_HALT_POLL, 0).context("turn halt polling off")?;
        }
        let misses_rdpmc = matches!(shape, Shape::Registers { .. })
            && backend.reserved().is_none()
            && rdpmc::kvm_answers_rdpmc(kvm)?;
        Ok(Some(Self {
            misses_rdpmc,
            has_fast_path,
            is_linux,
            ..Self::new(shape, backend, options, lease.is_some())
        }))
    }

    pub(crate) fn new(shape: Shape, backend: Backend, options: &Options, has_quota: bool) -> Self {
        Self {
            losses: LossLog::new(&backend, has_quota),
            misses_rdpmc: false,
            has_fast_path: false,
            is_linux: false,
            only_steps: options.only_steps,
            on_loss: options.on_loss,
            dropped_branches: AtomicU64::new(0),
            interrupts: AtomicU64::new(0),
            shape,
            backend,
        }
    }

    pub(crate) fn prepare(&self, vcpu: &VcpuFd) -> Result<()> {
        if self
            .layout()
            .is_some_and(|layout| layout.has_branch_trace())
        {
            let misc = msr::get(vcpu, msr::MISC_ENABLE)?;
            msr::set(vcpu, msr::MISC_ENABLE, misc & !msr::MISC_ENABLE_NO_BTS)?;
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
    pub(crate) fn options(&self) -> Options {
        let (model, counters, can_trace) = self.shape.summary();
        Options {
            model: Some(model),
            source: Some(self.backend.kind()),
            counters: Some(counters),
            cpu: None,
            keeps_cpu: false,
            bts: Some(can_trace),
            lbr: self.shape.has_lbr(),
            only_steps: self.only_steps,
            on_loss: self.on_loss,
        }
    }

    pub(crate) fn status(&self) -> VpmuStatus {
        let (model, counters, _) = self.shape.summary();
        VpmuStatus {
            model: model.to_string(),
            source: self.backend.kind().to_string(),
            reserved: self.backend.reserved(),
            dropped_branches: self.dropped_branches.load(Ordering::Relaxed),
            counters,
            estimated: self.losses.has_estimates(),
            interrupts: self.interrupts.load(Ordering::Relaxed),
            losses: self.losses.reports(),
        }
    }
}

impl Shape {
    pub(crate) fn engine<'a>(
        &self,
        source: Box<dyn Source>,
        memory: &'a GuestMemoryMmap,
    ) -> Box<dyn Engine + 'a> {
        match *self {
            Self::Registers { layout, .. } => Box::new(Vpmu::new(layout, source)),
            Self::Paravirt {
                counters,
                vendor,
                can_trace,
                has_lbr,
            } => {
                let mut pmu = Paravirt::new(counters, vendor, source, Ram::new(memory));
                if can_trace {
                    pmu = pmu.with_branch_trace();
                }
                Box::new(if has_lbr {
                    pmu.with_branch_stacks()
                } else {
                    pmu
                })
            }
        }
    }

    pub(crate) fn has_lbr(&self) -> bool {
        match *self {
            Self::Registers { layout, .. } => layout.has_lbr(),
            Self::Paravirt { has_lbr, .. } => has_lbr,
        }
    }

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

    fn registers(layout: Layout, cpu: Option<Identity>, cpuid: &mut Cpuid) -> Self {
        let vendor = layout.vendor();
        let is_foreign = host_vendor() != Some(vendor);
        if is_foreign {
            log::warn!(
                "model={vendor} is not this host's vendor: its counters count only generic events, \
                 and the guest picks its speculation mitigations for the wrong CPU"
            );
        }
        if let Some(identity) = cpu.or(is_foreign.then_some(Identity::Generic(vendor))) {
            cpuid.impersonate(identity);
        }
        cpuid.advertise(&layout);
        Self::Registers {
            is_intel_on_amd: is_foreign && vendor == Vendor::Intel,
            layout,
        }
    }

    fn paravirt(counters: u8, can_trace: bool, has_lbr: bool, cpuid: &mut Cpuid) -> Self {
        cpuid.advertise_paravirt(counters, can_trace);
        if has_lbr {
            cpuid.advertise_paravirt_stacks();
        }
        Self::Paravirt {
            vendor: host::vendor(),
            counters,
            can_trace,
            has_lbr,
        }
    }

    /// Makes the accesses to its registers exit to us, but for those that the module must see first.
    fn filter_msrs(&self, vm: &VmFd, is_linux: bool, has_fast_path: bool) -> Result<()> {
        let mut plan = Plan::default();
        let trapped = match *self {
            Self::Registers { layout, .. } => {
                if has_fast_path {
                    Vpmu::new(layout, Box::new(Exact)).write_rules(&mut plan, is_linux);
                }
                let flagged = |ranges: &'static [RangeInclusive<u32>], flags| {
                    ranges.iter().map(move |msrs| (msrs.clone(), flags))
                };
                let registers = flagged(layout.msr_ranges(), MsrFilterRangeFlags::all());
                let aliases = flagged(rdpmc::aliases(is_linux), MsrFilterRangeFlags::READ);
                let lbr = flagged(layout.lbr_msr_ranges(), MsrFilterRangeFlags::all());
                registers.chain(lbr).chain(aliases).collect()
            }
            Self::Paravirt { .. } if has_fast_path => Vec::new(),
            Self::Paravirt { .. } => vec![(DOORBELL..=DOORBELL, MsrFilterRangeFlags::WRITE)],
        };
        // A clear bit makes an exit. KVM reads the bitmap in whole longs.
        let bitmaps = Vec::from_iter(trapped.iter().map(|(msrs, _)| {
            let covered = msrs.clone().filter(|&msr| plan.covers(msr));
            covered
                .fold(0u64, |bits, msr| bits | 1 << (msr - msrs.start()))
                .to_le_bytes()
        }));
        let ranges = trapped
            .iter()
            .zip(&bitmaps)
            .map(|((msrs, flags), bitmap)| MsrFilterRange {
                flags: *flags,
                base: *msrs.start(),
                msr_count: msrs.end() - msrs.start() + 1,
                bitmap,
            });
        host::exit_on_filtered_msrs(vm)?;
        vm.set_msr_filter(MsrFilterDefaultAction::ALLOW, &Vec::from_iter(ranges))
            .context("trap the PMU's registers")
    }
}
