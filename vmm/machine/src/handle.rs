//! What other threads can do to a running machine.

use std::io::Write;
use std::sync::{Arc, Mutex, Weak};

use vpmu_capture::SwitchMeter;
use vpmu_lease::Introspect;
use vpmu_lease::protocol::NoticeKind;
use vpmu_source::HostModule;

use crate::board::Board;
use crate::config::Exit;
use crate::devices::lock;
use crate::devices::platform::POWER_BUTTON_IRQ;
use crate::ending::Ending;
use crate::error::{Context, Error, Result};
use crate::feed::{Feed, Feeds};
use crate::follow::{LastBranch, Trace, Traces};
use crate::patch::Hooks;
use crate::tenancy::{self, LeaseStatus, Tenancy};
use crate::vcpu::orders::{Mailbox, Order};
use crate::vcpu::stats::VcpuStats;
use crate::vpmu::{self, Native, VpmuStatus};
use crate::{memory, snapshot};

/// Watches and stops a machine from any thread. It stays valid after the machine's end.
#[derive(Clone)]
pub struct Handle {
    pub(crate) ending: Arc<Ending>,
    pub(crate) vpmu: Option<Arc<vpmu::Shared>>,
    pub(crate) native: Option<Arc<Native>>,
    pub(crate) vcpus: Vec<Mailbox>,
    pub(crate) board: Weak<Board>,
    /// Held while the vCPUs are frozen.
    pub(crate) freezer: Arc<Mutex<()>>,
    pub(crate) feeds: Arc<Feeds>,
    pub(crate) traces: Arc<Traces>,
    pub(crate) hooks: Arc<Hooks>,
    pub(crate) tenancy: Option<Tenancy>,
    pub(crate) is_linux: bool,
}

impl Handle {
    /// Ends the machine at once, as pulling its plug would.
    pub fn stop(&self) {
        self.ending.reach(Ok(Exit::Stopped));
    }

    /// Asks the guest to shut down, through ACPI. It need not obey.
    pub fn press_power_button(&self) -> Result<()> {
        let board = self.board()?;
        let set = |level| board.vm.set_irq_line(POWER_BUTTON_IRQ, level);
        set(true)
            .and_then(|()| set(false))
            .to("press the power button")
    }

    /// Boots the guest again, in a machine that has [`on_reset`](crate::Config::on_reset).
    /// That ends its traces, and the feeds of its profilers.
    pub fn reboot(&self) -> Result<()> {
        self.while_frozen(|board| {
            let power_on = board.power_on()?;
            self.vcpus
                .iter()
                .try_for_each(|vcpu| vcpu.ask(Order::Reset))?;
            power_on.chipset.restore(&board.vm)?;
            board.bus.restore(&power_on.bus)?;
            board.hooks.restore(&[]);
            board.feeds.forget_guest();
            board.traces.forget_guest();
            memory::wipe(&board.memory)?;
            board.boot.load(&board.memory, self.vcpus.len() as u8)?;
            Ok(())
        })
    }

    /// Whether the machine is of a kind that has snapshots.
    pub fn may_snapshot(&self) -> Result<()> {
        match self.board()?.is_tied_to_host {
            true => Err(snapshot::Error::Shares.into()),
            false => Ok(()),
        }
    }

    /// Sends a snapshot, for [`snapshot::receive`]. The guest stands still until `finally` returns,
    /// so if that stops the machine, its disks need no copies.
    pub fn snapshot<W: Write>(
        &self,
        to: &mut W,
        copies_disks: bool,
        finally: impl FnOnce(&mut W),
    ) -> Result<()> {
        self.may_snapshot()?;
        self.while_frozen(|board| snapshot::send(self, board, to, copies_disks, finally))
    }

    fn board(&self) -> Result<Arc<Board>> {
        self.board.upgrade().ok_or(Error::Unresponsive)
    }

    fn while_frozen(&self, work: impl FnOnce(&Board) -> Result<()>) -> Result<()> {
        let (board, _alone) = (self.board()?, lock(&self.freezer));
        let answers = Vec::from_iter(self.vcpus.iter().map(|vcpu| vcpu.request(Order::Freeze)));
        let outcome = answers
            .into_iter()
            .try_for_each(|answer| answer())
            .and_then(|()| work(&board));
        self.vcpus.iter().for_each(|vcpu| vcpu.send(Order::Thaw));
        outcome
    }

    /// Keeps the vCPUs out of the guest. Before [`crate::Machine::run`], from its first instruction.
    pub fn pause(&self) {
        self.vcpus.iter().for_each(|vcpu| vcpu.send(Order::Pause));
    }

    /// Undoes [`pause`](Self::pause).
    pub fn resume(&self) {
        self.vcpus.iter().for_each(|vcpu| vcpu.send(Order::Resume));
    }

    /// Stops each vCPU in turn, for as long as it takes to read its statistics.
    pub fn vcpu_stats(&self) -> Result<Vec<VcpuStats>> {
        self.vcpus
            .iter()
            .map(|vcpu| vcpu.ask(Order::ReadStats))
            .collect()
    }

    /// Has the host's module record each vCPU's switches, for as long as its meter lives.
    pub fn switches(&self) -> Result<Vec<SwitchMeter>> {
        let meter = |vcpu: &Mailbox| {
            let module = HostModule::open().to("record switches with the host's module")?;
            vcpu.ask(|reply| Order::RecordSwitches(module, reply))
                .map(SwitchMeter::new)
        };
        self.vcpus.iter().map(meter).collect()
    }

    /// Stops each vCPU in turn, to attach a profiler's feed to it.
    pub fn feed(&self) -> Result<Feed> {
        let memory = self.board()?.memory.clone();
        self.feeds.open(&self.vcpus, &memory, self.tenancy.clone())
    }

    /// Follows every vCPU, or only the user mode of one process, and gives their branches.
    pub fn trace(&self, pid: Option<u32>) -> Result<Trace> {
        self.may_trace()?;
        let memory = self.board()?.memory.clone();
        let linux = self.is_linux.then(|| self.feeds.inspector());
        self.traces.open(&self.vcpus, memory, linux, pid)
    }

    /// Whether the tenant's quota lets the host trace the guest. That can change during a trace.
    pub fn may_trace(&self) -> Result<()> {
        match tenancy::introspect(self.tenancy.as_ref()) {
            Introspect::Full => Ok(()),
            depth => Err(Error::Private(depth)),
        }
    }

    /// Puts a look into the guest, or its refusal, in the broker's audit log.
    pub fn audit(&self, kind: NoticeKind, detail: String) {
        match (&self.tenancy, kind) {
            (Some(tenancy), NoticeKind::Denied) => tenancy.refuse_profiler(detail),
            (Some(tenancy), kind) => tenancy.lease.notice(kind, detail),
            (None, _) => {}
        }
    }

    /// The state of its lease.
    pub fn lease(&self) -> Option<LeaseStatus> {
        self.tenancy.as_ref().map(Tenancy::status)
    }

    /// Each vCPU's last branches, once a machine has ended during a trace of the host's or its own.
    pub fn last_branches(&self) -> Vec<LastBranch> {
        let mut branches = lock(&self.traces.last_branches).clone();
        branches.sort_by_key(|last| last.vcpu);
        branches
    }

    /// How the vPMU has fared so far.
    pub fn vpmu(&self) -> Option<VpmuStatus> {
        let ours = self.vpmu.as_ref().map(|vpmu| vpmu.status());
        ours.or_else(|| self.native.as_ref().map(|native| native.status()))
    }

    /// Whether RDPMC works in the guest's user mode. That is known once its PMU driver is up.
    pub fn serves_user_rdpmc(&self) -> bool {
        // While a handler is being stepped, other vCPUs' faults are not caught.
        let is_hooked = self
            .hooks
            .for_rdpmc()
            .is_some_and(|hook| hook.prologue().is_some());
        self.native.is_some()
            || is_hooked && self.vpmu.as_ref().is_some_and(|vpmu| !vpmu.misses_rdpmc)
    }
}
