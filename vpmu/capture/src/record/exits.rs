//! Gives the hypervisor's samples their exit reasons.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use nix::unistd::Pid;
use vpmu_profile::State;

use super::budget::MOST_SAVED_EXITS;
use super::sampler::RingRecord;
use crate::exits::{EXITS_PER_WAKEUP, ExitTrace, Tracepoint, UNKNOWN};

/// The reason of an exit that the budget left no room to trace.
pub(super) const UNTRACED: &str = "untraced";
/// So many exits in so short a time are a storm.
const STORM_EXITS: usize = EXITS_PER_WAKEUP as usize;
const STORM_NS: u64 = 5_000_000;

/// A vCPU's recent exits.
pub(super) struct Exits {
    tracepoint: Arc<Tracepoint>,
    thread: Pid,
    /// `None` while tracing is paused.
    pub(super) trace: Option<ExitTrace>,
    history: VecDeque<(u64, Arc<str>)>,
    /// How many of those were there before the last drain.
    old: usize,
    /// How many more exits perf will trace before it stops by itself. A vCPU could run far past a
    /// limit that we checked once a round. `None` while there is no limit.
    credit: Option<u64>,
}

impl Exits {
    /// `None` if this user may not trace them.
    pub(super) fn open(tracepoint: &Arc<Tracepoint>, thread: Pid) -> Option<Self> {
        Some(Self {
            tracepoint: tracepoint.clone(),
            thread,
            trace: Some(ExitTrace::open(tracepoint, thread)?),
            history: VecDeque::new(),
            old: 0,
            credit: None,
        })
    }

    /// A trace that is only disabled still costs each exit about 50 instructions.
    pub(super) fn set_open(&mut self, is_open: bool) {
        match (is_open, &self.trace) {
            (true, None) => {
                self.trace = ExitTrace::open(&self.tracepoint, self.thread);
                self.grant(MOST_SAVED_EXITS);
            }
            (false, Some(_)) => {
                self.mark_gap();
                (self.trace, self.credit) = (None, None);
            }
            _ => {}
        }
    }

    fn grant(&mut self, exits: u64) {
        if let (Some(trace), 1..) = (&self.trace, exits)
            && trace.probe.event.enable_for(exits as u32).is_ok()
        {
            *self.credit.get_or_insert(0) += exits;
        }
    }

    /// Keeps the last exit's reason from standing for those that follow it.
    fn mark_gap(&mut self) {
        let last = self.history.back().map_or(0, |(time, _)| *time);
        self.history.push_back((last + 1, UNTRACED.into()));
    }

    /// Gives each of the hypervisor's samples the exit that it followed. With a limit on the exits
    /// for each sample, it keeps to that, and gives the commonest reason in a storm.
    pub(super) fn explain(
        &mut self,
        catches: &mut [RingRecord],
        per_sample: Option<u64>,
    ) -> Option<Arc<str>> {
        // A sample may be older than the last drain's exits, but not than those before.
        self.history.drain(..self.old.saturating_sub(1));
        self.old = self.history.len();
        let (mut samples, mut exits) = (0, 0);
        if let Some(trace) = &mut self.trace {
            trace.drain(|time, reason, count| {
                exits += count;
                self.history.push_back((time, reason));
            });
        }
        let storm = self.storm();
        self.credit = self.credit.map(|credit| credit.saturating_sub(exits));
        if self.credit == Some(0) && exits > 0 {
            self.mark_gap();
        }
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
        let earned = samples * per_sample?;
        self.grant(self.credit.map_or(MOST_SAVED_EXITS, |credit| {
            earned.min(MOST_SAVED_EXITS.saturating_sub(credit))
        }));
        storm
    }

    /// The commonest reason of the last drain's exits, if they ended in a storm.
    fn storm(&self) -> Option<Arc<str>> {
        let first = self.old + (self.history.len() - self.old).checked_sub(STORM_EXITS)?;
        if self.history.back()?.0 > self.history[first].0 + STORM_NS {
            return None;
        }
        let mut counts = BTreeMap::new();
        for (_, reason) in self.history.range(first..) {
            *counts.entry(reason).or_insert(0) += 1;
        }
        let (reason, _) = counts.into_iter().max_by_key(|(_, count)| *count)?;
        Some(reason.clone())
    }
}
