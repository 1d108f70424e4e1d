//! What a PMU needs of an instruction follower, and what it is told by one.

use crate::event::Rings;
use crate::mux::{Multiplexer, StreamId};

/// A transfer of control, by linear addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

    /// Records branches that all lead from the ring `from` to the ring `to`.
    fn record(&mut self, branches: &[Branch], from: Rings, to: Rings, memory: &dyn LinearMemory);

    /// How many branches it has had nowhere to record since the last call.
    fn take_dropped(&mut self) -> u64;
}
