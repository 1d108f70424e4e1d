//! Gives the hypervisor's samples their exit reasons.

use std::collections::VecDeque;
use std::sync::Arc;

use vpmu_profile::State;

use super::budget::ExitCredit;
use super::sampler::RingRecord;
use crate::exits::{ExitTrace, UNKNOWN};

/// The reason of an exit that the budget left no room to trace.
pub(super) const UNTRACED: &str = "untraced";

/// A vCPU's recent exits.
pub(super) struct Exits {
    pub(super) trace: ExitTrace,
    history: VecDeque<(u64, Arc<str>)>,
    /// How many of those were there before the last drain.
    old: usize,
    credit: ExitCredit,
    is_on: bool,
    is_on_duty: bool,
}

impl Exits {
    pub(super) fn new(trace: ExitTrace) -> Self {
        Self {
            trace,
            history: VecDeque::new(),
            old: 0,
            credit: ExitCredit::new(),
            is_on: true,
            is_on_duty: true,
        }
    }

    /// A gap in the samples needs no exits.
    pub(super) fn set_on_duty(&mut self, is_on_duty: bool) {
        self.is_on_duty = is_on_duty;
        if self.is_on {
            let _ = self.trace.probe.event.set_enabled(is_on_duty);
            // The exit that the vCPU is in came during the gap.
            (self.history).extend(is_on_duty.then(|| (vpmu_base::now(), UNTRACED.into())));
        }
    }

    /// Gives each of the hypervisor's samples the exit that it followed. With a limit on the exits
    /// for each sample, tracing pauses while it is over that.
    pub(super) fn explain(&mut self, catches: &mut [RingRecord], per_sample: Option<u64>) {
        // A sample may be older than the last drain's exits, but not than those before.
        self.history.drain(..self.old.saturating_sub(1));
        self.old = self.history.len();
        let (mut samples, mut exits) = (0, 0);
        self.trace.drain(|time, reason, count| {
            exits += count;
            // Those that came just before a pause must not outlast it.
            if self.is_on {
                self.history.push_back((time, reason));
            }
        });
        for catch in catches {
            let RingRecord::Overflow(overflow) = catch else {
                continue;
            };
            samples += 1;
            if overflow.state == State::Hypervisor {
                let later = (self.history).partition_point(|(time, _)| *time <= overflow.time);
                let exit = later
                    .checked_sub(1)
                    .map(|index| self.history[index].1.clone());
                overflow.exit = Some(exit.unwrap_or_else(|| UNKNOWN.into()));
            }
        }
        let may_trace = per_sample.is_none_or(|each| self.credit.settle(samples * each, exits));
        if may_trace != self.is_on
            && (self.trace.probe.event)
                .set_enabled(may_trace && self.is_on_duty)
                .is_ok()
        {
            self.is_on = may_trace;
            if let (false, Some(&(last, _))) = (may_trace, self.history.back()) {
                self.history.push_back((last + 1, UNTRACED.into()));
            }
        }
    }
}
