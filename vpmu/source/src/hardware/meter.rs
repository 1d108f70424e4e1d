//! A perf event as a meter. It is only stopped afterwards, since opening another takes far longer.

use nix::sys::signal::Signal;
use vpmu_core::{Health, Meter, NO_ALARM, Reading, Refusal};

use super::alarm::{Alarms, HARMLESS_PERIOD};
use super::pinned::{PerfEvent, TRUE_BITS};

/// A period of 1 on branches would turn on Intel's branch trace store.
const SHORTEST_PERIOD: u64 = 2;
/// Some Intel cores refuse shorter periods on some events.
const SAFE_PERIOD: u64 = 128;

pub(super) struct PerfMeter<F: FnMut(PerfEvent)> {
    /// `None` only while it is dropped.
    perf: Option<PerfEvent>,
    /// The event's own count at the last reading.
    seen: u64,
    count: u64,
    alarm_failed: bool,
    alarms: Alarms,
    /// The count at which an alarm that is no longer wanted is taken off.
    disarm_at: u64,
    put_away: F,
}

impl<F: FnMut(PerfEvent) + 'static> PerfMeter<F> {
    /// Starts a stopped event. `put_away` gets it back, stopped, whether that works or not.
    pub(super) fn start(
        perf: PerfEvent,
        signal: Signal,
        put_away: F,
    ) -> Result<Box<dyn Meter>, Refusal> {
        let mut meter = Self {
            perf: None,
            seen: 0,
            count: 0,
            alarm_failed: false,
            alarms: Alarms::default(),
            disarm_at: u64::MAX,
            put_away,
        };
        let perf = meter.perf.insert(perf);
        perf.watch(signal).or(Err(Refusal::Busy))?;
        meter.set_alarm(NO_ALARM);
        let perf = meter.perf();
        perf.set_enabled(true).or(Err(Refusal::Busy))?;
        // It may have counted, and been throttled, before.
        perf.was_throttled();
        meter.seen = perf.count().ok_or(Refusal::Busy)?;
        Ok(Box::new(meter))
    }
}

impl<F: FnMut(PerfEvent)> PerfMeter<F> {
    fn perf(&mut self) -> &mut PerfEvent {
        self.perf.as_mut().expect("it is there until the drop")
    }

    #[cold]
    fn set_period(&mut self, events: u64) {
        let perf = self.perf();
        let accepts = |shortest: u64| perf.set_period(events.max(shortest)).is_ok();
        self.alarm_failed = ![SHORTEST_PERIOD, SAFE_PERIOD].into_iter().any(accepts);
        self.disarm_at = u64::MAX;
        let period = self.perf().period();
        self.alarms.restart(self.count, period);
    }
}

impl<F: FnMut(PerfEvent)> Meter for PerfMeter<F> {
    fn read(&mut self) -> Reading {
        let alarm_failed = self.alarm_failed;
        let perf = self.perf();
        let (count, health) = match perf.count() {
            None => (perf.last_count(), Health::Stolen),
            // A meter that cannot interrupt is no use, so have it replaced.
            Some(count) if alarm_failed => (count, Health::Stolen),
            Some(count) if perf.was_throttled() => (count, Health::Throttled),
            Some(count) => (count, Health::Counting),
        };
        // The multiplexer reads a running meter many times a second, so this cannot lap.
        let unused_bits = u64::BITS - TRUE_BITS;
        let growth =
            ((count.wrapping_sub(self.seen) << unused_bits) as i64 >> unused_bits).max(0) as u64;
        self.seen = self.seen.wrapping_add(growth);
        self.count += growth;
        if health == Health::Throttled {
            self.alarms = Alarms::default();
        }
        if self.count >= self.disarm_at {
            self.set_period(NO_ALARM);
        }
        Reading {
            count: self.count,
            health,
        }
    }

    /// A guest that samples wants its next alarm soon after the last, so taking that off in between
    /// would double the system calls.
    fn set_alarm(&mut self, events: u64) {
        match (events, self.perf().period()) {
            (NO_ALARM.., NO_ALARM..) => {}
            (NO_ALARM.., HARMLESS_PERIOD..) => self.disarm_at = self.count + HARMLESS_PERIOD,
            (NO_ALARM.., _) => self.set_period(events),
            _ => match self.alarms.period_for(self.count, events) {
                Some(period) => self.set_period(period),
                None => self.disarm_at = u64::MAX,
            },
        }
    }
}

impl<F: FnMut(PerfEvent)> Drop for PerfMeter<F> {
    fn drop(&mut self) {
        if let Some(perf) = self.perf.take() {
            // Stopping an event of our own cannot fail.
            let _ = perf.set_enabled(false);
            (self.put_away)(perf);
        }
    }
}
