//! What to sample, and how often.
//!
//! All states share one fixed period. Perf's own frequency mode would give each state's event a
//! period of its own, and a state that does little as many samples as one that does much.

use std::time::{Duration, Instant};

use nix::unistd::Pid;
use vpmu_perf::Scope;

use crate::event::Part;
use crate::{Count, Error, Event};

const CALIBRATION: Duration = Duration::from_millis(50);

/// How often to sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rate {
    /// About so many times for each second on a CPU.
    Frequency(u64),
    /// Once in so many events.
    Period(u64),
}

impl Rate {
    /// Each sample stops a vCPU, which must still get some work done.
    pub const HIGHEST_FREQUENCY: u64 = 10_000;
    /// The kernel throttles a period that is too short for its event.
    pub const SHORTEST_PERIOD: u64 = 10_000;
}

#[derive(Clone, Copy)]
pub(super) struct Plan {
    pub(super) event: Event,
    pub(super) period: u64,
}

impl Plan {
    pub(super) fn new(event: Option<Event>, rate: Rate, vcpus: &[Pid]) -> Result<Self, Error> {
        let event = match event {
            Some(event) => event,
            None => Event::defaults()?[0],
        };
        let period = match rate {
            Rate::Period(period) => period,
            Rate::Frequency(frequency) => {
                let per_second = 1e9 * events_per_nanosecond(event, vcpus)?;
                // An odd period does not keep step with a loop as easily.
                (per_second as u64 / frequency.clamp(1, Rate::HIGHEST_FREQUENCY)) | 1
            }
        };
        let period = period.max(Rate::SHORTEST_PERIOD);
        Ok(Self { event, period })
    }
}

/// Measured on the vCPUs and, since they may be idle, on this thread while it spins.
fn events_per_nanosecond(event: Event, vcpus: &[Pid]) -> Result<f64, Error> {
    if event == Event::Clock {
        return Ok(1.0);
    }
    let open = |scope| event.open(Part::Everything, scope, |attr| attr.set_exclude_idle(0));
    let mut counters = vec![open(Scope::Caller)?];
    counters.extend(
        vcpus
            .iter()
            .filter_map(|&vcpu| open(Scope::Thread(vcpu)).ok()),
    );
    let start = Instant::now();
    while start.elapsed() < CALIBRATION {
        (0..10_000).for_each(|turn| _ = std::hint::black_box(turn));
    }
    let counts = counters.iter().map(Count::read);
    Ok(counts
        .fold(Count::default(), |sum, count| sum + count)
        .rate())
}
