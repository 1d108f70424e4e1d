//! Finds out what the host's PMU can do for us.

use std::path::Path;
use std::{fs, io};

use vpmu_core::{Architectural, EventKind, Rings, Vendor};
use vpmu_perf::abi as perf;

use super::pinned::{Encoding, PerfEvent};

const EVENT_SOURCES: &str = "/sys/bus/event_source/devices";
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
    /// Something else refused.
    #[error(
        "perf_event_open failed: {0}; if a seccomp filter or security module confines tallyvm, \
         allow it that call"
    )]
    Refused(io::Error),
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
    /// Checks that this process may count guest events, and learns which.
    pub fn probe() -> Result<Self, Error> {
        let opens = |encoding| PerfEvent::open(encoding, Rings::all()).map(drop);
        opens(generic(Architectural::Cycles))
            .map_err(|error| explain(error, Path::new(EVENT_SOURCES)))?;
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
            cpus: performance_cores(Path::new(EVENT_SOURCES)),
        })
    }

    /// On a hybrid host, the only CPUs on which our events count: its performance cores.
    pub fn cpus(&self) -> Option<&[usize]> {
        self.cpus.as_deref()
    }

    /// How many general counters nobody has pinned, on the calling thread's CPU.
    pub fn free_counters(&self) -> u8 {
        // No fixed counter can count branches.
        let open = || PerfEvent::open(generic(Architectural::Branches), Rings::all()).ok();
        let held: Vec<_> = std::iter::from_fn(|| open().filter(PerfEvent::is_on_a_counter))
            .take(MOST_COUNTERS)
            .collect();
        held.len() as u8
    }

    /// Whether the host has this event, as far as can be known without opening it.
    pub fn can_count(&self, kind: EventKind) -> bool {
        self.encode(kind).is_some()
    }

    pub(super) fn encode(&self, kind: EventKind) -> Option<Encoding> {
        let is_ours = match kind {
            EventKind::Architectural(event) => self.events.contains(&event),
            EventKind::Raw { vendor, .. } => self.vendor == Some(vendor),
            EventKind::Generic(_) | EventKind::Cache(_) => true,
        };
        is_ours.then(|| encoding(kind))
    }
}

pub(super) fn encoding(kind: EventKind) -> Encoding {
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

fn explain(error: io::Error, sources: &Path) -> Error {
    // Permission is checked first, but granting it is no remedy where there is no PMU.
    let has_pmu = ["cpu", "cpu_core"]
        .iter()
        .any(|name| sources.join(name).exists());
    match (error.raw_os_error(), vpmu_perf::paranoia()) {
        _ if !has_pmu => Error::NoPmu,
        (Some(libc::ENOENT | libc::ENODEV | libc::EOPNOTSUPP), _) => Error::NoPmu,
        (Some(libc::EACCES), Some(level @ 2..)) => Error::Paranoid(level),
        _ => Error::Refused(error),
    }
}

fn performance_cores(sources: &Path) -> Option<Vec<usize>> {
    let list = fs::read_to_string(sources.join("cpu_core/cpus")).ok()?;
    let mut cpus = Vec::new();
    for range in list.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cpus.extend(first.parse::<usize>().ok()?..=last.parse().ok()?);
    }
    Some(cpus)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_hybrid_host_limits_the_cpus() {
        let sources = tempfile::tempdir().unwrap();
        fs::create_dir(sources.path().join("cpu")).unwrap();
        assert_eq!(performance_cores(sources.path()), None);

        fs::create_dir(sources.path().join("cpu_core")).unwrap();
        fs::write(sources.path().join("cpu_core/cpus"), "0-2,8\n").unwrap();
        assert_eq!(performance_cores(sources.path()), Some(vec![0, 1, 2, 8]));
    }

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
}
