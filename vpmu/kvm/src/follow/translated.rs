//! Takes a vCPU into the code cache, and back out to the state that the program would have had.

use kvm_bindings::{kvm_dtable, kvm_segment, kvm_sregs};
use vpmu_core::{Headroom, Rings};
use vpmu_trace::{Obstacle, Outputs, Stay, Translator};

use super::debug::DEBUG_EXCEPTION;
use super::stack::complete_stack;
use super::{Follower, Pmu, State};
use crate::cpu::{Cpu, RFLAGS_RESUME};
use crate::driver::Driver;
use crate::error::{Error, Result};
use crate::hooks::HOOK_PORT;
use crate::kick;
use crate::vcpu::{Cause, Vcpu};

/// On a slow host, the next tick can be due before the last one's work is done. So after a stay that
/// an interrupt has cut this short, the next has interrupts masked, for at most so many instructions.
const STARVED: u64 = 1000;
const LONGEST_MASKED: u64 = 500_000;

const RFLAGS_INTERRUPTS: u64 = 1 << 9;
const RFLAGS_IO_PRIVILEGE: u64 = 3 << 12;
/// It would keep user mode from the upper half, where the cache is.
const CR4_LASS: u64 = 1 << 27;
const BUSY_TSS: u8 = 11;

/// The guest's own registers, which the cache's have displaced.
pub(crate) struct Displaced {
    sregs: kvm_sregs,
    rflags: u64,
    /// The cache's.
    cr3: u64,
}

impl<'a> Follower<'a> {
    /// Whether the vCPU's registers are the code cache's, and so mean nothing to the guest.
    #[inline]
    pub(crate) fn is_translated(&self) -> bool {
        matches!(self.state, State::Translated(_))
    }

    /// Whether the code that `cpu` is running is of the kind that is translated.
    pub(super) fn may_translate(&self, cpu: &Cpu) -> bool {
        self.translator.is_some()
            && cpu
                .interpreter_context()
                .is_some_and(|it| it.is_64_bit && it.level == 3)
            && cpu.sregs.cr4 & CR4_LASS == 0
    }

    /// The next entry runs translated code, unless there is an obstacle.
    pub(super) fn enter_cache(
        &mut self,
        vcpu: &dyn Vcpu,
        cpu: &mut Cpu,
        mut headroom: Headroom,
        pmu: &mut Pmu<'_, 'a>,
    ) -> Result<Option<Obstacle>> {
        // A change of these drops the translations, so they do not come and go with each stack.
        let outputs = Outputs {
            branches: self.wanted.traced().contains(Rings::USER)
                || pmu.as_deref().is_some_and(Driver::has_lbr),
            blocks: self.wanted.profiled.contains(Rings::USER),
        };
        if self.is_starved {
            headroom.instructions = headroom.instructions.min(LONGEST_MASKED);
        }
        let (paging, rip, last_fault) = (cpu.paging(), cpu.regs.rip, cpu.sregs.cr2);
        let entrance = match self
            .translator()?
            .enter(paging, rip, last_fault, headroom, outputs)
        {
            Ok(entrance) => entrance,
            Err(obstacle) => return Ok(Some(obstacle)),
        };
        self.debug.release(vcpu)?;
        pmu.iter_mut()
            .for_each(|pmu| pmu.engine.set_translated(true));
        self.state = State::Translated(Box::new(Displaced {
            sregs: cpu.sregs,
            rflags: cpu.regs.rflags,
            cr3: entrance.cr3,
        }));
        let table = |base, limit| kvm_dtable {
            base,
            limit,
            ..Default::default()
        };
        let sregs = &mut cpu.sregs;
        (sregs.cr3, sregs.gdt, sregs.idt) = (
            entrance.cr3,
            table(entrance.gdt, 15),
            table(entrance.idt, 4095),
        );
        sregs.tr = kvm_segment {
            base: entrance.tss,
            limit: 103,
            type_: BUSY_TSS,
            present: 1,
            ..Default::default()
        };
        (cpu.regs.rip, cpu.segments_changed) = (entrance.rip, true);
        cpu.regs.rflags |= RFLAGS_IO_PRIVILEGE;
        if self.is_starved {
            cpu.regs.rflags &= !RFLAGS_INTERRUPTS;
        }
        self.store(vcpu, cpu).map(|()| None)
    }

    fn translator(&mut self) -> Result<&mut Translator<'a>> {
        self.translator.as_mut().ok_or(Error::DamagedCache)
    }

    /// Call after each exit of a vCPU that [is translated](Self::is_translated).
    /// Returns false if the exit turns out not to have come from the cache.
    pub(crate) fn after_exit_from_cache(
        &mut self,
        vcpu: &dyn Vcpu,
        cause: Cause,
        mut pmu: Pmu<'_, 'a>,
    ) -> Result<bool> {
        let mut cpu = self.take_cpu(vcpu)?;
        let State::Translated(displaced) = std::mem::take(&mut self.state) else {
            return Ok(false);
        };
        if cpu.sregs.cr3 != displaced.cr3 {
            // Another vCPU has sent it an INIT.
            pmu.iter_mut()
                .for_each(|pmu| pmu.engine.set_translated(false));
            return Ok(false);
        }
        let stays = match cause {
            Cause::Kick => false,
            _ if cause == Cause::Port(HOOK_PORT.into()) => self.link(vcpu, &mut cpu)?,
            // An access to device memory, which KVM has yet to finish.
            _ => true,
        };
        match stays {
            true => self.state = State::Translated(displaced),
            false => self.leave_cache(vcpu, cpu, &displaced, cause, &mut pmu)?,
        }
        Ok(true)
    }

    /// Returns whether the exit was only for the next block.
    fn link(&mut self, vcpu: &dyn Vcpu, cpu: &mut Cpu) -> Result<bool> {
        let Some(next) = self.translator()?.link(cpu.regs.rip) else {
            return Ok(false);
        };
        cpu.regs.rip = next;
        cpu.write_back(vcpu).map(|()| true)
    }

    fn leave_cache(
        &mut self,
        vcpu: &dyn Vcpu,
        cpu: Cpu,
        displaced: &Displaced,
        cause: Cause,
        pmu: &mut Pmu<'_, 'a>,
    ) -> Result<()> {
        pmu.iter_mut()
            .for_each(|pmu| pmu.engine.set_translated(false));
        let mut registers = cpu.registers();
        let stay = (self.translator.as_mut())
            .and_then(|translator| {
                translator.leave(&mut registers, &mut self.branches, &mut self.blocks)
            })
            .ok_or(Error::DamagedCache)?;
        const OURS: u64 = RFLAGS_IO_PRIVILEGE | RFLAGS_INTERRUPTS;
        registers.rflags = registers.rflags & !(OURS | RFLAGS_RESUME) | displaced.rflags & OURS;
        // The program can have set the bases of FS and GS.
        let kvm_sregs {
            cs,
            ss,
            tr,
            gdt,
            idt,
            cr2,
            cr3,
            ..
        } = displaced.sregs;
        let sregs = kvm_sregs {
            cs,
            ss,
            tr,
            gdt,
            idt,
            cr2,
            cr3,
            ..cpu.sregs
        };
        let mut cpu = Cpu::new((cpu.regs, sregs), self.memory);
        cpu.set_registers(&registers);
        cpu.segments_changed = true;
        self.store(vcpu, &mut cpu)?;
        self.correct_x87_pointer(vcpu)?;

        self.is_clean =
            cause != Cause::Kick && stay.interrupt.is_none() && !stay.has_nmi && !stay.has_trapped;
        if !self.is_clean {
            pass_events_on(vcpu, &stay)?;
        }
        // A step takes the interrupts that were masked.
        (self.state, self.is_cpus_turn) =
            (State::Interpreting, stay.has_faulted || self.is_starved);
        self.is_starved = stay.interrupt.is_some() && stay.instructions < STARVED;
        self.retire(Rings::USER, stay.instructions, &stay.branch_counts, pmu);
        self.emit(vcpu, &cpu, Rings::USER, Rings::USER, pmu)?;
        // A CPU stores its records as part of the branch, so that is the guest's time too.
        self.was_sampled = kick::is_sample_wanted();
        complete_stack(pmu);
        self.cpu = Some(cpu);
        Ok(())
    }

    /// A signal's context or a debugger would show it.
    fn correct_x87_pointer(&mut self, vcpu: &dyn Vcpu) -> Result<()> {
        let translator = self.translator()?;
        if translator.may_have_run_x87() {
            let mut fpu = vcpu.fpu()?;
            if let Some(original) = translator.original_of(fpu.last_ip) {
                fpu.last_ip = original;
                vcpu.set_fpu(&fpu)?;
            }
        }
        Ok(())
    }
}

/// Has the guest get the interrupts and the trap that the cache's handlers took.
fn pass_events_on(vcpu: &dyn Vcpu, stay: &Stay) -> Result<()> {
    let mut events = vcpu.events()?;
    // A fault on its way may be the cache's own. If it is the program's, it will come again.
    // A watchpoint's trap will not.
    if events.exception.nr != DEBUG_EXCEPTION {
        events.exception = Default::default();
    }
    if let Some(vector) = stay.interrupt {
        (
            events.interrupt.injected,
            events.interrupt.nr,
            events.interrupt.soft,
        ) = (1, vector, 0);
    }
    if stay.has_nmi {
        events.nmi.masked = 0;
    }
    vcpu.set_events(events)?;
    if stay.has_trapped {
        vcpu.raise_exception(DEBUG_EXCEPTION)?;
    }
    match stay.has_nmi {
        true => vcpu.nmi(),
        false => Ok(()),
    }
}
