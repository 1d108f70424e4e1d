//! Drives one vCPU's engine: its MSR accesses, PMIs, timers, losses and lease.

use std::sync::atomic::Ordering;
use std::time::Instant;

use vm_memory::GuestMemoryMmap;
use vpmu_core::{AfterRun, Allowance, BranchFilter, BranchStack, Fault, Loss, LossKind, Rings};
use vpmu_lease::protocol::NoticeKind;
use vpmu_source::WakeTimer;

use crate::backend::likely_events;
use crate::cpu::Cpu;
use crate::emulated::EmulatedPmu;
use crate::engine::{Engine, Saved};
use crate::error::{Context, Error, Result};
use crate::fast_path::FastPath;
use crate::kick::KICK;
use crate::lease::{VcpuLease, VmLease};
use crate::losses::{Kind, VcpuUsage};
use crate::options::{OnLoss, SourceKind};
use crate::pmi::PmiSink;
use crate::vcpu::{Vcpu, Vm};

/// What [`Driver::before_entry`] has done.
#[derive(Default)]
pub(crate) struct Prepared {
    pub(crate) has_sent_pmi: bool,
    /// That PMI is an NMI, which the caller has yet to send.
    pub(crate) owes_nmi: bool,
    /// There has been a loss, under `on-loss=fail`.
    pub(crate) must_stop: bool,
}

pub(crate) struct Driver<'a> {
    pub(crate) engine: Box<dyn Engine + 'a>,
    shared: &'a EmulatedPmu,
    vm: &'a dyn Vm,
    timer: WakeTimer,
    lease: Option<VcpuLease<'a>>,
    fast_path: Option<FastPath>,
    /// Whether an access has come to us. The module gets none before, since RDPMC's hook waits for it.
    is_in_use: bool,
    /// Whether the guest has touched its PMU in the last run.
    pub(crate) was_touched: bool,
    /// Whether the source timed the last run, and so wants to know how it ended.
    wants_ring: bool,
    has_lbr: bool,
    has_lost: bool,
    was_credited: bool,
    pub(crate) entered_at: Instant,
}

impl<'a> Driver<'a> {
    /// Must be called on the vCPU's own thread.
    pub(crate) fn new(
        shared: &'a EmulatedPmu,
        lease: Option<&'a VmLease>,
        (id, vcpu): (u16, &dyn Vcpu),
        vm: &'a dyn Vm,
        memory: &'a GuestMemoryMmap,
    ) -> Result<Self> {
        let (source, mut fast_path) =
            (shared.backend).open(vcpu, lease.map(|it| &it.lease), shared.has_fast_path)?;
        let mut engine = shared.shape.engine(source, memory);
        if let Some(path) = &mut fast_path {
            engine.write_rules(&mut path.plan, shared.is_linux);
        }
        Ok(Self {
            engine,
            fast_path,
            is_in_use: false,
            was_touched: false,
            timer: WakeTimer::new(KICK).context("create the vPMU's timer")?,
            lease: lease.map(|lease| VcpuLease::new(lease, id)),
            wants_ring: false,
            has_lbr: shared.shape.has_lbr(),
            has_lost: false,
            was_credited: false,
            entered_at: Instant::now(),
            shared,
            vm,
        })
    }

    pub(crate) fn restore(&mut self, saved: &Saved) -> Result<()> {
        let now = Instant::now();
        self.is_in_use = false;
        self.follow_lease(now);
        self.engine.restore(saved, now).or(Err(Error::BadState))
    }

    #[inline]
    fn follow_lease(&mut self, now: Instant) {
        if let Some(allowance) = self.lease.as_mut().and_then(|it| it.new_allowance(now)) {
            self.allow(allowance, now);
        }
    }

    #[cold]
    fn allow(&mut self, mut allowance: Allowance, now: Instant) {
        if self.shared.backend.kind() != SourceKind::Hardware {
            allowance.meters = u8::MAX;
        }
        self.engine
            .source()
            .expect_events(&likely_events(&allowance));
        self.engine.set_allowance(allowance, now);
    }

    /// Sends the PMI if one is due, reports losses and usage, and sets the timers.
    #[inline]
    pub(crate) fn before_entry(&mut self, vcpu: &dyn Vcpu) -> Result<Prepared> {
        let now = Instant::now();
        self.entered_at = now;
        self.follow_lease(now);
        let (shared, lease, has_lost) = (self.shared, self.lease.as_ref(), &mut self.has_lost);
        let mut pmi = PmiSink {
            vm: self.vm,
            uses_lvtpc: shared.layout().is_some(),
            delivered: 0,
            vcpu,
        };
        let mut report = |loss| {
            report(shared, lease, loss);
            *has_lost = true;
        };
        let deadline = self.engine.before_entry(now, &mut pmi, &mut report)?;
        for (total, more) in [
            (&shared.interrupts, pmi.delivered),
            (&shared.dropped_branches, self.engine.take_dropped()),
        ] {
            // An unconditional add would bounce the cache line between vCPUs.
            if more > 0 {
                total.fetch_add(more, Ordering::Relaxed);
            }
        }
        let lease_is_due = lease.and_then(|lease| {
            lease.record_usage(self.engine.consumption(), pmi.delivered);
            lease.due
        });
        if let Some(deadline) = deadline.into_iter().chain(lease_is_due).min() {
            (self.timer.wake_by(deadline, now)).context("set the vPMU's timer")?;
        }
        (self.engine.source().before_run()).context("set the source's timer")?;
        Ok(Prepared {
            has_sent_pmi: pmi.delivered > 0,
            owes_nmi: pmi.delivered > 0 && !pmi.uses_lvtpc,
            must_stop: std::mem::take(&mut self.has_lost) && shared.on_loss == OnLoss::Fail,
        })
    }

    /// Lets the host's module serve the coming run. Only [`Self::after_run`] may follow.
    #[inline]
    pub(crate) fn hand_over(&mut self) {
        if let Some(path) = self.fast_path.as_mut().filter(|_| self.is_in_use) {
            self.engine.hand_over(path, self.entered_at);
        }
    }

    /// Takes the PMU back from the host's module, if that has it.
    #[inline]
    pub(crate) fn take_back(&mut self) {
        let Some(path) = (self.fast_path.as_mut()).filter(|it| it.planner.is_handed_over()) else {
            return;
        };
        let served = self.engine.take_back(path);
        self.was_touched = served.accesses > 0;
        if served.interrupts > 0 {
            (self.shared.interrupts).fetch_add(served.interrupts, Ordering::Relaxed);
            if let Some(lease) = &self.lease {
                lease.record_usage(self.engine.consumption(), served.interrupts);
            }
        }
    }

    /// Call as soon as `KVM_RUN` has returned.
    #[inline]
    pub(crate) fn after_run(&mut self) {
        self.was_touched = false;
        self.take_back();
        let need = self.engine.source().after_run();
        self.wants_ring = need == AfterRun::WantsRing;
        if need == AfterRun::Poll {
            self.engine.poll();
        }
    }

    /// `is_rdpmc` if this RDMSR is a rewritten RDPMC.
    pub(crate) fn read_msr(&mut self, msr: u32, is_rdpmc: bool) -> Result<u64, Fault> {
        (self.is_in_use, self.was_touched) = (true, true);
        let value = match is_rdpmc {
            true => self.engine.rdpmc(msr),
            false => self.engine.read_msr(msr),
        };
        value.inspect(|_| self.retire(Rings::KERNEL))
    }

    pub(crate) fn write_msr(&mut self, msr: u32, value: u64) -> Result<(), Fault> {
        (self.is_in_use, self.was_touched) = (true, true);
        let outcome = self.engine.write_msr(msr, value);
        match outcome {
            Ok(()) => self.retire(Rings::KERNEL),
            // Linux logs one such fault and goes on, so its user would see only zeros.
            Err(Fault) if self.engine.is_start(msr, value) => {
                self.shared.losses.record(Kind::Refused, None);
                self.has_lost = true;
            }
            Err(Fault) => {}
        }
        outcome
    }

    /// A signal has ended the run: from a counter's overflow, a timer, or another thread.
    pub(crate) fn after_kick(&mut self, vcpu: &dyn Vcpu) -> Result<()> {
        if self.wants_ring {
            let ring = match vcpu.is_runnable()? {
                true => Some(Rings::of(vcpu.sregs()?.ss.dpl)),
                false => None,
            };
            self.engine.source().observe_ring(ring);
        }
        self.engine.poll();
        Ok(())
    }

    /// The VMM has carried out an IN or an OUT, which the hardware so never saw retire.
    pub(crate) fn after_port_io(
        &mut self,
        vcpu: &dyn Vcpu,
        memory: &GuestMemoryMmap,
    ) -> Result<()> {
        if self.engine.counts_instructions() {
            let cpu = Cpu::read(vcpu, memory)?;
            if cpu.is_at_port_instruction() {
                self.retire(cpu.ring());
            }
        }
        Ok(())
    }

    /// The rings that must be followed to be counted, and to be traced.
    #[inline]
    pub(crate) fn followed_rings(&self) -> (Rings, Rings) {
        let counted = self.is_exact().then(|| self.engine.counted_rings());
        (counted.unwrap_or_default(), self.engine.traced_rings())
    }

    /// Whether [`Self::after_kick`] may have changed the vCPU: reading its run state accepts an INIT.
    pub(crate) fn has_read_run_state(&self) -> bool {
        self.wants_ring
    }

    pub(crate) fn usage(&self) -> VcpuUsage {
        VcpuUsage {
            counter_time: self.engine.consumption().counter_time,
            present_losses: self.shared.losses.present(&self.engine.standing_losses()),
        }
    }

    pub(crate) fn has_lbr(&self) -> bool {
        self.has_lbr
    }

    /// The branch stack that a PMI is waiting for, and its filter.
    #[inline]
    pub(crate) fn awaited_stack(&mut self) -> Option<(&mut BranchStack, BranchFilter)> {
        let stack = self.has_lbr.then(|| self.engine.branch_stack())??;
        stack.filter().map(|filter| (stack, filter))
    }

    pub(crate) fn is_exact(&self) -> bool {
        self.shared.backend.kind() == SourceKind::Exact
    }

    pub(crate) fn only_steps(&self) -> bool {
        self.shared.only_steps
    }

    /// Counts an instruction that the VMM has carried out.
    pub(crate) fn retire(&mut self, ring: Rings) {
        self.engine.retire(ring);
        self.was_credited = true;
    }

    /// Whether it has done that since the last call.
    pub(crate) fn take_credited(&mut self) -> bool {
        std::mem::take(&mut self.was_credited)
    }
}

#[cold]
fn report(shared: &EmulatedPmu, lease: Option<&VcpuLease>, Loss { kind, event }: Loss) {
    shared.losses.record(Kind::Core(kind), event);
    if let (Some(vcpu), LossKind::Denied | LossKind::OverQuota | LossKind::TraceDenied) =
        (lease, kind)
    {
        let message = shared.losses.message(Kind::Core(kind), event);
        vcpu.lease.notice(NoticeKind::Denied, message);
    }
}
