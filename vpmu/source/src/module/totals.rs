//! Sums the host module's switch records up: what a vCPU waited, and what its exits cost.

use std::collections::BTreeMap;

use vpmu_base::{ExitCost, Switches, UNKNOWN_EXIT, plain_exit_name};

use super::{Switch, SwitchKind, SwitchRing};

/// Keeps one vCPU's totals.
pub struct SwitchCounter {
    ring: SwitchRing,
    tally: Tally,
}

impl SwitchCounter {
    /// Counts from when the ring was made.
    pub fn new(ring: SwitchRing) -> Self {
        let tally = Tally::default();
        Self { ring, tally }
    }

    /// Empties the ring. Call it about a hundred times a second.
    pub fn poll(&mut self) {
        self.ring.drain(|switch| self.tally.add(switch));
    }

    /// The totals so far.
    pub fn read(&mut self) -> Switches {
        let all_exits = self.ring.thread().exits();
        self.poll();
        let named = |(&reason, &cost): (&u32, &ExitCost)| match self.ring.exit_name(reason) {
            Some(name) => (plain_exit_name(&name), cost),
            None => (format!("{reason:#x}"), cost),
        };
        let mut totals = Switches {
            exits: self.tally.exits.iter().map(named).collect(),
            lost: self.ring.lost(),
            guest: self.ring.thread().guest_time().as_nanos() as u64,
            hypervisor: self.ring.thread().hypervisor_time().as_nanos() as u64,
            ..self.tally.totals
        };
        if totals.lost > 0 {
            let known = totals.exits.values().map(|cost| cost.count).sum();
            totals.exits.entry(UNKNOWN_EXIT.into()).or_default().count =
                all_exits.saturating_sub(known);
        }
        totals
    }
}

#[derive(Default)]
struct Tally {
    /// All but the exits.
    totals: Switches,
    exits: BTreeMap<u32, ExitCost>,
    /// The exit that is being handled.
    reason: Option<u32>,
    /// Since when the thread has been on a CPU, outside the guest.
    working_since: Option<u64>,
    cpu: Option<u32>,
}

impl Tally {
    fn add(&mut self, switch: Switch) {
        if switch.after_loss {
            (self.reason, self.cpu) = (None, None);
        }
        if let (Some(reason), Some(since)) = (self.reason, self.working_since.take()) {
            self.exits.entry(reason).or_default().nanoseconds += switch.time.saturating_sub(since);
        }
        let has_moved = self
            .cpu
            .replace(switch.cpu)
            .is_some_and(|cpu| cpu != switch.cpu);
        self.totals.migrations += u64::from(has_moved);
        match switch.kind {
            SwitchKind::Arrives(waited) => {
                self.totals.stolen += waited.as_nanos() as u64;
                self.working_since = Some(switch.time);
            }
            SwitchKind::Exit(reason) => {
                self.exits.entry(reason).or_default().count += 1;
                (self.reason, self.working_since) = (Some(reason), Some(switch.time));
            }
            SwitchKind::Preempted => self.totals.preemptions += 1,
            SwitchKind::Entry => self.reason = None,
            SwitchKind::Sleeps => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use SwitchKind::*;

    use super::*;

    fn tally(switches: &[(u64, u32, SwitchKind)], lost_before: u64) -> Tally {
        let mut tally = Tally::default();
        for &(time, cpu, kind) in switches {
            tally.add(Switch {
                after_loss: time == lost_before,
                time,
                cpu,
                kind,
            });
        }
        tally
    }

    const DAY: [(u64, u32, SwitchKind); 8] = [
        (10, 0, Entry),
        (100, 0, Exit(7)),
        (103, 0, Preempted),
        (200, 1, Arrives(Duration::from_nanos(97))),
        (202, 1, Entry),
        (300, 1, Exit(7)),
        (310, 1, Sleeps),
        (900, 1, Arrives(Duration::from_nanos(3))),
    ];

    #[test]
    fn an_exit_costs_only_its_time_on_a_cpu() {
        let Tally { totals, exits, .. } = tally(&DAY, 0);
        assert_eq!((exits[&7].count, exits[&7].nanoseconds), (2, 15));
        assert_eq!(
            (totals.stolen, totals.preemptions, totals.migrations),
            (100, 1, 1)
        );
    }

    #[test]
    fn a_gap_is_charged_to_no_exit() {
        assert_eq!(tally(&DAY, 310).exits[&7].nanoseconds, 5);
    }
}
