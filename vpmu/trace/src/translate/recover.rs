//! Turns the state of a vCPU that has stopped in an arena into the program's.

use vpmu_core::{Branch, BranchCounts, BranchKind};
use vpmu_guest::PagingRegisters;
use zerocopy::IntoBytes;

use super::arena::Arena;
use super::layout::{
    BORROWED, BUDGET, BUDGET_BITS, EDGE_COUNTS, HANDLER_SIZE, HANDLERS, LOG_HEAD, Memory,
    RECORD_SIZE, SITE, TAKEN, TARGET,
};
use super::point::{Point, Resume};
use crate::{BlockCount, Registers};

const RCX: usize = 1;
const RSP: usize = 4;
const DEBUG: u8 = 1;
const NMI: u8 = 2;
const FIRST_INTERRUPT: u8 = 32;
/// An interrupt, and then an NMI before its handler has exited, with some to spare.
const MOST_FRAMES: usize = 4;

/// What a vCPU has done in the code cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stay {
    /// The instructions that it completed.
    pub instructions: u64,
    /// The branches among them.
    pub branch_counts: BranchCounts,
    /// Whether the next instruction has faulted. It will do so again if the CPU runs it in place.
    pub has_faulted: bool,
    /// Whether the last one has hit a watchpoint. DR6 says which, and the guest has yet to get the trap.
    pub has_trapped: bool,
    /// The interrupt that it took, which the guest has yet to get.
    pub interrupt: Option<u8>,
    /// The same for an NMI. Further NMIs are blocked.
    pub has_nmi: bool,
}

/// How the arena's data was set at the entry.
#[derive(Clone, Copy)]
pub(super) struct Start {
    pub(super) budget: u64,
    pub(super) log: u32,
}

/// `None` if the vCPU is somewhere that translated code cannot lead to.
pub(super) fn recover(
    arena: &Arena,
    start: Start,
    paging: &PagingRegisters,
    registers: &mut Registers,
    branches: &mut Vec<Branch>,
    blocks: &mut Vec<BlockCount>,
) -> Option<Stay> {
    let memory = &arena.memory;
    let mut stay = Stay::default();
    let offset = unwind_handlers(memory, registers, &mut stay)?;
    let point = arena.points().at(offset)?;
    registers.rip = match point.resume {
        Resume::At(address) => address,
        Resume::InRcx => registers.general[RCX],
        Resume::InData => memory.get(TARGET),
    };
    for (register, place) in point.borrowed.into_iter().zip(BORROWED) {
        if let Some(register) = register {
            registers.general[usize::from(register)] = memory.get(place);
        }
    }
    count(arena, start, point, &mut stay, blocks);
    if arena.outputs.branches {
        read_log(memory, start.log, branches);
        branches.extend(point.unlogged.map(|from| Branch {
            from,
            to: registers.rip,
        }));
    }

    // The CPU refuses such a branch before it has any effect.
    if !paging.is_canonical(registers.rip) {
        undo_indirect_branch(arena, registers, &mut stay, blocks);
        branches.pop();
    }
    Some(stay)
}

fn undo_indirect_branch(
    arena: &Arena,
    registers: &mut Registers,
    stay: &mut Stay,
    blocks: &mut [BlockCount],
) {
    // A program that has overwritten this goes on at address zero.
    let site = arena.points().site(arena.memory.get(SITE) as u32);
    let (address, kind) = site.unwrap_or((0, BranchKind::Jump));
    let popped: i64 = match kind {
        BranchKind::Call => -8,
        BranchKind::Return => 8,
        _ => 0,
    };
    registers.general[RSP] = registers.general[RSP].wrapping_sub_signed(popped);
    (registers.rip, stay.has_faulted, stay.has_trapped) = (address, true, false);

    let uncount = |instructions: &mut u64, counts: &mut BranchCounts| {
        for count in [instructions, &mut counts.taken[kind as usize]] {
            *count = count.saturating_sub(1);
        }
    };
    uncount(&mut stay.instructions, &mut stay.branch_counts);
    // The nearest block before it that ends in such a branch is its own.
    let before = (blocks.iter_mut())
        .filter(|block| block.address <= address && block.branch_counts.taken[kind as usize] > 0);
    if let Some(block) = before.max_by_key(|block| block.address) {
        uncount(&mut block.instructions, &mut block.branch_counts);
    }
}

/// Returns from each handler that the vCPU is in, and gives the offset in the code that it reaches.
fn unwind_handlers(memory: &Memory, registers: &mut Registers, stay: &mut Stay) -> Option<u32> {
    for _ in 0..MOST_FRAMES {
        let offset = memory.offset(registers.rip)?;
        let Ok(vector) = u8::try_from(offset.checked_sub(HANDLERS)? / HANDLER_SIZE) else {
            return Some(offset);
        };
        match vector {
            DEBUG => stay.has_trapped = true,
            NMI => stay.has_nmi = true,
            FIRST_INTERRUPT.. => stay.interrupt = Some(vector),
            _ => stay.has_faulted = true,
        }
        // The CPU has aligned the stack, and pushed five words or, with an error code, six.
        let frame = memory.offset(registers.general[RSP])? | 8;
        [registers.rip, registers.rflags, registers.general[RSP]] =
            [0, 16, 24].map(|field| memory.get(frame + field));
    }
    None
}

/// No count can exceed what the budget allowed, whatever the program has written.
fn count(
    arena: &Arena,
    start: Start,
    point: &Point,
    stay: &mut Stay,
    blocks: &mut Vec<BlockCount>,
) {
    let memory = &arena.memory;
    let budget = memory.get(BUDGET);
    let spent = start.budget.saturating_sub(budget % (1 << BUDGET_BITS));
    stay.instructions = spent + u64::from(point.instructions);
    let taken = if arena.outputs.blocks {
        let taken = take_edge_counts(memory, &arena.points().edges, stay.instructions, blocks);
        blocks.extend((!point.is_profiled && point.instructions > 0).then(|| point.block_count(1)));
        taken
    } else {
        [0, 8, 16, 24].map(|offset| memory.get(TAKEN + offset))
    };
    let counts = &mut stay.branch_counts;
    counts.taken = taken.map(|count| count.min(stay.instructions));
    if let Some(kind) = point.uncounted {
        counts.taken[kind as usize] += 1;
    }
    let conditional = (budget >> BUDGET_BITS).min(spent) + u64::from(point.conditional);
    counts.not_taken = conditional.saturating_sub(counts.taken[BranchKind::Conditional as usize]);
}

/// Leaves the counts at zero. None can be above `most`. Returns the taken branches, by kind.
fn take_edge_counts(
    memory: &Memory,
    edges: &[Point],
    most: u64,
    blocks: &mut Vec<BlockCount>,
) -> [u64; 4] {
    // Few edges are taken in a short stay, so they are passed over a group at a time.
    const GROUP: usize = 16;
    let (mut counts, mut taken) = ([[0u64; GROUP]; 32], [0; 4]);
    let mut offset = EDGE_COUNTS;
    for edges in edges.chunks(counts.as_flattened().len()) {
        memory.read(offset, counts.as_mut_bytes());
        for (edges, counts) in edges.chunks(GROUP).zip(&counts) {
            if counts.iter().fold(0, |any, count| any | count) != 0 {
                for (edge, &times) in edges.iter().zip(counts).filter(|&(_, &times)| times > 0) {
                    let times = times.min(most);
                    blocks.push(edge.block_count(times));
                    if let Some(kind) = edge.uncounted {
                        taken[kind as usize] += times;
                    }
                }
                memory.write(offset, [0u64; GROUP].as_bytes());
            }
            offset += size_of_val(counts) as u32;
        }
    }
    taken
}

fn read_log(memory: &Memory, start: u32, branches: &mut Vec<Branch>) {
    let end = memory.offset(memory.get(LOG_HEAD)).unwrap_or(start);
    let (before, records) = (branches.len(), end.saturating_sub(start) / RECORD_SIZE);
    branches.resize(before + records as usize, Branch { from: 0, to: 0 });
    memory.read(start, branches[before..].as_mut_bytes());
}
