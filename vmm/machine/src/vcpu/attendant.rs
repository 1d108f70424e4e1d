//! Between two runs of a vCPU: carries out its orders, and takes the snapshots that are asked for.

use std::fs::File;
use std::sync::mpsc::Sender;
use std::time::Duration;

use kvm_ioctls::VcpuFd;
use vpmu_guest::{Observer, Snapshot};
use vpmu_lease::Introspect;
use vpmu_source::SwitchRing;

use super::cpu::Cpu;
use super::orders::{Inbox, Order};
use super::stats::VcpuStats;
use super::{Board, Vcpu, kick};
use crate::error::{Context, Result};
use crate::feed::Outlet;
use crate::tenancy;

/// How soon a paused vCPU notices that its machine has ended.
const WHILE_PAUSED: Duration = Duration::from_millis(50);

pub(super) struct Attendant {
    inbox: Inbox,
    is_paused: bool,
    /// The guest has reset the machine from this vCPU.
    pub(super) awaits_reboot: bool,
    /// Whoever waits for the vCPU to come to rest.
    freezer: Option<Sender<Result<()>>>,
    is_frozen: bool,
    outlets: Vec<Outlet>,
    /// There while there are outlets.
    observer: Option<Observer>,
    schedstat: Option<File>,
}

impl Attendant {
    /// Must be called on the vCPU's own thread, before that is jailed.
    pub(super) fn new(inbox: Inbox) -> Self {
        inbox.open();
        Self {
            inbox,
            is_paused: false,
            awaits_reboot: false,
            freezer: None,
            is_frozen: false,
            outlets: Vec::new(),
            observer: None,
            schedstat: File::open("/proc/thread-self/schedstat").ok(),
        }
    }

    /// Whether the next run is only to finish what KVM has begun.
    pub(super) fn wants_rest(&self) -> bool {
        self.freezer.is_some()
    }

    /// Returns when the vCPU is to run, or the machine has ended.
    pub(super) fn attend(&mut self, vcpu: &mut Vcpu) -> Result<()> {
        let board = vcpu.board;
        if kick::is_snapshot_wanted() {
            let was_followed = vcpu.follower.take_was_sampled();
            let snapshot = match &mut self.observer {
                Some(observer) => Some(Snapshot {
                    was_followed,
                    ..look(observer, &vcpu.fd, board)?
                }),
                None => None,
            };
            // It also answers those who asked meanwhile, or its own cost could call for the next.
            kick::forget_snapshot();
            if let (Some(snapshot), Some((last, others))) =
                (snapshot, self.outlets.split_last_mut())
            {
                let now = vpmu_capture::now();
                others
                    .iter_mut()
                    .for_each(|outlet| outlet.offer(snapshot.clone(), now));
                last.offer(snapshot, now);
            }
        }
        loop {
            while let Some(order) = self.inbox.take() {
                self.obey(order, vcpu);
            }
            if let Some(freezer) = self.freezer.take_if(|_| vcpu.is_at_rest) {
                self.is_frozen = true;
                let _ = freezer.send(Ok(()));
            }
            let is_held = self.is_paused || self.is_frozen || self.awaits_reboot;
            if !is_held || self.wants_rest() || board.ending.is_reached() {
                return Ok(());
            }
            if let Some(order) = self.inbox.wait(WHILE_PAUSED) {
                self.obey(order, vcpu);
            }
        }
    }

    /// Whoever gave the order may have stopped waiting for the reply.
    // Saving takes 5 KiB of stack, which in the frame of `attend` would cut a host's samples short.
    #[inline(never)]
    fn obey(&mut self, order: Order, vcpu: &mut Vcpu) {
        match order {
            Order::Pause => self.is_paused = true,
            Order::Resume => self.is_paused = false,
            Order::Freeze(reply) => self.freezer = Some(reply),
            Order::Thaw => {
                (self.freezer, self.is_frozen) = (None, false);
                // Tells the guest's watchdogs that it was stopped, if it has KVM's clock.
                let _ = vcpu.fd.kvmclock_ctrl();
            }
            Order::Save(reply) => _ = reply.send(vcpu.save()),
            Order::Reset(reply) => {
                // Profilers know the kernel that was.
                self.outlets.clear();
                (self.observer, self.awaits_reboot) = (None, false);
                let _ = reply.send(vcpu.reset());
            }
            Order::ReadState(reply) => {
                let cpu = Cpu::read(&vcpu.fd, &vcpu.board.memory);
                let _ = reply.send(cpu.and_then(|cpu| cpu.state(&vcpu.fd)));
            }
            Order::ReadStats(reply) => {
                _ = reply.send(VcpuStats::read(&vcpu.fd, self.schedstat.as_ref()))
            }
            Order::RecordSwitches(module, reply) => {
                let _ = reply
                    .send(SwitchRing::new(module).to("record switches with the host's module"));
            }
            Order::Attach(outlet, reply) => {
                self.observer.get_or_insert_with(|| outlet.observer());
                self.outlets.push(outlet);
                let _ = reply.send(Ok(()));
            }
            Order::Trace(tracer, reply) => {
                tracer
                    .into_iter()
                    .for_each(|tracer| vcpu.follower.trace_for(tracer));
                let _ = reply.send(());
            }
            Order::Detach(feed, reply) => {
                self.outlets.retain(|outlet| outlet.feed() != feed);
                self.observer.take_if(|_| self.outlets.is_empty());
                let _ = reply.send(Ok(()));
            }
        }
    }
}

/// As much of a snapshot as the tenant's quota lets the host have.
fn look(observer: &mut Observer, vcpu: &VcpuFd, board: &Board) -> Result<Snapshot> {
    let state = Cpu::read(vcpu, &board.memory)?.state(vcpu)?;
    let nothing = Snapshot {
        in_kernel: state.in_kernel,
        ..Snapshot::default()
    };
    Ok(match tenancy::introspect(board.tenancy.as_ref()) {
        Introspect::Full => observer.snapshot(&board.memory, &state),
        Introspect::Kernel if state.in_kernel => {
            let Snapshot { kernel, stack, .. } = observer.snapshot(&board.memory, &state);
            // Linux's is the stack of the process that made the call.
            let stack = stack.filter(|_| !board.is_linux);
            Snapshot {
                kernel,
                stack,
                ..nothing
            }
        }
        Introspect::Kernel | Introspect::None => nothing,
    })
}
