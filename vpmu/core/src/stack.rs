//! Branch stacks, which are gathered when a counter overflows.
//!
//! Hardware records the branches that lead up to an overflow. We could do that only by following
//! the guest all the time. So its PMI waits instead, while a follower runs the next few branches.

use crate::event::Rings;
use crate::follow::Branch;

/// How many branches a stack has at most.
pub const STACK_DEPTH: usize = 16;

/// The branches that belong in a stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BranchFilter {
    /// Where they are taken.
    pub rings: Rings,
    /// Whether each [`BranchKind`](crate::BranchKind) does.
    pub kinds: [bool; 4],
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Idle,
    Gathering(BranchFilter),
    Complete,
}

/// The stack for one vCPU's next PMI.
#[derive(Default)]
pub struct BranchStack {
    phase: Phase,
    /// The oldest first.
    branches: Vec<Branch>,
}

impl BranchStack {
    /// While a PMI is waiting for it: the branches that it wants.
    pub fn filter(&self) -> Option<BranchFilter> {
        match self.phase {
            Phase::Gathering(filter) => Some(filter),
            _ => None,
        }
    }

    /// How many more it has room for.
    pub fn room(&self) -> usize {
        STACK_DEPTH - self.branches.len()
    }

    /// Adds branches that pass its filter. If there are too many, the latest stay.
    pub fn extend(&mut self, branches: impl Iterator<Item = Branch>) {
        self.branches.extend(branches);
        (self.branches).drain(..self.branches.len().saturating_sub(STACK_DEPTH));
    }

    /// Lets the PMI come, however few branches there are. Call it before the guest runs by itself.
    pub fn complete(&mut self) {
        if self.filter().is_some() {
            self.phase = Phase::Complete;
        }
    }

    pub(crate) fn is_begun(&self) -> bool {
        self.phase != Phase::Idle
    }

    /// A PMI is due. Returns its stack, the latest branch first, or `None` if it has to wait for that.
    pub(crate) fn take(&mut self, filter: Option<BranchFilter>) -> Option<Vec<Branch>> {
        match (self.phase, filter) {
            (Phase::Idle, Some(filter)) => self.phase = Phase::Gathering(filter),
            (Phase::Gathering(_), _) => {}
            (Phase::Idle, None) | (Phase::Complete, _) => {
                self.phase = Phase::Idle;
                return Some(self.branches.drain(..).rev().collect());
            }
        }
        None
    }
}

/// Whether a stack that was gathered under this filter shows that user mode has run.
pub(crate) fn is_of_a_program(filter: Option<BranchFilter>, stack: &[Branch]) -> bool {
    filter.is_some_and(|filter| filter.rings == Rings::USER) && !stack.is_empty()
}
