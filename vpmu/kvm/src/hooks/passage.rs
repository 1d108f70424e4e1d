//! One vCPU's way through a hook: from the exit of its OUT to the end of the displaced bytes.

use vpmu_guest::LinearAddress;

use super::{Hook, Hooks};
use crate::cpu::Cpu;
use crate::error::Result;
use crate::vcpu::Vcpu;

pub(crate) struct Passage<'a> {
    hooks: &'a Hooks,
    /// The OUT that last exited. If RIP is there at the next entry, KVM skips the instruction.
    unfinished_out: Option<LinearAddress>,
    /// The hook whose displaced bytes are back in place, to be single-stepped.
    lifted: Option<Hook>,
}

impl<'a> Passage<'a> {
    pub(crate) fn new(hooks: &'a Hooks) -> Self {
        Self {
            hooks,
            unfinished_out: None,
            lifted: None,
        }
    }

    /// The hook that has made this exit to the hook port, unless the OUT was the guest's own.
    pub(crate) fn exited(&mut self, cpu: &Cpu) -> Option<Hook> {
        let hook = self.hooks.find(cpu.pc())?;
        self.unfinished_out = Some(hook.address);
        Some(hook)
    }

    /// Carries out a handler's displaced instructions if they are known, and counts them.
    pub(crate) fn run_prologue(cpu: &mut Cpu, hook: &Hook) -> Option<u8> {
        let prologue = hook.prologue()?;
        prologue.execute(cpu);
        Some(prologue.instructions)
    }

    /// Puts the displaced bytes back, until [`Self::lower_if_past`] finds RIP beyond them.
    pub(crate) fn lift(&mut self, hook: Hook, cpu: &Cpu) {
        self.hooks.lift(&hook, &cpu.space);
        if let Some(earlier) = self.lifted.replace(hook) {
            self.hooks.lower(&earlier, &cpu.space);
        }
    }

    pub(crate) fn lower_if_past(&mut self, cpu: &Cpu) {
        if let Some(hook) = self.lifted.take_if(|hook| !hook.covers(cpu.pc())) {
            self.hooks.lower(&hook, &cpu.space);
        }
    }

    pub(crate) fn is_lifted(&self) -> bool {
        self.lifted.is_some()
    }

    /// Call before an entry. If RIP is back at the OUT, has KVM skip that now, and restores RIP.
    pub(crate) fn finish_out(&mut self, vcpu: &mut dyn Vcpu, cpu: &Cpu) -> Result<()> {
        if self.unfinished_out.take() != Some(cpu.pc()) {
            return Ok(());
        }
        vcpu.finish_io();
        cpu.write_back(vcpu)
    }
}
