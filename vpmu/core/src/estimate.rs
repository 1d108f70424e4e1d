//! Estimates what a multiplexed event did while it had no counter.

use std::time::Duration;

/// A rate seen for less than this says too little to scale by.
const SHORTEST_OBSERVATION: f64 = 500e-6;

/// An event's recent rate, and the time for which it has not been applied yet.
///
/// The rate is a recent one, not an average since the start, because one host event
/// serves every guest task and every phase of a program in turn.
#[derive(Default)]
pub(crate) struct Estimator {
    events: f64,
    seconds: f64,
    missed_seconds: f64,
    fraction: f64,
}

impl Estimator {
    /// Starts a turn on a counter, halving the weight of all earlier turns.
    pub(crate) fn begin_turn(&mut self) {
        self.events /= 2.0;
        self.seconds /= 2.0;
    }

    pub(crate) fn observe(&mut self, events: u64, time: Duration) {
        self.events += events as f64;
        self.seconds += time.as_secs_f64();
    }

    pub(crate) fn miss(&mut self, time: Duration) {
        self.missed_seconds += time.as_secs_f64();
    }

    /// The events to add for the time missed. That time is kept until a rate is known.
    pub(crate) fn take(&mut self) -> u64 {
        if self.missed_seconds == 0.0 || self.seconds < SHORTEST_OBSERVATION {
            return 0;
        }
        let events = self.fraction + self.missed_seconds * self.events / self.seconds;
        self.missed_seconds = 0.0;
        self.fraction = events.fract();
        events as u64
    }
}
