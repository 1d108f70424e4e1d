//! Drives one vCPU's PMU from that vCPU's run loop.

use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use kvm_bindings::KVM_MP_STATE_RUNNABLE;
use kvm_ioctls::{ReadMsrExit, VcpuFd, WriteMsrExit};
use serde::{Deserialize, Serialize};
use vpmu_core::paravirt::Paravirt;
use vpmu_core::{Allowance, Consumption, Fault, Followed, Loss, LossKind, Rings, Vpmu};
use vpmu_lease::protocol::NoticeKind;
use vpmu_source::{Activity, Attachment, Borrowed, Clock, WakeTimer};

use super::lvtpc::Lvtpc;
use super::paravirt::{Nmi, Ram};
use super::supply::{Opened, likely_events};
use super::trap::Trap;
use super::{OnLoss, Shape, Shared, SourceKind};
use crate::board::Board;
use crate::config::Exit;
use crate::error::{Context, Result};
use crate::snapshot;
use crate::tenancy::VcpuLease;
use crate::vcpu::Cause;
use crate::vcpu::cpu::Cpu;
use crate::vcpu::kick::KICK;

#[expect(
    clippy::large_enum_variant,
    reason = "a vCPU has one, which never moves"
)]
enum Pmu<'a> {
    Registers(Vpmu, Trap<'a>),
    Paravirt(Paravirt<Ram<'a>>),
}

impl Pmu<'_> {
    fn counts_instructions(&self) -> bool {
        match self {
            Self::Registers(vpmu, _) => vpmu.counts_instructions(),
            Self::Paravirt(paravirt) => paravirt.counts_instructions(),
        }
    }

    fn retire(&mut self, ring: Rings) {
        match self {
            Self::Registers(vpmu, _) => vpmu.retire(ring),
            Self::Paravirt(paravirt) => paravirt.retire(ring),
        }
    }

    fn consumption(&self) -> Consumption {
        match self {
            Self::Registers(vpmu, _) => vpmu.consumption(),
            Self::Paravirt(paravirt) => paravirt.consumption(),
        }
    }

    fn poll(&mut self) {
        match self {
            Self::Registers(vpmu, _) => vpmu.poll(),
            Self::Paravirt(paravirt) => paravirt.poll(Instant::now()),
        }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum PmuState {
    Registers { pmu: vpmu_core::Saved, cstar: u64 },
    Paravirt(vpmu_core::paravirt::Saved),
}

pub(crate) struct VcpuPmu<'a> {
    pmu: Pmu<'a>,
    shared: &'a Shared,
    board: &'a Board,
    timer: WakeTimer,
    lease: Option<VcpuLease<'a>>,
    borrowed: Option<Borrowed>,
    clock: Option<Clock>,
    /// With how many of its overflows have been seen to.
    module: Option<(Rc<Attachment>, u64)>,
    /// Whether the clock timed the last run, and so wants to know how it ended.
    timed: bool,
    /// Interrupts that have been raised, and not yet told to the follower.
    raised: u64,
    was_credited: bool,
    entered_at: Instant,
}

impl<'a> VcpuPmu<'a> {
    /// Must be called on the vCPU's own thread.
    pub(crate) fn new(
        id: u16,
        vcpu: &VcpuFd,
        shared: &'a Shared,
        board: &'a Board,
    ) -> Result<Self> {
        let Opened {
            source,
            clock,
            module,
            borrowed,
        } = shared.supply.open(vcpu, board.tenancy.as_ref())?;
        let memory = &*board.memory;
        let pmu = match shared.shape {
            Shape::Registers {
                layout,
                is_intel_on_amd,
            } => Pmu::Registers(Vpmu::new(layout, source), Trap::new(board, is_intel_on_amd)),
            Shape::Paravirt {
                counters,
                vendor,
                can_trace,
            } => {
                let paravirt = Paravirt::new(counters, vendor, source, Ram(memory));
                Pmu::Paravirt(if can_trace {
                    paravirt.with_branch_trace()
                } else {
                    paravirt
                })
            }
        };
        Ok(Self {
            pmu,
            timer: WakeTimer::new(KICK).to("create the vPMU's timer")?,
            timed: false,
            raised: 0,
            was_credited: false,
            entered_at: Instant::now(),
            lease: (board.tenancy.as_ref()).map(|tenancy| VcpuLease::new(tenancy, id)),
            borrowed,
            module: module.map(|module| (module, 0)),
            clock,
            shared,
            board,
        })
    }

    pub(crate) fn save(&mut self) -> PmuState {
        match &mut self.pmu {
            Pmu::Registers(vpmu, trap) => PmuState::Registers {
                pmu: vpmu.save(),
                cstar: trap.cstar,
            },
            Pmu::Paravirt(paravirt) => PmuState::Paravirt(paravirt.save(Instant::now())),
        }
    }

    pub(crate) fn restore(&mut self, state: &PmuState) -> Result<()> {
        let now = Instant::now();
        self.hear_lease(now);
        let restored = match (&mut self.pmu, state) {
            (Pmu::Registers(vpmu, trap), PmuState::Registers { pmu, cstar }) => {
                trap.restore(*cstar);
                vpmu.restore(pmu, now)
            }
            (Pmu::Paravirt(paravirt), PmuState::Paravirt(saved)) => paravirt.restore(saved, now),
            _ => Err(Fault),
        };
        restored.map_err(|Fault| snapshot::Error::Inconsistent("vPMU").into())
    }

    fn hear_lease(&mut self, now: Instant) {
        if let Some(allowance) = self.lease.as_mut().and_then(|lease| lease.news(now)) {
            self.allow(allowance, now);
        }
    }

    /// Returns the machine's exit, if a loss ends it.
    pub(crate) fn before_entry(&mut self, vcpu: &VcpuFd) -> Result<Option<Exit>> {
        let now = Instant::now();
        self.entered_at = now;
        self.hear_lease(now);
        let (vm, mut raised) = (&*self.board.vm, 0);
        let delivered = &mut raised;
        let record = |loss: Loss| {
            let ledger = &self.shared.ledger;
            ledger.record(loss);
            if let (Some(vcpu), LossKind::Denied | LossKind::OverQuota | LossKind::TraceDenied) =
                (&self.lease, loss.kind)
            {
                vcpu.lease.notice(NoticeKind::Denied, ledger.message(loss));
            }
        };
        let (deadline, losses) = match &mut self.pmu {
            Pmu::Registers(vpmu, _) => (
                vpmu.before_entry(
                    now,
                    &mut Lvtpc {
                        vm,
                        vcpu,
                        delivered,
                    },
                )?,
                vpmu.take_losses().map(record).count(),
            ),
            Pmu::Paravirt(paravirt) => (
                paravirt.before_entry(now, &mut Nmi { vcpu, delivered })?,
                paravirt.take_losses().map(record).count(),
            ),
        };
        self.raised += raised;
        for (total, more) in [
            (&self.shared.interrupts, raised),
            (
                &self.shared.dropped_branches,
                self.followed().take_dropped(),
            ),
        ] {
            // Only then, since all vCPUs share these.
            if more > 0 {
                total.fetch_add(more, Ordering::Relaxed);
            }
        }
        let lease_is_due = self.lease.as_ref().and_then(|lease| {
            lease.account_for(self.pmu.consumption(), raised);
            lease.due
        });
        if let Some(deadline) = deadline.into_iter().chain(lease_is_due).min() {
            self.timer
                .wake_by(deadline, now)
                .to("set the vPMU's timer")?;
        }
        if losses > 0 && self.shared.on_loss == OnLoss::Fail {
            return Ok(Some(Exit::CounterLoss));
        }
        if let Some(clock) = &self.clock {
            clock.entering_guest().to("set the clock source's timer")?;
        }
        Ok(None)
    }

    #[cold]
    fn allow(&mut self, mut allowance: Allowance, now: Instant) {
        if self.shared.supply.kind() != SourceKind::Hardware {
            allowance.meters = u8::MAX;
        }
        if let Some(borrowed) = &self.borrowed {
            borrowed.order(&likely_events(&allowance));
        }
        match &mut self.pmu {
            Pmu::Registers(vpmu, _) => vpmu.set_allowance(allowance),
            Pmu::Paravirt(paravirt) => paravirt.set_allowance(allowance, now),
        }
    }

    pub(crate) fn left_guest(&mut self) {
        self.timed = self.clock.as_ref().is_some_and(Clock::left_guest);
        if let Some((module, seen)) = &mut self.module
            && std::mem::replace(seen, module.overflows()) != *seen
        {
            self.pmu.poll();
        }
    }

    pub(crate) fn read_msr(&mut self, access: ReadMsrExit) -> Cause {
        let value = match &mut self.pmu {
            Pmu::Registers(vpmu, trap) if trap.stands_for_rdpmc(access.index) => {
                vpmu.rdpmc(access.index)
            }
            Pmu::Registers(vpmu, _) => vpmu.read_msr(access.index),
            Pmu::Paravirt(_) => Err(Fault),
        };
        self.complete(value.map(|value| *access.data = value), access.error)
    }

    pub(crate) fn write_msr(&mut self, access: WriteMsrExit) -> Cause {
        let outcome = match &mut self.pmu {
            Pmu::Registers(vpmu, _) => vpmu.write_msr(access.index, access.data),
            // No other write is trapped.
            Pmu::Paravirt(paravirt) => paravirt.ring(access.data, Instant::now()),
        };
        self.complete(outcome, access.error)
    }

    fn complete(&mut self, outcome: Result<(), Fault>, error: &mut u8) -> Cause {
        *error = outcome.is_err().into();
        if outcome.is_ok() {
            self.retire(Rings::KERNEL);
        }
        Cause::PmuRegister
    }

    pub(crate) fn after_exit(&mut self, vcpu: &mut VcpuFd, cause: Cause) -> Result<()> {
        match cause {
            Cause::Kick => {
                if let Some(clock) = self.clock.as_ref().filter(|_| self.timed) {
                    clock.observe(activity(vcpu)?);
                }
                self.pmu.poll();
            }
            Cause::Port(port) => {
                let was_ours = match &mut self.pmu {
                    Pmu::Registers(_, trap) => trap.port_exit(vcpu, port)?,
                    Pmu::Paravirt(_) => false,
                };
                if !was_ours && self.pmu.counts_instructions() {
                    let cpu = Cpu::read(vcpu, &self.board.memory)?;
                    if cpu.is_at_port_instruction() {
                        self.retire(cpu.ring());
                    }
                }
            }
            Cause::PmuRegister | Cause::Debug(_) | Cause::Other => {}
        }
        match &mut self.pmu {
            Pmu::Registers(_, trap) => {
                trap.maintain(vcpu, cause == Cause::PmuRegister, self.entered_at)
            }
            Pmu::Paravirt(_) => Ok(()),
        }
    }
}

/// For the vCPU's follower.
impl VcpuPmu<'_> {
    pub(crate) fn followed(&mut self) -> &mut dyn Followed {
        match &mut self.pmu {
            Pmu::Registers(vpmu, _) => vpmu,
            Pmu::Paravirt(paravirt) => paravirt,
        }
    }

    /// The rings that must be followed to be counted, and to be traced.
    pub(crate) fn followed_rings(&mut self) -> (Rings, Rings) {
        let counted = self.is_exact().then(|| self.followed().counted_rings());
        (counted.unwrap_or_default(), self.followed().traced_rings())
    }

    pub(crate) fn is_exact(&self) -> bool {
        self.shared.supply.kind() == SourceKind::Exact
    }

    pub(crate) fn only_steps(&self) -> bool {
        self.shared.only_steps
    }

    /// Counts an instruction that the VMM has carried out.
    pub(crate) fn retire(&mut self, ring: Rings) {
        self.pmu.retire(ring);
        self.was_credited = true;
    }

    /// Whether it has done that since the last call.
    pub(crate) fn take_credited(&mut self) -> bool {
        std::mem::take(&mut self.was_credited)
    }

    /// Whether it has raised an interrupt since the last call.
    pub(crate) fn take_interrupted(&mut self) -> bool {
        std::mem::take(&mut self.raised) > 0
    }

    /// At the #GP handler: returns whether the fault was an RDPMC, which is now done.
    pub(crate) fn serve_rdpmc(&mut self, cpu: &mut Cpu) -> bool {
        match &mut self.pmu {
            Pmu::Registers(vpmu, trap) => trap.serve_rdpmc(cpu, vpmu).is_some(),
            Pmu::Paravirt(_) => false,
        }
    }
}

fn activity(vcpu: &VcpuFd) -> Result<Activity> {
    if vcpu.get_mp_state().to("read a vCPU's run state")?.mp_state != KVM_MP_STATE_RUNNABLE {
        return Ok(Activity::Halted);
    }
    let sregs = vcpu.get_sregs().to("read a vCPU's registers")?;
    Ok(Activity::Running(Rings::of(sregs.ss.dpl)))
}
