//! The source for a guest whose every instruction is followed.

use std::time::Duration;

use vpmu_core::{
    Architectural, BranchCounts, Event, EventKind, Health, Meter, Reading, Refusal, Source,
};

/// Instructions and kinds of branch, and no other event. Its meters stand still: the VMM must follow the
/// [counted rings](vpmu_core::Followed::counted_rings), and credit all that runs in them.
pub struct Exact;

impl Exact {
    /// Whether a follower can count this event.
    pub fn can_count(kind: EventKind) -> bool {
        use Architectural::{Branches, Instructions};
        matches!(kind, EventKind::Architectural(Instructions | Branches))
            || BranchCounts::default().count_of(kind).is_some()
    }
}

impl Source for Exact {
    fn open(&mut self, event: Event) -> Result<Box<dyn Meter>, Refusal> {
        match Self::can_count(event.kind) {
            true => Ok(Box::new(Self)),
            false => Err(Refusal::Unsupported),
        }
    }

    fn is_exact(&self) -> bool {
        true
    }

    /// It is never short of meters, so nothing is scaled by this.
    fn run_time(&mut self) -> Duration {
        Duration::ZERO
    }
}

impl Meter for Exact {
    fn read(&mut self) -> Reading {
        Reading {
            count: 0,
            health: Health::Counting,
        }
    }

    fn set_alarm(&mut self, _: u64) {}
}
