//! Finds the threads that are off the CPU, by looking at all of them again and again.
//!
//! A thread that is found waiting is charged the time from that look to the next. That is sampling:
//! one wait is only as exact as the gaps, but sums are right on average, however short the waits.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use vm_memory::GuestMemoryMmap;

use crate::linux::{Caches, Sleeper};
use crate::{Details, GuestSample, Inspector};

/// A longer wait is reported in parts, so that a recording that is cut short has most of it.
const LONGEST_PART_NS: u64 = 1_000_000_000;

/// A stretch for which a thread was off the CPU.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Wait {
    /// The thread.
    pub tid: u32,
    /// Nanoseconds of the clock that the scanner was given.
    pub since: u64,
    /// Likewise.
    pub until: u64,
    /// Whether it was waiting only for a CPU.
    pub is_runnable: bool,
    /// Whether the thread's next wait is a further part of this one.
    pub goes_on: bool,
    /// Where it waited. Only a wait's first part has that.
    pub place: Option<(GuestSample, Details)>,
}

/// Watches the threads of a Linux guest's programs, while its vCPUs run.
pub struct WaitScanner {
    inspector: Arc<Inspector>,
    caches: Caches,
    /// By thread.
    open: HashMap<u32, (Sleeper, Wait)>,
    has_seen_all: bool,
}

impl WaitScanner {
    /// The most threads that one look takes in.
    pub const MOST_THREADS: usize = 8192;

    /// It finds nothing until `inspector` has learnt the kernel.
    pub fn new(inspector: Arc<Inspector>) -> Self {
        Self {
            inspector,
            caches: Caches::default(),
            open: HashMap::new(),
            has_seen_all: true,
        }
    }

    /// Whether it can read this guest's threads. `None` until the kernel has been learnt.
    pub fn is_possible(&self) -> Option<bool> {
        self.inspector.findings()?;
        Some(
            self.inspector
                .linux()
                .is_some_and(|linux| linux.knows_threads()),
        )
    }

    /// Whether no look has been cut short by [`Self::MOST_THREADS`].
    pub fn has_seen_all(&self) -> bool {
        self.has_seen_all
    }

    /// Looks at every thread, and passes on the waits that have ended or have lasted long.
    pub fn scan(&mut self, memory: &GuestMemoryMmap, now: u64, mut report: impl FnMut(Wait)) {
        let Some(linux) = self.inspector.linux() else {
            return;
        };
        let (sleepers, is_all) = linux.sleepers(memory, Self::MOST_THREADS);
        self.has_seen_all &= is_all;
        let mut earlier = std::mem::replace(&mut self.open, HashMap::with_capacity(sleepers.len()));
        let mut part = |wait: &mut Wait, goes_on| {
            let (since, place) = (std::mem::replace(&mut wait.since, now), wait.place.take());
            report(Wait {
                since,
                until: now,
                goes_on,
                place,
                ..*wait
            });
        };
        for sleeper in sleepers {
            // A list that loops has the same threads again.
            if self.open.contains_key(&sleeper.tid) {
                continue;
            }
            let wait = match earlier.remove(&sleeper.tid) {
                Some((same, mut wait)) if same == sleeper => {
                    if now - wait.since >= LONGEST_PART_NS {
                        part(&mut wait, true);
                    }
                    wait
                }
                other => {
                    other
                        .into_iter()
                        .for_each(|(_, mut wait)| part(&mut wait, false));
                    let Some(place) = linux.sample_sleeper(memory, sleeper, &mut self.caches)
                    else {
                        continue;
                    };
                    let mut wait = Wait {
                        tid: sleeper.tid,
                        is_runnable: sleeper.is_runnable,
                        since: now,
                        until: now,
                        goes_on: true,
                        place: Some(place),
                    };
                    // Sent at once, so that no copy of a stack is kept here.
                    part(&mut wait, true);
                    wait
                }
            };
            self.open.insert(sleeper.tid, (sleeper, wait));
        }
        earlier
            .into_values()
            .for_each(|(_, mut wait)| part(&mut wait, false));
    }

    /// Ends the waits that are open.
    pub fn finish(&mut self, now: u64, report: impl FnMut(Wait)) {
        let ended = |(_, (_, wait))| Wait {
            until: now,
            goes_on: false,
            ..wait
        };
        self.open.drain().map(ended).for_each(report);
    }
}
