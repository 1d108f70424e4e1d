//! Runs code from a cache of decoded blocks.
//!
//! A block keeps its bytes. They are compared with memory when it is first used in a run, and again
//! after a write to a page with code. That is as much as a CPU promises of another's writes.

use iced_x86::{Decoder, DecoderOptions};
use vm_memory::GuestMemoryMmap;
use vpmu_core::{Branch, BranchCounts, Headroom, Retired};

use crate::decode::decode;
use crate::execute::{Core, Flow};
use crate::instruction::LONGEST;
use crate::mmu::Mmu;
use crate::op::{FS_BASE, GS_BASE, Op, SLOTS, Size};
use crate::{BlockCount, Context, Registers};

const BLOCKS: usize = 8192;
const BLOCK_BYTES: usize = 96;

const FLAG_RESUME: u64 = 1 << 16;
const FLAG_ALIGNMENT_CHECK: u64 = 1 << 18;

/// Instructions up to an unconditional branch. With no ops, the first is not one for us.
#[derive(Clone, Default)]
struct Block {
    rip: u64,
    is_64_bit: bool,
    /// When its bytes were last found to be those in memory.
    epoch: u64,
    bytes: Vec<u8>,
    ops: Vec<Op>,
}

/// What a run did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Run {
    /// The instructions that it completed.
    pub retired: Retired,
    /// The branches among them.
    pub branch_counts: BranchCounts,
    /// Whether the next instruction is one for the CPU.
    pub is_stuck: bool,
    /// How many instructions it had completed with its last STI.
    shadow_ends: u64,
}

impl Run {
    fn since(&self, before: &Self, address: u64) -> BlockCount {
        let (now, then) = (self.branch_counts, before.branch_counts);
        BlockCount {
            instructions: self.retired.instructions - before.retired.instructions,
            branch_counts: BranchCounts {
                not_taken: now.not_taken - then.not_taken,
                taken: std::array::from_fn(|kind| now.taken[kind] - then.taken[kind]),
            },
            address,
        }
    }

    /// Whether the last instruction was STI, so that no interrupt may come before the next.
    pub fn is_in_shadow(&self) -> bool {
        self.shadow_ends > 0 && self.shadow_ends == self.retired.instructions
    }
}

/// Runs one vCPU's code.
pub struct Interpreter<'m> {
    core: Core<'m>,
    blocks: Vec<Block>,
}

impl<'m> Interpreter<'m> {
    /// An interpreter with an empty cache, which grows to a few megabytes.
    pub fn new(memory: &'m GuestMemoryMmap) -> Self {
        Self {
            core: Core {
                slots: [0; SLOTS],
                flags: 0,
                word: Size::Quad,
                is_ring_0: false,
                mmu: Mmu::new(memory),
            },
            blocks: vec![Block::default(); BLOCKS],
        }
    }

    /// Runs until it is stuck, has used up `headroom`, or `should_stop` between two blocks.
    /// It adds each branch that it takes to `branches`.
    pub fn run(
        &mut self,
        context: &Context,
        registers: &mut Registers,
        headroom: Headroom,
        branches: &mut Vec<Branch>,
        should_stop: impl Fn() -> bool,
    ) -> Run {
        self.run_and_count(context, registers, headroom, branches, None, should_stop)
    }

    /// The same, and adds what it runs of each block to `blocks`.
    pub fn run_and_count(
        &mut self,
        context: &Context,
        registers: &mut Registers,
        headroom: Headroom,
        branches: &mut Vec<Branch>,
        mut blocks: Option<&mut Vec<BlockCount>>,
        should_stop: impl Fn() -> bool,
    ) -> Run {
        let checks_alignment = registers.rflags & FLAG_ALIGNMENT_CHECK != 0;
        if checks_alignment && context.level == 3 {
            return Run {
                is_stuck: true,
                ..Run::default()
            };
        }
        let core = &mut self.core;
        core.mmu.reset(*context, checks_alignment);
        core.slots[..16].copy_from_slice(&registers.general);
        core.slots[usize::from(FS_BASE)] = context.fs_base;
        core.slots[usize::from(GS_BASE)] = context.gs_base;
        core.flags = registers.rflags & !FLAG_RESUME;
        core.word = if context.is_64_bit {
            Size::Quad
        } else {
            Size::Double
        };
        core.is_ring_0 = context.level == 0;

        let most_branches = branches.len().saturating_add(headroom.records as usize);
        let mut run = Run::default();
        while !run.is_stuck
            && run.retired.instructions < headroom.instructions
            && branches.len() < most_branches
        {
            let before = blocks.is_some().then_some((registers.rip, run));
            self.run_block(
                &mut registers.rip,
                headroom.instructions,
                &mut run,
                branches,
            );
            if let (Some(blocks), Some((address, before))) = (&mut blocks, before) {
                blocks.push(run.since(&before, address));
            }
            if should_stop() {
                break;
            }
        }
        registers.general.copy_from_slice(&self.core.slots[..16]);
        run.retired.branches = run.branch_counts.total();
        if run.retired.instructions > 0 {
            registers.rflags = self.core.flags;
        }
        run
    }

    /// Stops at the first branch that is taken.
    #[inline(always)]
    fn run_block(
        &mut self,
        rip: &mut u64,
        most_instructions: u64,
        run: &mut Run,
        branches: &mut Vec<Branch>,
    ) {
        let core = &mut self.core;
        let block = &mut self.blocks[(*rip ^ *rip >> 13) as usize % BLOCKS];
        if block.epoch != core.mmu.epoch || block.rip != *rip {
            block.refresh(*rip, core);
        }
        let mut instructions = run.retired.instructions;
        let allowed = (most_instructions - instructions).min(block.ops.len() as u64);
        let (mut next, mut last, epoch) = (*rip, None, block.epoch);
        for op in &block.ops[..allowed as usize] {
            last = core.execute(op);
            match last {
                None => break,
                Some(Flow::Taken(to)) => {
                    branches.push(Branch { from: next, to });
                    run.branch_counts.taken[op.branch_kind() as usize] += 1;
                    (next, instructions) = (to, instructions + 1);
                    break;
                }
                Some(Flow::NotTaken) => run.branch_counts.not_taken += 1,
                Some(Flow::NextInShadow) => run.shadow_ends = instructions + 1,
                Some(Flow::Next) => {}
            }
            (next, instructions) = (op.next, instructions + 1);
            if epoch != core.mmu.epoch {
                break;
            }
        }
        (*rip, run.is_stuck) = (next, last.is_none());
        run.retired.instructions = instructions;
    }
}

impl Block {
    #[inline(never)]
    fn refresh(&mut self, rip: u64, core: &mut Core) {
        let mut buffer = [0; BLOCK_BYTES];
        let mut length = core.mmu.fetch(rip, &mut buffer).unwrap_or(0);
        if (1..LONGEST).contains(&length) {
            let next_page = rip.wrapping_add(length as u64);
            length += core
                .mmu
                .fetch(next_page, &mut buffer[length..])
                .unwrap_or(0);
        }
        let (code, is_64_bit) = (&buffer[..length], core.word == Size::Quad);
        self.epoch = core.mmu.epoch;
        if (self.rip, self.is_64_bit) == (rip, is_64_bit)
            && !self.ops.is_empty()
            && code.starts_with(&self.bytes)
        {
            return;
        }

        (self.rip, self.is_64_bit) = (rip, is_64_bit);
        self.ops.clear();
        // Where the vendors differ, AMD's reading is the one that we leave to the CPU.
        for instruction in Decoder::with_ip(core.word.bits(), code, rip, DecoderOptions::AMD) {
            let Some(op) = decode(&instruction, core.word) else {
                break;
            };
            self.ops.push(op);
            if op.ends_a_block() {
                break;
            }
        }
        self.bytes.clear();
        self.bytes
            .extend(&code[..self.ops.iter().map(|op| usize::from(op.length)).sum()]);
    }
}
