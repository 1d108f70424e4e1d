//! Drives one vCPU's PMU from that vCPU's run loop.

use std::time::Instant;

use kvm_bindings::KVM_MP_STATE_RUNNABLE;
use kvm_ioctls::{ReadMsrExit, VcpuFd, WriteMsrExit};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;
use vpmu_core::{Fault, Rings, Source, Vpmu};
use vpmu_source::{Activity, Clock, Hardware, WakeTimer};

use super::lvtpc::Lvtpc;
use super::trap::{Cpu, Trap};
use super::{OnLoss, Shared};
use crate::config::Exit;
use crate::error::{Context, Result};
use crate::vcpu::Board;
use crate::vcpu::kick::KICK;

/// Why `KVM_RUN` returned.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cause {
    PmuRegister,
    Port(u16),
    Kick,
    Other,
}

pub(crate) struct VcpuPmu<'a> {
    vpmu: Vpmu,
    shared: &'a Shared,
    board: &'a Board,
    trap: Trap<'a>,
    timer: WakeTimer,
    clock: Option<Clock>,
    /// Whether the clock timed the last run, and so wants to know how it ended.
    timed: bool,
}

impl<'a> VcpuPmu<'a> {
    /// Must be called on the vCPU's own thread.
    pub(crate) fn new(vcpu: &VcpuFd, shared: &'a Shared, board: &'a Board) -> Result<Self> {
        let (source, clock): (Box<dyn Source>, _) = match &shared.host_pmu {
            Some(pmu) => {
                pmu.cpus()
                    .map_or(Ok(()), keep_to)
                    .to("pin a vCPU to the performance cores")?;
                (Box::new(Hardware::new(pmu.clone(), KICK)), None)
            }
            None => {
                let tsc_khz = vcpu.get_tsc_khz().to("read the TSC's frequency")?;
                let clock = Clock::new(tsc_khz, KICK).to("create the clock source")?;
                (Box::new(clock.clone()), Some(clock))
            }
        };
        Ok(Self {
            vpmu: Vpmu::new(shared.layout, source),
            trap: Trap::new(&shared.hooks, &board.memory),
            timer: WakeTimer::new(KICK).to("create the vPMU's timer")?,
            timed: false,
            clock,
            shared,
            board,
        })
    }

    /// Returns the machine's exit, if a loss ends it.
    pub(crate) fn before_entry(&mut self, vcpu: &VcpuFd) -> Result<Option<Exit>> {
        let now = Instant::now();
        let mut lvtpc = Lvtpc {
            vm: &self.board.vm,
            vcpu,
            delivered: &self.shared.interrupts,
        };
        if let Some(deadline) = self.vpmu.before_entry(now, &mut lvtpc)? {
            self.timer
                .wake_by(deadline, now)
                .to("set the vPMU's timer")?;
        }
        let losses = self
            .vpmu
            .take_losses()
            .map(|loss| self.shared.ledger.record(loss));
        if losses.count() > 0 && self.shared.on_loss == OnLoss::Fail {
            return Ok(Some(Exit::CounterLoss));
        }
        if let Some(clock) = &self.clock {
            clock.entering_guest().to("set the clock source's timer")?;
        }
        Ok(None)
    }

    pub(crate) fn left_guest(&mut self) {
        self.timed = self.clock.as_ref().is_some_and(Clock::left_guest);
    }

    pub(crate) fn read_msr(&mut self, access: ReadMsrExit) -> Cause {
        let aliases = self.shared.hooks.rdpmc_aliases();
        let value = match aliases.iter().any(|msrs| msrs.contains(&access.index)) {
            true => self.vpmu.rdpmc(access.index),
            false => self.vpmu.read_msr(access.index),
        };
        self.complete(value.map(|value| *access.data = value), access.error)
    }

    pub(crate) fn write_msr(&mut self, access: WriteMsrExit) -> Cause {
        let outcome = self.vpmu.write_msr(access.index, access.data);
        self.complete(outcome, access.error)
    }

    fn complete(&mut self, outcome: Result<(), Fault>, error: &mut u8) -> Cause {
        *error = outcome.is_err().into();
        if outcome.is_ok() {
            self.vpmu.retire(Rings::KERNEL);
        }
        Cause::PmuRegister
    }

    pub(crate) fn after_exit(&mut self, vcpu: &mut VcpuFd, cause: Cause) -> Result<()> {
        match cause {
            Cause::Kick => {
                if let Some(clock) = self.clock.as_ref().filter(|_| self.timed) {
                    clock.observe(activity(vcpu)?);
                }
                self.vpmu.poll();
            }
            Cause::Port(port) => {
                let was_ours = self.trap.port_exit(vcpu, port, &mut self.vpmu)?;
                if !was_ours && self.vpmu.counts_instructions() {
                    let cpu = Cpu::read(vcpu, &self.board.memory)?;
                    if cpu.is_at_port_instruction() {
                        self.vpmu.retire(cpu.ring());
                    }
                }
            }
            Cause::PmuRegister | Cause::Other => {}
        }
        self.trap.maintain(vcpu, cause == Cause::PmuRegister)
    }
}

fn keep_to(cpus: &[usize]) -> nix::Result<()> {
    let this_thread = Pid::from_raw(0);
    let allowed = nix::sched::sched_getaffinity(this_thread)?;
    let mut kept = CpuSet::new();
    for &cpu in cpus.iter().filter(|&&cpu| allowed.is_set(cpu) == Ok(true)) {
        kept.set(cpu)?;
    }
    sched_setaffinity(this_thread, &kept)
}

fn activity(vcpu: &VcpuFd) -> Result<Activity> {
    if vcpu.get_mp_state().to("read a vCPU's run state")?.mp_state != KVM_MP_STATE_RUNNABLE {
        return Ok(Activity::Halted);
    }
    let sregs = vcpu.get_sregs().to("read a vCPU's registers")?;
    Ok(Activity::Running(Rings::of(sregs.ss.dpl)))
}
