//! What other threads can do to a running machine.

use std::io::Write;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use vpmu_kvm::{LastBranch, LeaseStatus, VcpuUsage, VmPmu, VpmuStatus};
use vpmu_lease::Introspect;
use vpmu_lease::protocol::NoticeKind;
use vpmu_source::{HostModule, SwitchCounter};

use crate::board::Board;
use crate::count::Counter;
use crate::devices::platform::POWER_BUTTON_IRQ;
use crate::devices::virtio::{Traffic, TrafficCounter};
use crate::ending::{Ending, Exit};
use crate::error::{Context, Error, Result};
use crate::feed::{Feed, Feeds, GuestFiles};
use crate::requests::{Mailbox, VcpuRequest};
use crate::stats::VcpuStats;
use crate::sync::lock;
use crate::trace::{Trace, Traces};
use crate::{memory, snapshot};

/// Watches and stops a machine from any thread. It stays valid after the machine's end.
#[derive(Clone)]
pub struct Handle {
    pub(crate) ending: Arc<Ending>,
    pub(crate) pmu: Arc<VmPmu>,
    pub(crate) vcpus: Vec<Mailbox>,
    pub(crate) board: Weak<Board>,
    /// Held while the vCPUs are frozen.
    pub(crate) freezer: Arc<Mutex<()>>,
    pub(crate) feeds: Arc<Feeds>,
    pub(crate) traces: Arc<Traces>,
    pub(crate) is_paused: Arc<Mutex<bool>>,
    pub(crate) disks: Vec<Arc<TrafficCounter>>,
    pub(crate) nets: Vec<Arc<TrafficCounter>>,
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
            .context("press the power button")
    }

    /// Boots the guest again, in a machine that has [`on_reset`](crate::Config::on_reset).
    /// That ends its traces, and the feeds of its profilers.
    pub fn reboot(&self) -> Result<()> {
        self.while_frozen(|board| {
            let power_on = board.power_on()?;
            self.vcpus
                .iter()
                .try_for_each(|vcpu| vcpu.ask(VcpuRequest::Reset))?;
            power_on.chipset.restore(&board.vm, Duration::ZERO)?;
            board.bus.restore(&power_on.bus)?;
            board.pmu.reset();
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
        self.while_frozen(|board| snapshot::send(&self.vcpus, board, to, copies_disks, finally))
    }

    fn board(&self) -> Result<Arc<Board>> {
        self.board.upgrade().ok_or(Error::Unresponsive)
    }

    fn while_frozen(&self, work: impl FnOnce(&Board) -> Result<()>) -> Result<()> {
        let (board, _alone) = (self.board()?, lock(&self.freezer));
        let answers = Vec::from_iter(
            self.vcpus
                .iter()
                .map(|vcpu| vcpu.request(VcpuRequest::Freeze)),
        );
        let outcome = answers
            .into_iter()
            .try_for_each(|answer| answer())
            .and_then(|()| work(&board));
        self.vcpus
            .iter()
            .for_each(|vcpu| vcpu.send(VcpuRequest::Thaw));
        outcome
    }

    /// Keeps the vCPUs out of the guest. Before [`crate::Machine::run`], from its first instruction.
    pub fn pause(&self) {
        self.set_paused(true);
    }

    /// The same for a running machine. It returns once every vCPU stands between two instructions.
    pub fn pause_and_wait(&self) -> Result<()> {
        self.pause();
        self.while_frozen(|_| Ok(()))
    }

    /// Undoes [`pause`](Self::pause).
    pub fn resume(&self) {
        self.set_paused(false);
    }

    /// Whether it has been paused, and not resumed.
    pub fn is_paused(&self) -> bool {
        *lock(&self.is_paused)
    }

    fn set_paused(&self, wanted: bool) {
        // Held meanwhile, so that all vCPUs get two callers' requests in the same order.
        let mut is_paused = lock(&self.is_paused);
        if std::mem::replace(&mut *is_paused, wanted) != wanted {
            for vcpu in &self.vcpus {
                vcpu.send(match wanted {
                    true => VcpuRequest::Pause,
                    false => VcpuRequest::Resume,
                });
            }
        }
    }

    /// Types on the serial port. It returns `false` if the guest has stopped taking input.
    pub fn type_on_console(&self, bytes: &[u8]) -> bool {
        let serial = self.board().map(|board| board.bus.serial.clone());
        serial.is_ok_and(|serial| serial.type_in(bytes, self.is_linux))
    }

    /// What each disk has moved, but for the machine's [own](crate::Disk::built_in).
    pub fn disk_traffic(&self) -> Vec<Traffic> {
        self.disks.iter().map(|disk| disk.read()).collect()
    }

    /// What each network card has moved.
    pub fn network_traffic(&self) -> Vec<Traffic> {
        self.nets.iter().map(|net| net.read()).collect()
    }

    /// Stops each vCPU in turn, to ask its vPMU. It is empty unless tallyvm emulates that.
    pub fn vpmu_usage(&self) -> Result<Vec<VcpuUsage>> {
        let usage = |vcpu: &Mailbox| vcpu.ask(VcpuRequest::ReadUsage).transpose();
        self.vcpus.iter().filter_map(usage).collect()
    }

    /// Stops each vCPU in turn, for as long as it takes to read its statistics.
    pub fn vcpu_stats(&self) -> Result<Vec<VcpuStats>> {
        self.vcpus
            .iter()
            .map(|vcpu| vcpu.ask(VcpuRequest::ReadStats))
            .collect()
    }

    /// Has the host's module record each vCPU's switches, for as long as its counter lives.
    pub fn switches(&self) -> Result<Vec<SwitchCounter>> {
        let counter = |vcpu: &Mailbox| {
            let module = HostModule::open().context("record switches with the host's module")?;
            vcpu.ask(|reply| VcpuRequest::RecordSwitches(module, reply))
                .map(SwitchCounter::new)
        };
        self.vcpus.iter().map(counter).collect()
    }

    /// Stops each vCPU in turn, to attach a profiler's feed to it.
    pub fn feed(&self) -> Result<Feed> {
        let memory = self.board()?.memory.clone();
        self.feeds.open(&self.vcpus, &memory, self.pmu.clone())
    }

    /// Lets the profiler that has a [feed](Self::feed) read the guest's files, as far as the quota allows.
    pub fn files(&self) -> GuestFiles {
        GuestFiles {
            board: self.board.clone(),
            inspector: self.pmu.inspector(),
        }
    }

    /// Follows every vCPU, or only the user mode of one process, and gives their branches.
    pub fn trace(&self, pid: Option<u32>) -> Result<Trace> {
        self.may_trace()?;
        let memory = self.board()?.memory.clone();
        let linux = self.is_linux.then(|| self.pmu.inspector());
        self.traces.open(&self.vcpus, memory, linux, pid)
    }

    /// Counts what a Linux guest's programs run, `with_paths` between their branches too.
    /// That excludes a trace.
    pub fn count(&self, with_paths: bool) -> Result<Counter> {
        self.may_trace()?;
        let linux = self.is_linux.then(|| self.pmu.inspector());
        let board = self.board()?;
        let claim = (self.traces).claim(&self.vcpus, &board.memory, linux, true)?;
        Counter::start(&self.vcpus, claim, board.cpuid.clone(), with_paths)
    }

    /// Whether the tenant's quota lets the host trace the guest. That can change during a trace.
    pub fn may_trace(&self) -> Result<()> {
        match self.pmu.introspect() {
            Introspect::Full => Ok(()),
            depth => Err(Error::Private(depth)),
        }
    }

    /// Puts a look into the guest, or its refusal, in the broker's audit log.
    pub fn audit(&self, kind: NoticeKind, detail: String) {
        self.pmu.audit(kind, detail);
    }

    /// The state of its lease.
    pub fn lease(&self) -> Option<LeaseStatus> {
        self.pmu.lease()
    }

    /// Each vCPU's last branches, once a machine has ended during a trace of the host's or its own.
    pub fn last_branches(&self) -> Vec<LastBranch> {
        self.pmu.last_branches()
    }

    /// The vPMU's counts of interrupts and losses so far.
    pub fn vpmu(&self) -> Option<VpmuStatus> {
        self.pmu.status()
    }

    /// Whether RDPMC works in the guest's user mode. That is known once its PMU driver is up.
    pub fn serves_user_rdpmc(&self) -> bool {
        self.pmu.serves_user_rdpmc()
    }
}
