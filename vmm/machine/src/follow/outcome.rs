//! What a follower makes of an exit: the end of its step, or a hook.

use kvm_ioctls::VcpuFd;
use vpmu_core::{Branch, Rings};
use vpmu_guest::LinearAddress;
use vpmu_trace::{Class, Instruction};

use super::step::Step;
use super::{Follower, Pmu, Window};
use crate::error::Result;
use crate::patch::{HOOK_PORT, Hook, Site};
use crate::vcpu::Cause;
use crate::vcpu::cpu::Cpu;

impl<'a> Follower<'a> {
    /// Call after each exit. Returns whether it came from a hook.
    #[inline]
    pub(crate) fn after_exit(
        &mut self,
        vcpu: &VcpuFd,
        cause: Cause,
        mut pmu: Pmu<'_, 'a>,
    ) -> Result<bool> {
        let pmu = &mut pmu;
        if cause == Cause::Port(HOOK_PORT.into()) && self.hook_exit(vcpu, pmu)? {
            self.is_unsettled = false;
            return Ok(true);
        }
        self.is_unsettled = !matches!(cause, Cause::Kick | Cause::Debug(_));
        // After a signal, KVM may owe the guest a TLB flush that it makes only on entry.
        self.is_cpus_turn = cause == Cause::Kick;
        if let Some(step) = self.step.take_if(|_| !self.is_unsettled) {
            self.after_step(vcpu, cause, step, pmu)?;
        }
        Ok(false)
    }

    #[inline(never)]
    fn after_step(
        &mut self,
        vcpu: &VcpuFd,
        cause: Cause,
        step: Step,
        pmu: &mut Pmu<'_, 'a>,
    ) -> Result<()> {
        let mut cpu = self.take_cpu(vcpu)?;
        let class = step.instruction.class;
        let mut is_done = cpu.pc() != step.pc;
        if let Cause::Debug(dr6) = cause {
            let (hit_a_breakpoint, has_stepped) = self.debug.share_exception(vcpu, dr6)?;
            is_done |= has_stepped && class != Class::Repeated;
            self.is_clean = !hit_a_breakpoint && class != Class::Halt;
        } else if step.has_moved(&cpu)
            && let Some(hook) = self.board.hooks.in_place_at(cpu.pc(), &cpu.space)
            && hook.site != Site::Return
        {
            // The signal came between an event and its hook.
            self.arrive(vcpu, &mut cpu, &step, hook, pmu)?;
            is_done = false;
        }
        if is_done {
            if step.mend_flags(&mut cpu) {
                self.store(vcpu, &mut cpu)?;
            }
            self.complete(vcpu, &cpu, &step, (cpu.pc(), cpu.ring()), pmu)?;
        }
        self.cpu = Some(cpu);
        Ok(())
    }

    #[inline(never)]
    fn hook_exit(&mut self, vcpu: &VcpuFd, pmu: &mut Pmu<'_, 'a>) -> Result<bool> {
        let mut cpu = self.take_cpu(vcpu)?;
        let Some(hook) = self.board.hooks.find(cpu.pc()) else {
            return Ok(false);
        };
        (self.unfinished_hook, self.is_clean) = (Some(hook.address), true);
        // The guest must get on before the next interrupt.
        self.is_cpus_turn = false;
        let is_served = match self.step.take().filter(|step| step.has_moved(&cpu)) {
            Some(step) => self.arrive(vcpu, &mut cpu, &step, hook, pmu)?,
            None => false,
        };
        if !is_served {
            self.pass(vcpu, &mut cpu, hook, pmu)?;
        }
        self.board.hooks.tidy(&cpu.space);
        self.cpu = Some(cpu);
        Ok(true)
    }

    /// The step has led to a hook. Returns whether that was by an RDPMC, which is now done.
    fn arrive(
        &mut self,
        vcpu: &VcpuFd,
        cpu: &mut Cpu,
        step: &Step,
        hook: Hook,
        pmu: &mut Pmu<'_, 'a>,
    ) -> Result<bool> {
        let Some(mut event) = step.take_event(cpu, hook.site) else {
            self.complete(vcpu, cpu, step, (cpu.pc(), cpu.ring()), pmu)?;
            return Ok(false);
        };
        // A trap comes after its instruction, and anything else before.
        if event.pc != step.pc {
            self.complete(vcpu, cpu, step, (event.pc, event.ring), pmu)?;
            if step.instruction.class == Class::Interrupt {
                event.pc = step.pc;
            }
        }
        if self.is_clean && self.serve_rdpmc(vcpu, cpu, hook, pmu)? {
            return Ok(true);
        }
        self.window = Window::default();
        self.branches.push(Branch {
            from: event.pc.0,
            to: hook.address.0,
        });
        self.emit(vcpu, cpu, event.ring, cpu.ring(), pmu)
            .map(|()| false)
    }

    /// The step's instruction is done, and has led to `next`.
    fn complete(
        &mut self,
        vcpu: &VcpuFd,
        cpu: &Cpu,
        step: &Step,
        (next, ring): (LinearAddress, Rings),
        pmu: &mut Pmu<'_, 'a>,
    ) -> Result<()> {
        self.window.is_in_shadow = step.instruction.class == Class::DelaysInterrupts;
        self.is_cpus_turn |= self.window.is_in_shadow;
        if step.instruction.class == Class::SetsDebugRegister {
            self.debug.forget_breakpoints();
        }
        // Any other source has seen the CPU run it.
        match pmu
            .as_mut()
            .is_some_and(|pmu| pmu.is_exact() && !pmu.take_credited())
        {
            true => self.retire(step.ring, step.retired(), pmu),
            false => self.window.since_event += 1,
        }
        self.branches.extend(step.branch(next));
        self.emit(vcpu, cpu, step.ring, ring, pmu)
    }

    fn serve_rdpmc(
        &mut self,
        vcpu: &VcpuFd,
        cpu: &mut Cpu,
        hook: Hook,
        pmu: &mut Pmu<'_, 'a>,
    ) -> Result<bool> {
        let is_served = matches!(hook.site, Site::Rdpmc(_))
            && pmu.as_mut().is_some_and(|pmu| pmu.serve_rdpmc(cpu));
        if is_served {
            self.store(vcpu, cpu)?;
        }
        Ok(is_served)
    }

    /// Does what the bytes would have that the hook at RIP has displaced.
    pub(super) fn pass(
        &mut self,
        vcpu: &VcpuFd,
        cpu: &mut Cpu,
        hook: Hook,
        pmu: &mut Pmu<'_, 'a>,
    ) -> Result<()> {
        // A return may lead to user mode.
        self.is_coasting &= self.wishes.all().is_empty() || matches!(hook.site, Site::Entry(_));
        let is_done = match hook.site {
            Site::Return => {
                self.emulate(vcpu, cpu, Instruction::decode(&hook.original, 64), pmu)?
            }
            _ if self.serve_rdpmc(vcpu, cpu, hook, pmu)? => true,
            _ if let Some(prologue) = hook.prologue() => {
                prologue.execute(cpu);
                if let Some(pmu) = pmu {
                    (0..prologue.instructions).for_each(|_| pmu.retire(cpu.ring()));
                }
                self.store(vcpu, cpu).map(|()| true)?
            }
            _ => false,
        };
        if !is_done {
            self.board.hooks.lift(&hook, &cpu.space);
            (self.lifted, self.is_coasting) = (Some(hook), false);
        }
        Ok(())
    }
}
