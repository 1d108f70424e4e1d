//! Finds out what the host's PMU can do for us.

use std::{io, thread};

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use vpmu_core::{Architectural, EventKind, Rings, Vendor};
use vpmu_perf::Obstacle;
use vpmu_perf::abi as perf;

use super::pinned::{Encoding, PerfEvent};

/// More than any model can use.
const MOST_COUNTERS: usize = 12;

/// Why the host's counters are not to be had.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The CPU has none, or a hypervisor hides them.
    #[error(
        "this host has no hardware performance counters; if it is a VM itself, \
         turn on its hypervisor's virtual PMU"
    )]
    NoPmu,
    /// The kernel's policy forbids them to this user.
    #[error(
        "kernel.perf_event_paranoid is {0}, which keeps this user from counting a guest's events; \
         run `sudo sysctl kernel.perf_event_paranoid=1`, or give tallyvm CAP_PERFMON"
    )]
    Paranoid(i32),
    /// Something else refused, or the host has an [`Obstacle`].
    #[error("{}", vpmu_perf::explain_refusal(.0, way_round))]
    Refused(io::Error),
}

impl Error {
    /// What stands in the way, if more privilege would not help.
    pub fn obstacle(&self) -> Option<Obstacle> {
        match self {
            Self::Refused(error) => Obstacle::of(error),
            _ => None,
        }
    }
}

impl From<Obstacle> for Error {
    fn from(obstacle: Obstacle) -> Self {
        Self::Refused(obstacle.into())
    }
}

fn way_round(obstacle: Obstacle) -> &'static str {
    match obstacle {
        Obstacle::MediatedVpmu => "model=native",
        _ => "source=exact for instructions and branches",
    }
}

/// The maker of the host's CPU, if we have a model of its PMU.
pub fn host_vendor() -> Option<Vendor> {
    match &std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() {
        b"Genu" => Some(Vendor::Intel),
        b"Auth" | b"Hygo" => Some(Vendor::Amd),
        _ => None,
    }
}

/// The host's core PMU.
#[derive(Clone, Debug)]
pub struct HostPmu {
    vendor: Option<Vendor>,
    events: Vec<Architectural>,
    cpus: Option<Vec<usize>>,
}

impl HostPmu {
    /// Checks that this process may count guest events, and those alone, and learns which.
    pub fn probe() -> Result<Self, Error> {
        let opens = |encoding| PerfEvent::open(encoding, Rings::all()).map(drop);
        opens(generic(Architectural::Cycles)).map_err(explain)?;
        if vpmu_perf::ignores_exclude_host() {
            return Err(Obstacle::CountsOutsideGuests.into());
        }
        Self::with_events(|encoding| opens(encoding).is_ok()).ok_or(Error::NoPmu)
    }

    /// The PMU that has these [events](Self::events), as another process has found them.
    pub fn described(events: &[EventKind]) -> Option<Self> {
        Self::with_events(|wanted| events.iter().any(|&kind| encoding(kind) == wanted))
    }

    /// Its architectural events.
    pub fn events(&self) -> &[Architectural] {
        &self.events
    }

    /// `None` if it has none of the events that every PMU has.
    pub(crate) fn with_events(has: impl Fn(Encoding) -> bool) -> Option<Self> {
        use Architectural::*;
        let vendor = host_vendor();
        let mut events = vec![Cycles, Instructions, Branches, BranchMisses];
        // AMD's driver answers to the cache events too, but with the L2's.
        if vendor == Some(Vendor::Intel) {
            events.extend([BusCycles, CacheReferences, CacheMisses, RefCycles]);
        }
        events.retain(|&event| has(generic(event)));
        (!events.is_empty()).then(|| Self {
            vendor,
            events,
            cpus: (vpmu_perf::hybrid_pmus().into_iter().next()).map(|pmu| pmu.cpus),
        })
    }

    /// On a hybrid host, the only CPUs on which our events count: its performance cores.
    pub fn cpus(&self) -> Option<&[usize]> {
        self.cpus.as_deref()
    }

    /// Keeps the calling thread to those of [`Self::cpus`] that it may use.
    pub fn pin_thread(&self) -> io::Result<()> {
        let Some(cpus) = self.cpus() else {
            return Ok(());
        };
        let this_thread = Pid::from_raw(0);
        let allowed = sched_getaffinity(this_thread)?;
        let mut kept = CpuSet::new();
        for &cpu in cpus.iter().filter(|&&cpu| allowed.is_set(cpu) == Ok(true)) {
            kept.set(cpu)?;
        }
        Ok(sched_setaffinity(this_thread, &kept)?)
    }

    /// How many general counters nobody has pinned. On Intel, that is with the events of the three
    /// fixed counters running: the NMI watchdog holds one, whose event then takes a general one.
    pub fn free_counters(&self) -> u8 {
        use Architectural::{Branches, Cycles, Instructions, RefCycles};
        let open = |event| PerfEvent::open(generic(event), Rings::all()).ok();
        let count = || {
            // On another kind of core an event waits, and so seems to have a counter.
            self.pin_thread().ok()?;
            let is_intel = self.vendor == Some(Vendor::Intel);
            let _fixed = is_intel.then(|| [Instructions, Cycles, RefCycles].map(open));
            // No fixed counter can count branches.
            let general = std::iter::from_fn(|| open(Branches).filter(PerfEvent::is_on_a_counter));
            Some(Vec::from_iter(general.take(MOST_COUNTERS)).len() as u8)
        };
        let counted = thread::scope(|scope| scope.spawn(count).join());
        counted.ok().flatten().unwrap_or(0)
    }

    /// Whether the host has this event, as far as can be known without opening it.
    pub fn can_count(&self, kind: EventKind) -> bool {
        self.encode(kind).is_some()
    }

    pub(super) fn encode(&self, kind: EventKind) -> Option<Encoding> {
        let is_ours = match kind {
            EventKind::Architectural(event) => self.events.contains(&event),
            // IN_TX and IN_TXCP, which the host's driver may drop without a word.
            EventKind::Raw {
                vendor: Vendor::Intel,
                config,
            } if config >> 32 != 0 => false,
            EventKind::Raw { vendor, .. } => self.vendor == Some(vendor),
            EventKind::Generic(_) | EventKind::Cache(_) => true,
        };
        is_ours.then(|| encoding(kind))
    }
}

pub(crate) fn encoding(kind: EventKind) -> Encoding {
    let (kind, config) = match kind {
        EventKind::Architectural(event) => return generic(event),
        EventKind::Generic(number) => (perf::PERF_TYPE_HARDWARE, number.into()),
        EventKind::Cache(config) => (perf::PERF_TYPE_HW_CACHE, config.into()),
        EventKind::Raw { config, .. } => (perf::PERF_TYPE_RAW, config),
    };
    Encoding { kind, config }
}

/// Perf's generic event, which the host's driver turns into its own vendor's encoding.
/// Like raw events, these go to the performance cores' PMU on a hybrid host.
fn generic(event: Architectural) -> Encoding {
    let config = match event {
        Architectural::Cycles => perf::PERF_COUNT_HW_CPU_CYCLES,
        Architectural::Instructions => perf::PERF_COUNT_HW_INSTRUCTIONS,
        Architectural::BusCycles => perf::PERF_COUNT_HW_BUS_CYCLES,
        Architectural::CacheReferences => perf::PERF_COUNT_HW_CACHE_REFERENCES,
        Architectural::CacheMisses => perf::PERF_COUNT_HW_CACHE_MISSES,
        Architectural::Branches => perf::PERF_COUNT_HW_BRANCH_INSTRUCTIONS,
        Architectural::BranchMisses => perf::PERF_COUNT_HW_BRANCH_MISSES,
        Architectural::RefCycles => perf::PERF_COUNT_HW_REF_CPU_CYCLES,
    };
    Encoding {
        kind: perf::PERF_TYPE_HARDWARE,
        config: config.into(),
    }
}

fn explain(error: io::Error) -> Error {
    match (error.raw_os_error(), vpmu_perf::paranoia()) {
        // Permission is checked first, but granting it is no remedy where there is no PMU.
        _ if !vpmu_perf::has_core_pmu() => Error::NoPmu,
        _ if let Some(obstacle) = Obstacle::of(&error) => obstacle.into(),
        (Some(libc::ENOENT | libc::ENODEV | libc::EOPNOTSUPP), _) => Error::NoPmu,
        (Some(libc::EACCES), Some(level @ 2..)) => Error::Paranoid(level),
        _ => Error::Refused(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn raw_events_stay_with_their_vendor() {
        let pmu = HostPmu {
            vendor: Some(Vendor::Amd),
            events: vec![Architectural::Branches],
            cpus: None,
        };
        let raw = |vendor| {
            pmu.encode(EventKind::Raw {
                vendor,
                config: 0xc8,
            })
        };
        assert_eq!(raw(Vendor::Amd).map(|encoding| encoding.config), Some(0xc8));
        assert!(raw(Vendor::Intel).is_none());
    }

    #[test]
    fn events_in_transactions_are_not_counted() {
        let vendor = Vendor::Intel;
        let pmu = HostPmu {
            vendor: Some(vendor),
            events: Vec::new(),
            cpus: None,
        };
        let can_count = |config| pmu.can_count(EventKind::Raw { vendor, config });
        assert!(can_count(0x013c) && !can_count(0x3c | 1 << 32));
    }
}
