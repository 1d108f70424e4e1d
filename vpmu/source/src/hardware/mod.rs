//! The host's own counters, as perf events on the vCPU's thread that count in guest mode only.

mod borrowed;
mod host;
mod pinned;

use std::io;
use std::time::Duration;

use nix::sys::signal::Signal;
use vpmu_core::{Event, Health, Meter, Reading, Refusal, Source};

pub use borrowed::{Borrowed, Order, lend};
pub use host::{Error, HostPmu, host_vendor};
pub(crate) use pinned::Encoding;
use pinned::{PerfEvent, TRUE_BITS};

use crate::timer::thread_time;

/// A period of 1 on branches would turn on Intel's branch trace store.
const SHORTEST_PERIOD: u64 = 2;
/// Some Intel cores refuse shorter periods on some events.
const SAFE_PERIOD: u64 = 128;

/// The host's counters, for the vCPU that the calling thread runs.
pub struct Hardware {
    pmu: HostPmu,
    signal: Signal,
}

impl Hardware {
    /// A source whose alarms send `signal` to the thread that opens its meters.
    /// On a hybrid host that thread must keep to [`HostPmu::cpus`].
    pub fn new(pmu: HostPmu, signal: Signal) -> Self {
        Self { pmu, signal }
    }

    pub(crate) fn encode(&self, event: Event) -> Result<Encoding, Refusal> {
        self.pmu.encode(event.kind).ok_or(Refusal::Unsupported)
    }
}

impl Source for Hardware {
    fn open(&mut self, event: Event) -> Result<Box<dyn Meter>, Refusal> {
        let encoding = self.encode(event)?;
        let mut perf = PerfEvent::open(encoding, event.rings).map_err(refusal)?;
        if !perf.is_on_a_counter() {
            return Err(Refusal::Busy);
        }
        perf.watch(self.signal).map_err(refusal)?;
        Ok(Box::new(HardwareMeter::new(perf)))
    }

    fn run_time(&mut self) -> Duration {
        thread_time()
    }
}

/// Whatever is not the event's own fault may pass, so the multiplexer should ask again.
fn refusal(error: io::Error) -> Refusal {
    match error.raw_os_error() {
        Some(libc::ENOENT | libc::EINVAL | libc::EOPNOTSUPP | libc::ENXIO) => Refusal::Unsupported,
        _ => Refusal::Busy,
    }
}

struct HardwareMeter {
    perf: PerfEvent,
    count: u64,
    alarm_failed: bool,
}

impl HardwareMeter {
    fn new(perf: PerfEvent) -> Self {
        Self {
            perf,
            count: 0,
            alarm_failed: false,
        }
    }
}

impl Meter for HardwareMeter {
    fn read(&mut self) -> Reading {
        let (count, health) = match self.perf.count() {
            None => (self.perf.last_count(), Health::Stolen),
            // A meter that cannot interrupt is no use, so have it replaced.
            Some(count) if self.alarm_failed => (count, Health::Stolen),
            Some(count) if self.perf.was_throttled() => (count, Health::Throttled),
            Some(count) => (count, Health::Counting),
        };
        // The multiplexer reads a running meter many times a second, so this cannot lap.
        let unused_bits = u64::BITS - TRUE_BITS;
        let growth = (count.wrapping_sub(self.count) << unused_bits) as i64 >> unused_bits;
        self.count += growth.max(0) as u64;
        Reading {
            count: self.count,
            health,
        }
    }

    fn set_alarm(&mut self, events: u64) {
        let accepts = |shortest| self.perf.set_period(events.max(shortest)).is_ok();
        self.alarm_failed = ![SHORTEST_PERIOD, SAFE_PERIOD].into_iter().any(accepts);
    }
}
