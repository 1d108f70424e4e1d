//! Keeps a VM's losses, and reports each to the user once.

mod names;

use std::sync::Mutex;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use vpmu_core::{Event, EventKind, Loss, LossKind, MAX_INTERRUPTS_PER_SECOND};

use crate::backend::Backend;
use crate::host::lock;
use crate::options::SourceKind;

/// A guest can ask for countless events. Past this many entries they are no longer named.
const NAMED_LIMIT: usize = 16;
/// For how long after it was last noticed a loss counts as present.
const RECENT: Duration = Duration::from_secs(5);

/// How a VM's vPMU has fared.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VpmuStatus {
    /// `intel`, `amd` or `paravirt`.
    pub model: String,
    /// `hardware`, `clock` or `exact`.
    pub source: String,
    /// How many physical counters the host's module holds for it, if it uses the module.
    #[serde(default)]
    pub reserved: Option<u8>,
    /// General counters per vCPU.
    pub counters: u8,
    /// Whether any count is an estimate: multiplexed, or taken from the clock.
    pub estimated: bool,
    /// Overflow interrupts delivered to all vCPUs.
    pub interrupts: u64,
    /// Branches for which the guest's trace buffers had no place.
    #[serde(default)]
    pub dropped_branches: u64,
    /// What the guest could not see.
    pub losses: Vec<LossReport>,
}

/// One kind of loss, to one event.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LossReport {
    /// `unsupported`, `multiplexed`, `starved`, `stolen`, `throttled`, `rate-capped`, `followed`,
    /// `branches-dropped`, `denied`, `over-quota`, `trace-denied` or `refused`.
    pub kind: String,
    /// The event as `perf` spells it.
    pub event: Option<String>,
    /// How often it was noticed.
    pub count: u64,
    /// What it means, and the remedy.
    pub message: String,
}

/// What a vCPU's vPMU has used, and how it fares now.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct VcpuUsage {
    /// The time for which its counters have run, added up.
    pub counter_time: Duration,
    /// The [kinds](LossReport::kind) of loss that go on, or that the VM had in the last five seconds.
    pub present_losses: Vec<String>,
}

/// A kind of loss. New ones go here, since [`LossKind`] is released and cannot grow.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Core(LossKind),
    /// A write that would have started a counter or a trace raised #GP instead.
    Refused,
}

impl Kind {
    fn name(self) -> &'static str {
        match self {
            Self::Core(LossKind::Unsupported) => "unsupported",
            Self::Core(LossKind::Multiplexed) => "multiplexed",
            Self::Core(LossKind::Starved) => "starved",
            Self::Core(LossKind::Stolen) => "stolen",
            Self::Core(LossKind::Throttled) => "throttled",
            Self::Core(LossKind::RateCapped) => "rate-capped",
            Self::Core(LossKind::Followed) => "followed",
            Self::Core(LossKind::Denied) => "denied",
            Self::Core(LossKind::OverQuota) => "over-quota",
            Self::Core(LossKind::TraceDenied) => "trace-denied",
            Self::Core(LossKind::BranchesDropped) => "branches-dropped",
            Self::Refused => "refused",
        }
    }
}

struct Entry {
    loss: (Kind, Option<Event>),
    count: u64,
    last_noticed: Instant,
}

pub(crate) struct LossLog {
    source: SourceKind,
    reserved: Option<u8>,
    is_borrowed: bool,
    has_quota: bool,
    entries: Mutex<Vec<Entry>>,
}

impl LossLog {
    pub(crate) fn new(backend: &Backend, has_quota: bool) -> Self {
        Self {
            source: backend.kind(),
            reserved: backend.reserved(),
            is_borrowed: matches!(backend, Backend::Borrowed { .. }),
            entries: Mutex::default(),
            has_quota,
        }
    }

    pub(crate) fn record(&self, kind: Kind, event: Option<Event>) {
        let mut entries = lock(&self.entries);
        let is_known = entries.iter().any(|entry| entry.loss == (kind, event));
        let event = event.filter(|_| is_known || entries.len() < NAMED_LIMIT);
        let (loss, last_noticed) = ((kind, event), Instant::now());
        match entries.iter_mut().find(|entry| entry.loss == loss) {
            Some(entry) => (entry.count, entry.last_noticed) = (entry.count + 1, last_noticed),
            None => {
                entries.push(Entry {
                    loss,
                    count: 1,
                    last_noticed,
                });
                drop(entries);
                log::warn!("{}", self.message(kind, event));
            }
        }
    }

    pub(crate) fn has_estimates(&self) -> bool {
        let multiplexed = |entry: &Entry| entry.loss.0 == Kind::Core(LossKind::Multiplexed);
        self.source == SourceKind::Clock || lock(&self.entries).iter().any(multiplexed)
    }

    /// The kinds that were noticed lately, or are among the `standing` ones.
    pub(crate) fn present(&self, standing: &[LossKind]) -> Vec<String> {
        let is_present = |entry: &&Entry| {
            matches!(entry.loss.0, Kind::Core(kind) if standing.contains(&kind))
                || entry.last_noticed.elapsed() < RECENT
        };
        let entries = lock(&self.entries);
        let present = entries.iter().filter(is_present);
        present.map(|entry| entry.loss.0.name().into()).collect()
    }

    pub(crate) fn reports(&self) -> Vec<LossReport> {
        let report = |&Entry {
                          loss: (kind, event),
                          count,
                          ..
                      }: &Entry| LossReport {
            kind: kind.name().into(),
            event: event.map(|event| event.to_string()),
            count,
            message: self.message(kind, event),
        };
        lock(&self.entries).iter().map(report).collect()
    }

    pub(crate) fn message(&self, kind: Kind, event: Option<Event>) -> String {
        match kind {
            Kind::Core(kind) => self.core_message(Loss { kind, event }),
            Kind::Refused => "a count or a trace is missing: the guest tried to start it with a \
                counter or a bit that its PMU does not have; leave out cpu=, and for Linux before \
                5.19 on AMD take counters=6"
                .into(),
        }
    }

    fn core_message(&self, loss: Loss) -> String {
        const UNPIN: &str = "end the host's pinned perf events, or turn off kernel.nmi_watchdog";
        let event = loss.event.map_or("a further event".into(), names::describe);
        match (loss.kind, loss.event.map(|event| event.kind)) {
            (LossKind::Unsupported, _) if self.source == SourceKind::Clock => format!(
                "{event} reads zero: the clock source has cycles only; \
                 other events need source=hardware, on a host with a PMU"
            ),
            (LossKind::Unsupported, _) if self.source == SourceKind::Exact => format!(
                "{event} reads zero or is not counted: the exact source has only instructions and some \
                 kinds of branches; use those, as with `-e instructions:u`, in a group of their own. \
                 rr and `perf record` open cycles anyway, which does them no harm"
            ),
            (LossKind::Denied, _) => format!(
                "{event} is not counted: it is not among the tenant's `events`; \
                 `tallyvm quota list` shows those"
            ),
            (LossKind::OverQuota, _) => format!(
                "{event} is not counted: the VM's quota has no counter left for it; \
                 `tallyvm ps` shows how many it has"
            ),
            (LossKind::TraceDenied, _) => {
                "the guest's branch traces and stacks are empty: the tenant's quota has bts = false".into()
            }
            (LossKind::Starved, _) if self.is_borrowed => format!(
                "{event} is not being counted: the host has no free counter, or the broker has yet \
                 to lend the event; try again, or {UNPIN}"
            ),
            (LossKind::RateCapped, _) if self.has_quota => "samples are late or lost: the guest reached \
                its tenant's samples_per_second, its share of the host's, or the built-in cap; sample less often".into(),
            (LossKind::Followed, _) => format!(
                "{event} is short: tallyvm runs traced code and a sample's branch stack itself, and \
                 counts only their instructions and branches; use those events, or count apart"
            ),
            (LossKind::BranchesDropped, _) => "branches are missing from the guest's trace: its \
                buffer was full, or not in memory; make it larger, or empty it sooner"
                .into(),
            (LossKind::Unsupported, Some(EventKind::Raw { vendor, .. })) => format!(
                "{event} reads zero: this host cannot count that {vendor} event; \
                 use a generic event, or the model of the host's own vendor"
            ),
            (LossKind::Unsupported, _) => {
                format!("{event} reads zero: this host cannot count it; choose another event")
            }
            (LossKind::Multiplexed, _) if let Some(reserved) = self.reserved => format!(
                "{event} is an estimate: it is multiplexed on the {reserved} counters that the \
                 host's module reserves; count fewer events at once, or raise its `counters`"
            ),
            (LossKind::Multiplexed, _) => format!(
                "{event} is an estimate: it is multiplexed, since the host has too few free \
                 counters; count fewer events at once"
            ),
            (LossKind::Starved, _) => {
                format!("{event} is not being counted: the host has no free counter; {UNPIN}")
            }
            (LossKind::Stolen, _) => {
                format!("{event} is short: the host took its counter while it ran; {UNPIN}")
            }
            (LossKind::Throttled, _) => format!(
                "{event} may be short: the host throttled it; sample less often, \
                 or raise the host's kernel.perf_event_max_sample_rate"
            ),
            (LossKind::RateCapped, _) => format!(
                "samples are late or lost: the guest reached the cap on overflow interrupts \
                 ({MAX_INTERRUPTS_PER_SECOND} a second, or half of a vCPU's time); \
                 sample less often"
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use vpmu_core::{Rings, Vendor};

    use super::*;

    #[test]
    fn a_raw_event_has_the_name_that_its_user_knows() {
        let log = LossLog::new(&Backend::Exact { has_module: false }, false);
        log.record(
            Kind::Core(LossKind::Unsupported),
            Event::parse("r287:u", Vendor::Amd),
        );
        let LossReport { event, message, .. } = &log.reports()[0];
        assert_eq!(event.as_deref(), Some("r287:u"));
        assert!(
            message.starts_with("stalled-cycles-frontend (r287:u) reads zero"),
            "{message}"
        );
    }

    #[test]
    fn a_guest_cannot_grow_the_log() {
        let log = LossLog::new(&Backend::Exact { has_module: false }, false);
        for config in 0..1000 {
            let kind = EventKind::Raw {
                vendor: Vendor::Amd,
                config,
            };
            let event = Some(Event {
                kind,
                rings: Rings::USER,
            });
            log.record(Kind::Core(LossKind::Unsupported), event);
        }
        let reports = log.reports();
        assert_eq!(reports.len(), NAMED_LIMIT + 1);
        assert_eq!(reports.iter().map(|report| report.count).sum::<u64>(), 1000);
    }
}
