//! A rate limiter: each event costs some time, and the debt may run a burst ahead of the clock.

use std::time::{Duration, Instant};

/// The generic cell rate algorithm.
#[derive(Clone, Copy, Debug)]
pub struct RateLimiter {
    burst: Duration,
    /// The time by which all events so far are paid for.
    pub(crate) paid_up: Option<Instant>,
}

impl RateLimiter {
    /// One with no debt.
    pub const fn new(burst: Duration) -> Self {
        Self {
            burst,
            paid_up: None,
        }
    }

    /// Until when the next event must wait, if it must.
    pub fn blocked_until(&self, now: Instant) -> Option<Instant> {
        // Most have no debt, and comparing times costs far less than adding them.
        let paid_up = self.paid_up.filter(|&paid_up| paid_up > now)?;
        (paid_up > now + self.burst).then(|| paid_up - self.burst)
    }

    /// Charges for one event.
    pub fn charge(&mut self, now: Instant, cost: Duration) {
        self.paid_up = Some(self.paid_up.map_or(now, |paid_up| paid_up.max(now)) + cost);
    }

    /// Charges more for the last one.
    pub(crate) fn surcharge(&mut self, cost: Duration) {
        self.paid_up = self.paid_up.map(|paid_up| paid_up + cost);
    }

    /// Forgives whatever debt events of this cost could not have run up.
    pub(crate) fn forgive(&mut self, now: Instant, cost: Duration) {
        self.paid_up = (self.paid_up).map(|paid_up| paid_up.min(now + self.burst + cost));
    }
}
