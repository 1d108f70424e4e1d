//! What each place in the code cache means for the program. A vCPU can stop at any of them.

use vpmu_core::{BranchCounts, BranchKind};

use crate::BlockCount;

/// Where the program goes on.
#[derive(Clone, Copy)]
pub(super) enum Resume {
    At(u64),
    /// At an indirect branch's target, which is in RCX or in the arena's data.
    InRcx,
    InData,
}

/// Why translated code has exited at a point.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Other,
    /// This exit is to become a jump to the translation of the next block.
    Link,
    /// An indirect branch's target is not in the lookup table.
    Miss,
}

/// It holds from its offset until the next point's.
#[derive(Clone, Copy)]
pub(super) struct Point {
    pub(super) offset: u32,
    /// The program's address of its block.
    pub(super) block: u64,
    pub(super) resume: Resume,
    pub(super) purpose: Purpose,
    /// Instructions that are done but not yet in the budget, and the conditional branches among them.
    pub(super) instructions: u8,
    pub(super) conditional: u8,
    /// A branch that has been taken but not yet counted, and its address if it has yet to be logged.
    pub(super) uncounted: Option<BranchKind>,
    pub(super) unlogged: Option<u64>,
    /// Whether its edge has counted itself.
    pub(super) is_profiled: bool,
    /// The registers whose values are in the arena's data.
    pub(super) borrowed: [Option<u8>; 2],
}

impl Point {
    /// With nothing owed or borrowed.
    pub(super) fn new(resume: Resume) -> Self {
        Self {
            offset: 0,
            block: 0,
            is_profiled: false,
            purpose: Purpose::Other,
            instructions: 0,
            conditional: 0,
            uncounted: None,
            unlogged: None,
            borrowed: [None; 2],
            resume,
        }
    }

    /// What the block comes to if it runs this far so many times.
    pub(super) fn block_count(&self, times: u64) -> BlockCount {
        let mut branch_counts = BranchCounts::default();
        if let Some(kind) = self.uncounted {
            branch_counts.taken[kind as usize] = times;
        }
        let conditional = times * u64::from(self.conditional);
        branch_counts.not_taken =
            conditional - branch_counts.taken[BranchKind::Conditional as usize];
        BlockCount {
            address: self.block,
            instructions: times * u64::from(self.instructions),
            branch_counts,
        }
    }
}

/// An arena's points, in the order of their offsets.
#[derive(Default)]
pub(super) struct Points {
    all: Vec<Point>,
    /// Where each edge that counts itself begins.
    pub(super) edges: Vec<Point>,
    /// Each indirect branch's offset, address and kind.
    sites: Vec<(u32, u64, BranchKind)>,
}

impl Points {
    pub(super) fn push(&mut self, point: Point) {
        self.all.pop_if(|last| last.offset == point.offset);
        self.all.push(point);
    }

    pub(super) fn at(&self, offset: u32) -> Option<&Point> {
        let after = self.all.partition_point(|point| point.offset <= offset);
        self.all[..after].last()
    }

    pub(super) fn push_site(&mut self, offset: u32, address: u64, kind: BranchKind) {
        self.sites.push((offset, address, kind));
    }

    pub(super) fn site(&self, offset: u32) -> Option<(u64, BranchKind)> {
        let index = self
            .sites
            .binary_search_by_key(&offset, |site| site.0)
            .ok()?;
        let (_, address, kind) = self.sites[index];
        Some((address, kind))
    }
}
