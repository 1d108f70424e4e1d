//! One instruction that the CPU runs for a follower, and what came of it.

use vpmu_core::{Branch, BranchCounts, BranchKind, Rings};
use vpmu_guest::LinearAddress;
use vpmu_trace::{Class, Instruction};

use crate::cpu::{Cpu, RFLAGS_TRAP};
use crate::hooks::Site;

/// The exceptions that push an error code.
const WITH_ERROR_CODE: [u8; 7] = [8, 10, 11, 12, 13, 14, 17];

pub(crate) struct Step {
    pub(super) instruction: Instruction,
    branch_kind: Option<BranchKind>,
    pub(super) ring: Rings,
    pub(super) pc: LinearAddress,
    code_base: u64,
    rsp: u64,
    /// Whether the trap flag is ours. If it is the guest's, its own trap ends the step.
    pub(super) is_ours: bool,
    /// Whether the instruction loads a trap flag of the guest's, which KVM will hide.
    loads_trap_flag: bool,
}

/// An interrupt or exception that has been delivered.
pub(crate) struct Event {
    /// Where it came.
    pub(super) pc: LinearAddress,
    pub(super) ring: Rings,
}

impl Step {
    pub(super) fn new(cpu: &Cpu) -> Self {
        let instruction = cpu.instruction();
        let flags_offset = match instruction.class {
            Class::PopFlags => Some(0),
            Class::InterruptReturn { size } => Some(2 * u64::from(size)),
            _ => None,
        };
        let is_branch = matches!(instruction.class, Class::Branch { .. });
        Self {
            branch_kind: is_branch.then(|| cpu.branch_kind_at(cpu.pc())).flatten(),
            ring: cpu.ring(),
            pc: cpu.pc(),
            code_base: cpu.pc().0.wrapping_sub(cpu.regs.rip),
            rsp: cpu.regs.rsp,
            is_ours: cpu.regs.rflags & RFLAGS_TRAP == 0,
            loads_trap_flag: flags_offset.is_some_and(|offset| cpu.has_trap_flag_on_stack(offset)),
            instruction,
        }
    }

    pub(super) fn has_moved(&self, cpu: &Cpu) -> bool {
        (cpu.pc(), cpu.regs.rsp) != (self.pc, self.rsp)
    }

    /// What it counts as, given that it has led to `next`.
    pub(super) fn branch_counts(&self, next: LinearAddress) -> BranchCounts {
        let mut counts = BranchCounts::default();
        match (self.branch_kind, self.branch(next)) {
            (Some(kind), Some(_)) => counts.taken[kind as usize] = 1,
            (Some(_), None) => counts.not_taken = 1,
            (None, _) => {}
        }
        counts
    }

    /// The branch that it took, given that it has led to `next`.
    pub(super) fn branch(&self, next: LinearAddress) -> Option<Branch> {
        let is_taken = match self.instruction.class {
            Class::Branch {
                is_conditional: true,
            } => next != self.pc.plus(self.instruction.length.into()),
            Class::Branch { .. }
            | Class::Far
            | Class::SystemCall
            | Class::SystemReturn { .. }
            | Class::InterruptReturn { .. } => true,
            _ => false,
        };
        is_taken.then_some(Branch {
            from: self.pc.0,
            to: next.0,
        })
    }

    /// Leaves the finished instruction's effect on flags as it would be without the step.
    /// Returns whether that has changed a register.
    pub(super) fn fix_flags(&self, cpu: &mut Cpu) -> bool {
        if self.is_ours && self.instruction.class == Class::PushFlags {
            cpu.clear_trap_flag_on_stack(0);
        }
        if self.loads_trap_flag {
            cpu.regs.rflags |= RFLAGS_TRAP;
        }
        self.loads_trap_flag
    }

    /// At the start of a handler: takes our trap flag out of its frame, and reads that.
    pub(super) fn take_event(&self, cpu: &Cpu, site: Site) -> Option<Event> {
        let has_error_code = match site {
            Site::Return => return None,
            // The CPU has aligned the stack, and pushed five words or six.
            _ if cpu.is_long_mode => cpu.regs.rsp.is_multiple_of(16),
            Site::Entry(vector) => WITH_ERROR_CODE.contains(&vector),
            Site::Rdpmc(_) => true,
        };
        let first = u64::from(has_error_code);
        if self.is_ours {
            cpu.clear_trap_flag_on_stack((first + 2) * cpu.word_size());
        }
        Some(Event {
            pc: LinearAddress(self.code_base).plus(cpu.stack_word(first)?),
            ring: Rings::of(cpu.stack_word(first + 1)? as u8 & 3),
        })
    }
}
