//! What a PMU needs of an instruction follower, and what it is told by one.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::event::{EventKind, Rings, Vendor};
use crate::mux::{Multiplexer, StreamId};
use crate::stack::BranchStack;

/// A transfer of control, by linear addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Branch {
    /// The branch, or the instruction before which an interrupt came.
    pub from: u64,
    /// The next instruction.
    pub to: u64,
}

/// Instructions that have been completed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Retired {
    /// All of them.
    pub instructions: u64,
    /// The near jumps, calls and returns among them, taken or not.
    pub branches: u64,
}

impl Retired {
    /// One instruction that is no branch.
    pub const ONE: Self = Self {
        instructions: 1,
        branches: 0,
    };
}

/// The kinds of near branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BranchKind {
    /// A conditional jump.
    Conditional,
    /// Any other jump.
    Jump,
    /// A call.
    Call,
    /// A return.
    Return,
}

/// Near branches that have been completed, by kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BranchCounts {
    /// The conditional ones that fell through.
    pub not_taken: u64,
    /// The others, indexed by [`BranchKind`].
    pub taken: [u64; 4],
}

impl BranchCounts {
    /// All of them.
    pub fn total(&self) -> u64 {
        self.not_taken + self.taken.iter().sum::<u64>()
    }

    /// How often a vendor's raw event happened in them, if it is one that counts such branches.
    /// Intel's encodings are Skylake's.
    pub fn count_of(&self, event: EventKind) -> Option<u64> {
        let EventKind::Raw { vendor, config } = event else {
            return None;
        };
        let taken = |kind| self.taken[kind as usize];
        Some(match (vendor, config) {
            (Vendor::Amd, 0xd1) | (Vendor::Intel, 0x01c4 | 0x11c4) => {
                self.not_taken + taken(BranchKind::Conditional)
            }
            (Vendor::Amd, 0xc4) | (Vendor::Intel, 0x20c4) => self.total() - self.not_taken,
            (Vendor::Amd, 0xc8) | (Vendor::Intel, 0x08c4) => taken(BranchKind::Return),
            (Vendor::Intel, 0x02c4) => taken(BranchKind::Call),
            (Vendor::Intel, 0x04c4) => self.total(),
            (Vendor::Intel, 0x10c4) => self.not_taken,
            // Zen's speculative locks, which rr watches because they disturb its branch count.
            // Nothing disturbs this one.
            (Vendor::Amd, 0x0825) => 0,
            _ => return None,
        })
    }
}

/// How far a follower may go before an interrupt could be due. Neither is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Headroom {
    /// Instructions.
    pub instructions: u64,
    /// Branches that are taken.
    pub records: u64,
}

/// The least of the distances that a follower of `ring` counts down.
pub(crate) fn nearest(
    distances: impl Iterator<Item = (StreamId, u64)>,
    mux: &Multiplexer,
    ring: Rings,
) -> u64 {
    let credited = distances.filter(|&(stream, _)| mux.event(stream).is_credited_in(ring));
    credited
        .map(|(_, distance)| distance)
        .min()
        .unwrap_or(u64::MAX)
}

/// A vCPU's memory, by linear address. An access fails if a page is absent or is not RAM.
pub trait LinearMemory {
    /// Whether the vCPU is in long mode.
    fn is_long_mode(&self) -> bool;

    /// Copies from it.
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()>;

    /// Copies to it. One that fails may have written the pages before.
    fn write(&self, address: u64, bytes: &[u8]) -> Option<()>;
}

/// A PMU, as a follower sees it.
pub trait Followed {
    /// The rings in which it records branches.
    fn traced_rings(&self) -> Rings;

    /// The rings in which it counts.
    fn counted_rings(&self) -> Rings;

    /// How far code in `ring` may run before the PMU is next called.
    fn headroom(&self, ring: Rings, memory: &dyn LinearMemory) -> Headroom;

    /// Counts instructions that its source did not see. Other events are short for them.
    fn credit(&mut self, ring: Rings, retired: Retired);

    /// Counts the same instructions' branches for [raw events](BranchCounts::count_of).
    /// Call it only if the source [is exact](crate::Source::is_exact).
    fn credit_branches(&mut self, _ring: Rings, _counts: &BranchCounts) {}

    /// Records branches that all lead from the ring `from` to the ring `to`.
    fn record(&mut self, branches: &[Branch], from: Rings, to: Rings, memory: &dyn LinearMemory);

    /// Its branch stack, if it has one. While that has a filter, a PMI is waiting for a follower.
    fn branch_stack(&mut self) -> Option<&mut BranchStack> {
        None
    }

    /// While this is on, the CPU runs the follower's own code, so the source's counts are dropped.
    fn set_translated(&mut self, _is_on: bool) {}

    /// How many branches it has had nowhere to record since the last call.
    fn take_dropped(&mut self) -> u64;
}
