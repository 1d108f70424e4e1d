//! `model=native`: KVM's own vPMU, held to a quota by CPUID and KVM's event filter.

use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};

use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use vpmu_core::{Architectural, Cpuid, EventKind, Vendor};
use vpmu_lease::{Lease, Terms};
use vpmu_source::is_kvms_vpmu_mediated;

use crate::error::{Context, Error, Result};
use crate::host::{self, lock};
use crate::losses::{LossReport, VpmuStatus};
use crate::options::{Model, Options};
use crate::{msr, resolve};

const INTEL_PERFMON: u32 = 0xa;
const EXTENDED_FEATURES: u32 = 0x8000_0001;
const ECX_PERFCTR_CORE: u32 = 1 << 23;
const AMD_PERFMON: u32 = 0x8000_0022;
const MSR_PERF_CAPABILITIES: u32 = 0x345;
const LBR_FORMAT: u64 = 0x3f;
const PEBS_FORMAT: u64 = 0xf00;
const FIXED_EVENTS: [Architectural; 3] = [
    Architectural::Instructions,
    Architectural::Cycles,
    Architectural::RefCycles,
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Counters {
    general: u8,
    fixed: u8,
}

impl Counters {
    fn total(self) -> u8 {
        self.general + self.fixed
    }

    /// Every shape that CPUID can describe within what KVM offers, the largest first.
    fn shapes(cpuid: &mut Cpuid, vendor: Vendor) -> Vec<Self> {
        let (general, fixed) = match vendor {
            Vendor::Intel => {
                let perfmon = cpuid.leaf(INTEL_PERFMON);
                let fixed = perfmon.edx as u8 & 0x1f;
                (
                    Vec::from_iter(2..=(perfmon.eax >> 8) as u8),
                    fixed.min(1)..=fixed,
                )
            }
            Vendor::Amd if cpuid.leaf(AMD_PERFMON).eax & 1 != 0 => (
                Vec::from_iter(1..=cpuid.leaf(AMD_PERFMON).ebx as u8 & 0xf),
                0..=0,
            ),
            Vendor::Amd if cpuid.leaf(EXTENDED_FEATURES).ecx & ECX_PERFCTR_CORE != 0 => {
                (vec![4, 6], 0..=0)
            }
            Vendor::Amd => (vec![4], 0..=0),
        };
        let with_fixed = |general| fixed.clone().map(move |fixed| Self { general, fixed });
        let mut shapes = Vec::from_iter(general.into_iter().flat_map(with_fixed));
        shapes.sort_by_key(|shape| std::cmp::Reverse((shape.total(), shape.fixed)));
        shapes
    }

    fn describe(self, cpuid: &mut Cpuid, vendor: Vendor) {
        let (general, fixed) = (u32::from(self.general), u32::from(self.fixed));
        match vendor {
            Vendor::Intel => {
                let perfmon = cpuid.leaf(INTEL_PERFMON);
                perfmon.eax = perfmon.eax & !0xff00 | general << 8;
                perfmon.edx = perfmon.edx & !0x1f | fixed;
            }
            Vendor::Amd if cpuid.leaf(AMD_PERFMON).eax & 1 != 0 => {
                let perfmon = cpuid.leaf(AMD_PERFMON);
                perfmon.ebx = perfmon.ebx & !0xf | general;
            }
            Vendor::Amd if general == 4 => cpuid.leaf(EXTENDED_FEATURES).ecx &= !ECX_PERFCTR_CORE,
            Vendor::Amd => {}
        }
    }
}

pub(crate) struct Native {
    vm: Arc<VmFd>,
    counters: Counters,
    /// Intel's IA32_PERF_CAPABILITIES, which offers LBR and PEBS.
    capabilities: u64,
    losses: Mutex<Vec<LossReport>>,
}

/// The first of a tenant's limits that KVM has no way to keep.
fn unenforceable(terms: &Terms) -> Option<&'static str> {
    let limits = [
        (
            "samples_per_second",
            terms.limits.samples_per_second.is_some(),
        ),
        (
            "counter_hours_per_day",
            terms.limits.counter_hours_per_day.is_some(),
        ),
        (
            "the host's samples_per_second",
            terms.samples_per_second.is_some(),
        ),
    ];
    limits
        .into_iter()
        .find_map(|(name, is_set)| is_set.then_some(name))
}

impl Native {
    /// `cpuid` has KVM's own account of its PMU.
    pub(crate) fn attach(
        options: &Options,
        lease: Option<&Lease>,
        kvm: &Kvm,
        vm: &Arc<VmFd>,
        cpuid: &mut Cpuid,
    ) -> Result<Arc<Self>> {
        let vendor = host::vendor();
        let mut shapes = Counters::shapes(cpuid, vendor);
        if !host::has_kvms_pmu(vm) || shapes.is_empty() {
            return Err(Error::NoNative);
        }
        let all = shapes[0].total();
        let mut offered = Vec::from_iter(shapes.iter().map(|shape| shape.general));
        offered.sort_unstable();
        offered.dedup();
        shapes.retain(|shape| {
            options
                .counters
                .is_none_or(|general| shape.general == general)
        });
        let mut counters = *shapes.first().ok_or(Error::NativeCounters(offered))?;

        let mut capabilities = match vendor {
            Vendor::Intel => msr::feature(kvm, MSR_PERF_CAPABILITIES)?,
            Vendor::Amd => 0,
        };
        if let Some(lease) = lease {
            resolve::check_broker(lease)?;
            let terms = lease.terms();
            let refuse = |limit| {
                Error::Quota(format!(
                    "model=native cannot keep to {limit}; leave model= out"
                ))
            };
            if let Some(limit) = unenforceable(&terms) {
                return Err(refuse(limit.into()));
            }
            let most = counters.total().min(terms.allowance(vendor).meters);
            let size = resolve::take(lease, options, most)?;
            let fitting = shapes.into_iter().find(|shape| shape.total() <= size);
            counters = fitting.ok_or_else(|| refuse(format!("counters = {size} on this host")))?;
            if !terms.limits.bts {
                capabilities &= !LBR_FORMAT;
            }
        }
        if options.bts == Some(false) {
            capabilities &= !LBR_FORMAT;
        }
        if is_kvms_vpmu_mediated() && counters.total() < all {
            log::warn!(
                "with fewer than the host's {all} counters, KVM's mediated vPMU exits at each RDPMC \
                 and at each access to the global registers; leave out counters=, or raise the quota"
            );
        }
        counters.describe(cpuid, vendor);
        let native = Self {
            vm: vm.clone(),
            losses: Mutex::default(),
            counters,
            capabilities,
        };
        lease.map_or(Ok(()), |lease| native.enforce(&lease.terms()))?;
        Ok(native.into())
    }

    /// The options that ask for this very vPMU, by name.
    pub(crate) fn options(&self) -> Options {
        Options {
            model: Some(Model::Native),
            counters: Some(self.counters.general),
            bts: (self.capabilities & LBR_FORMAT == 0).then_some(false),
            ..Options::default()
        }
    }

    pub(crate) fn prepare(&self, vcpu: &VcpuFd) -> Result<()> {
        if self.capabilities != 0
            && msr::set(vcpu, MSR_PERF_CAPABILITIES, self.capabilities)?
            && self.capabilities & PEBS_FORMAT != 0
        {
            let misc = msr::get(vcpu, msr::MISC_ENABLE)?;
            msr::set(vcpu, msr::MISC_ENABLE, misc & !msr::MISC_ENABLE_NO_PEBS)?;
        }
        Ok(())
    }

    /// CPUID cannot change, so terms that it no longer keeps stop every counter.
    pub(crate) fn enforce(&self, terms: &Terms) -> Result<()> {
        let allowance = terms.allowance(host::vendor());
        let broken = unenforceable(terms)
            .or(
                (allowance.counters.min(allowance.meters) < self.counters.total())
                    .then_some("fewer counters"),
            )
            .or(
                (!allowance.branch_trace && self.capabilities & LBR_FORMAT != 0)
                    .then_some("bts = false"),
            );
        let Some(limit) = broken else {
            return filter(&self.vm, allowance.events.as_deref());
        };
        let message = format!(
            "no event is counted: a running model=native cannot keep to {limit}; restart the VM"
        );
        let mut losses = lock(&self.losses);
        if losses.iter().all(|loss| loss.message != message) {
            log::warn!("{message}");
            losses.push(LossReport {
                kind: "over-quota".into(),
                event: None,
                count: 1,
                message,
            });
        }
        filter(&self.vm, Some(&[]))
    }

    pub(crate) fn status(&self) -> VpmuStatus {
        VpmuStatus {
            model: Model::Native.to_string(),
            source: "kvm".into(),
            reserved: None,
            counters: self.counters.general,
            estimated: false,
            interrupts: 0,
            dropped_branches: 0,
            losses: lock(&self.losses).clone(),
        }
    }
}

/// Lets only these events count, or all (Documentation/virt/kvm/api.rst, `KVM_SET_PMU_EVENT_FILTER`).
#[allow(unsafe_code)]
fn filter(vm: &VmFd, allowed: Option<&[EventKind]>) -> Result<()> {
    const MOST_EVENTS: usize = 300;
    /// KVM tells events apart by these bits alone.
    const EVENT_AND_UNIT_MASK: u64 = 0xf_0000_ffff;
    #[repr(C)]
    struct Filter {
        denies: u32,
        count: u32,
        fixed_counters: u32,
        flags: [u32; 5],
        events: [u64; MOST_EVENTS],
    }
    nix::ioctl_write_ptr_bad!(kvm_set_pmu_event_filter, 0x4020_aeb2, Filter);

    let listed = allowed.unwrap_or_default();
    let is_listed =
        |&(_, event): &(u32, Architectural)| listed.contains(&EventKind::Architectural(event));
    let mut filter = Filter {
        denies: allowed.is_none().into(),
        count: 0,
        fixed_counters: (0..)
            .zip(FIXED_EVENTS)
            .filter(is_listed)
            .map(|(index, _)| 1 << index)
            .sum(),
        flags: [0; 5],
        events: [0; MOST_EVENTS],
    };
    let encodings = listed
        .iter()
        .filter_map(|kind| kind.encoding(host::vendor()));
    for (place, encoding) in filter.events.iter_mut().zip(encodings) {
        *place = encoding & EVENT_AND_UNIT_MASK;
        filter.count += 1;
    }
    // SAFETY: KVM only reads the head, and as many events as that counts.
    let outcome = unsafe { kvm_set_pmu_event_filter(vm.as_raw_fd(), &filter) };
    outcome.map(drop).context("set KVM's event filter")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn intels_counters_shrink_to_two_and_a_fixed_one() {
        let mut cpuid = Cpuid(Vec::new());
        (cpuid.leaf(INTEL_PERFMON).eax, cpuid.leaf(INTEL_PERFMON).edx) = (0x0830_0802, 0x603);
        let shapes = Counters::shapes(&mut cpuid, Vendor::Intel);
        assert_eq!(
            (shapes[0].total(), shapes[shapes.len() - 1].total()),
            (11, 3)
        );
        let within_four = shapes.iter().find(|shape| shape.total() <= 4).unwrap();
        within_four.describe(&mut cpuid, Vendor::Intel);
        assert_eq!(
            (cpuid.leaf(INTEL_PERFMON).eax, cpuid.leaf(INTEL_PERFMON).edx),
            (0x0830_0202, 0x602)
        );
    }
}
