//! What a follower makes of an exit: the end of its step, or a hook.

use vpmu_core::{Branch, Rings};
use vpmu_guest::LinearAddress;
use vpmu_trace::{Class, Instruction};

use super::step::{Event, Step};
use super::{Follower, Pmu, Window};
use crate::cpu::Cpu;
use crate::error::Result;
use crate::hooks::{Hook, Site};
use crate::vcpu::{Cause, Vcpu};

const NMI: Site = Site::Entry(2);

impl<'a> Follower<'a> {
    /// Call after each exit but a hook's.
    #[inline]
    pub(crate) fn after_exit(
        &mut self,
        vcpu: &dyn Vcpu,
        cause: Cause,
        mut pmu: Pmu<'_, 'a>,
    ) -> Result<()> {
        // After a signal, KVM may owe the guest a TLB flush that it makes only on entry.
        self.is_cpus_turn = cause == Cause::Kick;
        match self
            .state
            .exited(!matches!(cause, Cause::Kick | Cause::Debug(_)))
        {
            Some(step) => self.after_step(vcpu, cause, step, &mut pmu),
            None => Ok(()),
        }
    }

    /// Call after a hook's exit. Returns the event that has led a stepped vCPU there, which is
    /// for [`Self::record_event`] unless it is undone.
    #[inline]
    pub(crate) fn end_step_at(
        &mut self,
        vcpu: &dyn Vcpu,
        cpu: &mut Cpu,
        hook: Hook,
        mut pmu: Pmu<'_, 'a>,
    ) -> Result<Option<Event>> {
        // The guest must make progress before the next interrupt.
        (self.is_clean, self.is_cpus_turn) = (true, false);
        match self.state.exited(false).filter(|step| step.has_moved(cpu)) {
            Some(step) => self.arrive(vcpu, cpu, &step, hook, &mut pmu),
            None => Ok(None),
        }
    }

    #[inline(never)]
    fn after_step(
        &mut self,
        vcpu: &dyn Vcpu,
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
            && let Some(hook) = self.hooks.in_place_at(cpu.pc(), &cpu.space)
            && hook.site != Site::Return
        {
            // The signal came between an event and its hook.
            if let Some(event) = self.arrive(vcpu, &mut cpu, &step, hook, pmu)? {
                self.record_event(vcpu, &cpu, event, pmu)?;
            }
            is_done = false;
        }
        if is_done {
            if step.fix_flags(&mut cpu) {
                self.store(vcpu, &mut cpu)?;
            }
            self.complete(vcpu, &cpu, &step, (cpu.pc(), cpu.ring()), pmu)?;
        }
        self.cpu = Some(cpu);
        Ok(())
    }

    /// The step has led to a hook, by an event or by its own instruction.
    fn arrive(
        &mut self,
        vcpu: &dyn Vcpu,
        cpu: &mut Cpu,
        step: &Step,
        hook: Hook,
        pmu: &mut Pmu<'_, 'a>,
    ) -> Result<Option<Event>> {
        let Some(mut event) = step.take_event(cpu, hook.site) else {
            self.complete(vcpu, cpu, step, (cpu.pc(), cpu.ring()), pmu)?;
            return Ok(None);
        };
        // An NMI can come before an interrupt's handler has reached its hook. The step ended there.
        if hook.site == NMI
            && event.pc != step.pc
            && let Some(first) = self.hooks.in_place_at(event.pc, &cpu.space)
            && ![NMI, Site::Return].contains(&first.site)
            && let Some(mut interrupted) = cpu.before_event(self.memory)
        {
            if let Some(event) = self.arrive(vcpu, &mut interrupted, step, first, pmu)? {
                self.record_event(vcpu, &interrupted, event, pmu)?;
            }
            return Ok(Some(event));
        }
        // A trap comes after its instruction, and anything else before.
        if event.pc != step.pc {
            self.complete(vcpu, cpu, step, (event.pc, event.ring), pmu)?;
            if step.instruction.class == Class::Interrupt {
                event.pc = step.pc;
            }
        }
        Ok(Some(event))
    }

    /// Records the branch into the handler at RIP.
    pub(crate) fn record_event(
        &mut self,
        vcpu: &dyn Vcpu,
        cpu: &Cpu,
        event: Event,
        pmu: &mut Pmu<'_, 'a>,
    ) -> Result<()> {
        self.window = Window::default();
        self.branches.push(Branch {
            from: event.pc.0,
            to: cpu.pc().0,
        });
        self.emit(vcpu, cpu, event.ring, cpu.ring(), pmu)
    }

    /// Does the IRET or SYSRET that this hook has displaced. Returns false for an unusual one.
    pub(crate) fn emulate_return(
        &mut self,
        vcpu: &dyn Vcpu,
        cpu: &mut Cpu,
        hook: Hook,
        pmu: &mut Pmu<'_, 'a>,
    ) -> Result<bool> {
        self.emulate(vcpu, cpu, Instruction::decode(&hook.original, 64), pmu)
    }

    /// The step's instruction is done, and has led to `next`.
    fn complete(
        &mut self,
        vcpu: &dyn Vcpu,
        cpu: &Cpu,
        step: &Step,
        (next, ring): (LinearAddress, Rings),
        pmu: &mut Pmu<'_, 'a>,
    ) -> Result<()> {
        self.window.is_in_shadow = step.instruction.class == Class::DelaysInterrupts;
        self.is_cpus_turn |= self.window.is_in_shadow;
        match step.instruction.class {
            Class::SetsDebugRegister => self.debug.forget_breakpoints(),
            // Or an idle guest would spin until its next tick, which outranks every device.
            Class::Halt => (self.is_cpus_turn, self.window.is_urgent) = (true, true),
            _ => {}
        }
        // Any other source has seen the CPU run it.
        match pmu
            .as_mut()
            .is_some_and(|pmu| pmu.is_exact() && !pmu.take_credited())
        {
            true => self.retire(step.ring, 1, &step.branch_counts(next), pmu),
            false => self.window.since_event += 1,
        }
        self.profile_one(step.ring, step.pc.0, step.branch_counts(next));
        self.branches.extend(step.branch(next));
        self.emit(vcpu, cpu, step.ring, ring, pmu)
    }
}
