//! Between two runs of a vCPU: carries out its orders, and takes the snapshots that are asked for.

use std::time::Duration;

use kvm_ioctls::VcpuFd;
use vpmu_guest::{Observer, Snapshot};
use vpmu_lease::Introspect;
use vpmu_source::{HostModule, SwitchRing};

use super::cpu::Cpu;
use super::orders::{Inbox, Order};
use super::stats::VcpuStats;
use super::{Board, kick};
use crate::error::{Context, Result};
use crate::feed::Outlet;
use crate::follow::Follower;
use crate::tenancy;

/// How soon a paused vCPU notices that its machine has ended.
const WHILE_PAUSED: Duration = Duration::from_millis(50);

pub(super) struct Attendant {
    inbox: Inbox,
    is_paused: bool,
    outlets: Vec<Outlet>,
    /// There while there are outlets.
    observer: Option<Observer>,
}

impl Attendant {
    /// Must be called on the vCPU's own thread.
    pub(super) fn new(inbox: Inbox) -> Self {
        inbox.open();
        Self {
            inbox,
            is_paused: false,
            outlets: Vec::new(),
            observer: None,
        }
    }

    pub(super) fn attend(
        &mut self,
        vcpu: &VcpuFd,
        board: &Board,
        follower: &mut Follower,
    ) -> Result<()> {
        if kick::is_snapshot_wanted() {
            let was_followed = follower.take_was_sampled();
            let snapshot = match &mut self.observer {
                Some(observer) => Some(Snapshot {
                    was_followed,
                    ..look(observer, vcpu, board)?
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
        while let Some(order) = self.inbox.take() {
            self.obey(order, vcpu, board, follower);
        }
        while self.is_paused && !board.ending.is_reached() {
            if let Some(order) = self.inbox.wait(WHILE_PAUSED) {
                self.obey(order, vcpu, board, follower);
            }
        }
        Ok(())
    }

    /// Whoever gave the order may have stopped waiting for the reply.
    fn obey(&mut self, order: Order, vcpu: &VcpuFd, board: &Board, follower: &mut Follower) {
        match order {
            Order::Pause => self.is_paused = true,
            Order::Resume => self.is_paused = false,
            Order::ReadState(reply) => {
                _ = reply.send(Cpu::read(vcpu, &board.memory).and_then(|cpu| cpu.state(vcpu)))
            }
            Order::ReadStats(reply) => _ = reply.send(VcpuStats::read(vcpu)),
            Order::RecordSwitches(reply) => {
                let ring = HostModule::open().and_then(SwitchRing::new);
                let _ = reply.send(ring.to("record switches with the host's module"));
            }
            Order::Attach(outlet, reply) => {
                self.observer.get_or_insert_with(|| outlet.observer());
                self.outlets.push(outlet);
                let _ = reply.send(Ok(()));
            }
            Order::Trace(tracer, reply) => {
                tracer
                    .into_iter()
                    .for_each(|tracer| follower.trace_for(tracer));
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
