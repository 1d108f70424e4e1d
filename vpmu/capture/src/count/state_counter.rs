//! One event on one thread or CPU, counted by state.

use std::ops::{Add, Sub};

use serde::{Deserialize, Serialize};
use vpmu_perf::Scope;
use vpmu_profile::State;

use crate::event::Part;
use crate::probe::{Entry, Probe, sample_every};
use crate::{Error, Event};

/// The clock cannot be confined to a state, so it is sampled, every so many nanoseconds.
const CLOCK_PERIOD: u64 = 3_999_971;
const RING_PAGES: usize = 8;

/// A running total. The difference of two is the count of the time between them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Count {
    events: u64,
    /// Nanoseconds for which it should have been counted, and was.
    wanted: u64,
    counted: u64,
}

impl Count {
    /// Scaled up to the whole time. `None` if it never had a counter.
    pub fn value(&self) -> Option<u64> {
        if !self.is_partial() {
            return Some(self.events);
        }
        let scaled = u128::from(self.events) * u128::from(self.wanted);
        Some(scaled.checked_div(self.counted.into())? as u64)
    }

    /// Whether it was counted for only part of the time.
    pub fn is_partial(&self) -> bool {
        self.counted < self.wanted
    }

    /// Of the events that one [`Event::open`] gave.
    pub(crate) fn read<'a>(events: impl IntoIterator<Item = &'a vpmu_perf::Event>) -> Self {
        let read = |event: &vpmu_perf::Event| {
            let [events, wanted, counted, _lost] = event.read().unwrap_or_default();
            Self {
                events,
                wanted,
                counted,
            }
        };
        let each = events.into_iter().map(read);
        each.reduce(Self::with_other_cores).unwrap_or_default()
    }

    /// Each kind of core's event is wanted all the time, and counts while the thread is on it.
    fn with_other_cores(self, other: Self) -> Self {
        /// The two are started and read one after the other, which is no shortage of counters.
        const SLACK_NS: u64 = 1_000_000;
        let sum = self + other;
        let wanted = self.wanted.min(other.wanted).saturating_sub(SLACK_NS);
        Self {
            wanted: wanted.max(sum.counted),
            ..sum
        }
    }

    /// Nanoseconds for which its thread has been on a CPU.
    pub(crate) fn time(&self) -> u64 {
        self.wanted
    }

    /// Events a nanosecond, while it was counted.
    pub(crate) fn rate(&self) -> f64 {
        self.events as f64 / self.counted.max(1) as f64
    }

    /// The share of the time for which it was counted.
    pub(crate) fn coverage(&self) -> f64 {
        match self.is_partial() {
            true => self.counted as f64 / self.wanted as f64,
            false => 1.0,
        }
    }
}

impl Add for Count {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            events: self.events.saturating_add(other.events),
            wanted: self.wanted.saturating_add(other.wanted),
            counted: self.counted.saturating_add(other.counted),
        }
    }
}

impl Sub for Count {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            events: self.events.saturating_sub(earlier.events),
            wanted: self.wanted.saturating_sub(earlier.wanted),
            counted: self.counted.saturating_sub(earlier.counted),
        }
    }
}

pub(super) enum StateCounter {
    Counters(Vec<(State, Vec<vpmu_perf::Event>)>),
    Clock(Probe, [Count; 3]),
}

impl StateCounter {
    pub(super) fn open(event: Event, scope: Scope, runs_a_guest: bool) -> Result<Self, Error> {
        if event == Event::Clock {
            let mut sampled = event.open(Part::Everything, scope, |attr| {
                sample_every(attr, CLOCK_PERIOD)
            })?;
            let probe = Probe::new(sampled.remove(0), RING_PAGES)?;
            probe.event.set_enabled(true)?;
            return Ok(Self::Clock(probe, Default::default()));
        }
        let open = |&part: &Part| Ok((part.state(0), event.open(part, scope, |_| ())?));
        let counters: Result<_, Error> = event.parts(runs_a_guest).iter().map(open).collect();
        Ok(Self::Counters(counters?))
    }

    pub(super) fn poll(&mut self) {
        let Self::Clock(probe, totals) = self else {
            return;
        };
        probe.drain(|entry| match entry {
            Entry::Sample(stamp, _) => {
                totals[Part::Everything.state(stamp.misc) as usize].events += CLOCK_PERIOD;
                for total in totals.iter_mut() {
                    total.wanted += CLOCK_PERIOD;
                    total.counted += CLOCK_PERIOD;
                }
            }
            Entry::Lost(count) => totals
                .iter_mut()
                .for_each(|total| total.wanted += count * CLOCK_PERIOD),
            Entry::Throttled | Entry::Other(..) => {}
        });
    }

    /// Adds its counts to those of guest user mode, guest kernel mode, and all else.
    pub(super) fn add_to(&self, totals: &mut [Count; 3]) {
        match self {
            Self::Counters(counters) => {
                for (state, events) in counters {
                    totals[*state as usize] = totals[*state as usize] + Count::read(events);
                }
            }
            Self::Clock(_, own) => {
                *totals = std::array::from_fn(|state| totals[state] + own[state])
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_is_exact_scaled_or_missing() {
        let count = |events, wanted, counted| Count {
            events,
            wanted,
            counted,
        };
        let (first, second, third) = (count(7, 10, 10), count(17, 30, 15), count(17, 40, 15));
        assert_eq!((first.value(), first.is_partial()), (Some(7), false));
        assert_eq!(
            ((second - first).value(), second.is_partial()),
            (Some(40), true)
        );
        assert_eq!((third - second).value(), None);
        // A thread that has not run has counted nothing, and missed nothing.
        assert_eq!(Count::default().value(), Some(0));

        let second = 1_000_000_000;
        let big = count(700, 4 * second + 50, 3 * second);
        let whole = big.with_other_cores(count(100, 4 * second + 20, second));
        assert_eq!((whole.value(), whole.is_partial()), (Some(800), false));
        assert!(big.with_other_cores(count(0, 4 * second, 0)).is_partial());
    }
}
