//! Between two runs of a vCPU: carries out its orders, and takes the snapshots that are asked for.

use std::time::Duration;

use kvm_ioctls::VcpuFd;
use vpmu_guest::{Observer, Registers, VcpuState};

use super::orders::{Inbox, Order};
use super::stats::VcpuStats;
use super::{Board, get_msr, kick};
use crate::error::{Context, Result};
use crate::feed::Outlet;

const MSR_KERNEL_GS_BASE: u32 = 0xc000_0102;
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

    pub(super) fn attend(&mut self, vcpu: &VcpuFd, board: &Board) -> Result<()> {
        if kick::is_snapshot_wanted() {
            let snapshot = match &mut self.observer {
                Some(observer) => Some(observer.snapshot(&board.memory, &read_state(vcpu)?)),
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
            self.obey(order, vcpu);
        }
        while self.is_paused && !board.ending.is_reached() {
            if let Some(order) = self.inbox.wait(WHILE_PAUSED) {
                self.obey(order, vcpu);
            }
        }
        Ok(())
    }

    /// Whoever gave the order may have stopped waiting for the reply.
    fn obey(&mut self, order: Order, vcpu: &VcpuFd) {
        match order {
            Order::Pause => self.is_paused = true,
            Order::Resume => self.is_paused = false,
            Order::ReadState(reply) => _ = reply.send(read_state(vcpu)),
            Order::ReadStats(reply) => _ = reply.send(VcpuStats::read(vcpu)),
            Order::Attach(outlet, reply) => {
                self.observer.get_or_insert_with(|| outlet.observer());
                self.outlets.push(outlet);
                let _ = reply.send(Ok(()));
            }
            Order::Detach(feed, reply) => {
                self.outlets.retain(|outlet| outlet.feed() != feed);
                self.observer.take_if(|_| self.outlets.is_empty());
                let _ = reply.send(Ok(()));
            }
        }
    }
}

fn read_state(vcpu: &VcpuFd) -> Result<VcpuState> {
    let regs = vcpu.get_regs().to("read a vCPU's registers")?;
    let sregs = vcpu.get_sregs().to("read a vCPU's registers")?;
    let paging = super::segment::paging(&sregs);
    let is_64_bit = paging.is_long_mode() && sregs.cs.l == 1;
    let in_kernel = sregs.ss.dpl == 0;
    let linear = |base: u64, offset: u64| match is_64_bit {
        true => offset,
        false => base.wrapping_add(offset) & u64::from(u32::MAX),
    };
    Ok(VcpuState {
        registers: Registers {
            ip: linear(sregs.cs.base, regs.rip),
            sp: linear(sregs.ss.base, regs.rsp),
            bp: linear(sregs.ss.base, regs.rbp),
            dx: regs.rdx,
            di: regs.rdi,
            r10: regs.r10,
            r13: regs.r13,
        },
        // Entry code runs for a while before it swaps the kernel's base in.
        kernel_gs_base: match in_kernel && (sregs.gs.base as i64) < 0 {
            true => sregs.gs.base,
            false => get_msr(vcpu, MSR_KERNEL_GS_BASE)?,
        },
        idt: sregs.idt.base,
        paging,
        in_kernel,
        is_64_bit,
    })
}
