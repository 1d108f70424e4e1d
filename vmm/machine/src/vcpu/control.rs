//! Between two runs of a vCPU: handles other threads' requests, and a profiler's signals.

use std::fs::File;
use std::sync::mpsc::Sender;
use std::time::Duration;

use vpmu_kvm::{kick, read_vcpu_state};
use vpmu_source::SwitchRing;

use super::Vcpu;
use crate::error::{Context, Result};
use crate::requests::{Inbox, VcpuRequest};
use crate::sampling::{GuestSampler, Subject};
use crate::stats::VcpuStats;

/// How soon a paused vCPU notices that its machine has ended.
const WHILE_PAUSED: Duration = Duration::from_millis(50);

pub(super) struct VcpuControl {
    inbox: Inbox,
    is_paused: bool,
    /// The guest has reset the machine from this vCPU.
    pub(super) awaits_reboot: bool,
    /// Whoever waits for the vCPU to come to rest.
    freezer: Option<Sender<Result<()>>>,
    is_frozen: bool,
    sampler: GuestSampler,
    schedstat: Option<File>,
}

impl VcpuControl {
    /// Must be called on the vCPU's own thread, before that is jailed.
    pub(super) fn new(inbox: Inbox) -> Self {
        inbox.open();
        Self {
            inbox,
            is_paused: false,
            awaits_reboot: false,
            freezer: None,
            is_frozen: false,
            sampler: GuestSampler::default(),
            schedstat: File::open("/proc/thread-self/schedstat").ok(),
        }
    }

    /// Whether the next run is only to finish what KVM has begun.
    pub(super) fn wants_rest(&self) -> bool {
        self.freezer.is_some()
    }

    /// Returns when the vCPU is to run, or the machine has ended.
    pub(super) fn between_runs(&mut self, vcpu: &mut Vcpu) -> Result<()> {
        let board = vcpu.board;
        if kick::is_sample_wanted() {
            self.sampler.answer(&Subject {
                was_followed: vcpu.pmu.take_was_sampled(),
                vcpu: &vcpu.fd,
                memory: &board.memory,
                is_linux: board.is_linux,
                depth: board.pmu.introspect(),
            })?;
        }
        loop {
            while let Some(request) = self.inbox.take() {
                self.handle(request, vcpu);
            }
            if let Some(freezer) = self.freezer.take_if(|_| vcpu.pmu.is_between_instructions()) {
                self.is_frozen = true;
                let _ = freezer.send(Ok(()));
            }
            let is_held = self.is_paused || self.is_frozen || self.awaits_reboot;
            if !is_held || self.wants_rest() || board.ending.is_reached() {
                return Ok(());
            }
            if let Some(request) = self.inbox.wait(WHILE_PAUSED) {
                self.handle(request, vcpu);
            }
        }
    }

    /// Whoever sent the request may have stopped waiting for the reply.
    fn handle(&mut self, request: VcpuRequest, vcpu: &mut Vcpu) {
        match request {
            VcpuRequest::Pause => self.is_paused = true,
            VcpuRequest::Resume => self.is_paused = false,
            VcpuRequest::Freeze(reply) => self.freezer = Some(reply),
            VcpuRequest::Thaw => {
                (self.freezer, self.is_frozen) = (None, false);
                // Tells the guest's watchdogs that it was stopped, if it has KVM's clock.
                let _ = vcpu.fd.kvmclock_ctrl();
            }
            VcpuRequest::Save(reply) => _ = reply.send(vcpu.save()),
            VcpuRequest::Reset(reply) => {
                // Profilers know the kernel that was.
                (self.sampler, self.awaits_reboot) = (GuestSampler::default(), false);
                let _ = reply.send(vcpu.reset());
            }
            VcpuRequest::ReadState(reply) => {
                let state = read_vcpu_state(&vcpu.fd, &vcpu.board.memory);
                let _ = reply.send(state.map_err(Into::into));
            }
            VcpuRequest::ReadStats(reply) => {
                _ = reply.send(VcpuStats::read(&vcpu.fd, self.schedstat.as_ref()))
            }
            VcpuRequest::ReadUsage(reply) => _ = reply.send(Ok(vcpu.pmu.usage())),
            VcpuRequest::RecordSwitches(module, reply) => {
                let _ = reply.send(
                    SwitchRing::new(module).context("record switches with the host's module"),
                );
            }
            VcpuRequest::Attach(outlet, reply) => {
                self.sampler.attach(outlet);
                let _ = reply.send(Ok(()));
            }
            VcpuRequest::Trace(tracer, reply) => {
                tracer
                    .into_iter()
                    .for_each(|tracer| vcpu.pmu.trace_into(tracer));
                let _ = reply.send(());
            }
            VcpuRequest::Detach(feed, reply) => {
                self.sampler.detach(feed);
                let _ = reply.send(Ok(()));
            }
        }
    }
}
