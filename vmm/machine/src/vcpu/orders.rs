//! What other threads ask of a vCPU. Its own thread does it, while the guest is not running.

use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use nix::unistd::{Pid, gettid};
use vpmu_guest::VcpuState;
use vpmu_source::{HostModule, SwitchRing};

use super::kick;
use super::stats::VcpuStats;
use crate::error::{Error, Result};
use crate::feed::Outlet;
use crate::follow::Tracer;
use crate::snapshot::SavedVcpu;

/// A vCPU takes an order at once, unless its thread is stuck on a console that nobody reads.
const PATIENCE: Duration = Duration::from_secs(20);

pub(crate) enum Order {
    /// Stay out of the guest, but go on taking orders.
    Pause,
    Resume,
    /// The same, once the vCPU is between two instructions. It is independent of a pause.
    Freeze(Sender<Result<()>>),
    Thaw,
    /// For a frozen vCPU, as is the next.
    Save(Sender<Result<SavedVcpu>>),
    /// Be as at power-on.
    Reset(Sender<Result<()>>),
    ReadState(Sender<Result<VcpuState>>),
    ReadStats(Sender<Result<VcpuStats>>),
    /// Have the host's module record this vCPU's switches.
    RecordSwitches(HostModule, Sender<Result<SwitchRing>>),
    /// Answer requests for snapshots on this outlet too.
    Attach(Outlet, Sender<Result<()>>),
    Detach(u64, Sender<Result<()>>),
    /// With none, only look whether the trace is over.
    Trace(Option<Tracer>, Sender<()>),
}

/// Where one vCPU's orders are sent.
#[derive(Clone)]
pub(crate) struct Mailbox {
    orders: Sender<Order>,
    /// Zero until the thread has started.
    thread: Arc<AtomicI32>,
}

pub(crate) struct Inbox {
    orders: Receiver<Order>,
    thread: Arc<AtomicI32>,
}

pub(crate) fn mailbox() -> (Mailbox, Inbox) {
    let (sender, orders) = mpsc::channel();
    let thread = Arc::<AtomicI32>::default();
    let mailbox = Mailbox {
        orders: sender,
        thread: thread.clone(),
    };
    (mailbox, Inbox { orders, thread })
}

impl Mailbox {
    /// A vCPU that has ended drops the order.
    pub(crate) fn send(&self, order: Order) {
        if self.orders.send(order).is_ok() {
            self.kick();
        }
    }

    /// Brings the vCPU out of the guest.
    pub(crate) fn kick(&self) {
        match self.thread.load(Ordering::SeqCst) {
            0 => {}
            thread => kick::kick(Pid::from_raw(thread)),
        }
    }

    pub(crate) fn ask<T>(&self, order: impl FnOnce(Sender<Result<T>>) -> Order) -> Result<T> {
        self.request(order)()
    }

    /// Gives the order now, and a way to wait for its answer.
    pub(crate) fn request<T, F>(&self, order: F) -> impl FnOnce() -> Result<T> + use<T, F>
    where
        F: FnOnce(Sender<Result<T>>) -> Order,
    {
        let (reply, answer) = mpsc::channel();
        self.send(order(reply));
        move || {
            answer
                .recv_timeout(PATIENCE)
                .map_err(|_| Error::Unresponsive)?
        }
    }
}

impl Inbox {
    /// From now on each order kicks the calling thread.
    pub(super) fn open(&self) {
        self.thread.store(gettid().as_raw(), Ordering::SeqCst);
    }

    pub(super) fn take(&self) -> Option<Order> {
        self.orders.try_recv().ok()
    }

    pub(super) fn wait(&self, patience: Duration) -> Option<Order> {
        self.orders.recv_timeout(patience).ok()
    }
}
