//! The ways in which a count can fall short of the truth.

use crate::event::Event;

/// Something that the guest cannot see, and its user must be told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Loss {
    /// What went wrong.
    pub kind: LossKind,
    /// The event that it befell, if it was one in particular.
    pub event: Option<Event>,
}

/// What went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LossKind {
    /// The source cannot count the event, so it reads zero.
    Unsupported,
    /// The event takes turns on a counter, so its count is an estimate.
    Multiplexed,
    /// No counter at all was to be had, so the count stands still.
    Starved,
    /// The host took the counter while it ran, so the count is short.
    Stolen,
    /// The host paused the counter for interrupting too often.
    Throttled,
    /// An overflow interrupt was held back by the rate cap.
    RateCapped,
    /// A follower ran some of the guest's code, in which the event was not counted.
    Followed,
    /// The guest's trace buffer had no place for a branch.
    BranchesDropped,
    /// The allowance does not include the event.
    Denied,
    /// The allowance has no room for another running counter.
    OverQuota,
    /// The allowance does not include branch traces.
    TraceDenied,
}

/// Losses that the VMM has not collected yet, each kept once so that the list stays short.
#[derive(Default)]
pub(crate) struct Losses(Vec<Loss>);

impl Losses {
    const LIMIT: usize = 64;

    pub(crate) fn note(&mut self, kind: LossKind, event: Option<Event>) {
        let event = event.filter(|_| self.0.len() < Self::LIMIT);
        let loss = Loss { kind, event };
        if !self.0.contains(&loss) {
            self.0.push(loss);
        }
    }

    #[inline]
    pub(crate) fn drain(&mut self) -> impl Iterator<Item = Loss> {
        self.0.drain(..)
    }
}
