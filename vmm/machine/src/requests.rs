//! What other threads ask of a vCPU. Its own thread does it, while the guest is not running.

use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use nix::unistd::{Pid, gettid};
use vpmu_guest::VcpuState;
use vpmu_kvm::{BranchSink, VcpuUsage, kick};
use vpmu_source::{HostModule, SwitchRing};

use crate::error::{Error, Result};
use crate::sampling::Outlet;
use crate::stats::VcpuStats;
use crate::vcpu_state::SavedVcpu;

/// A vCPU takes a request at once, unless its thread is stuck on a console that nobody reads.
const TIMEOUT: Duration = Duration::from_secs(20);

pub(crate) enum VcpuRequest {
    /// Stay out of the guest, but go on taking requests.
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
    ReadUsage(Sender<Result<Option<VcpuUsage>>>),
    /// Have the host's module record this vCPU's switches.
    RecordSwitches(HostModule, Sender<Result<SwitchRing>>),
    /// Answer a profiler's signals with samples on this outlet too.
    Attach(Outlet, Sender<Result<()>>),
    Detach(u64, Sender<Result<()>>),
    /// With none, only look whether the trace is over.
    Trace(Option<Box<dyn BranchSink>>, Sender<()>),
}

/// Where one vCPU's requests are sent.
#[derive(Clone)]
pub(crate) struct Mailbox {
    requests: Sender<VcpuRequest>,
    /// Zero until the thread has started.
    thread: Arc<AtomicI32>,
}

pub(crate) struct Inbox {
    requests: Receiver<VcpuRequest>,
    thread: Arc<AtomicI32>,
}

pub(crate) fn mailbox() -> (Mailbox, Inbox) {
    let (sender, requests) = mpsc::channel();
    let thread = Arc::<AtomicI32>::default();
    let mailbox = Mailbox {
        requests: sender,
        thread: thread.clone(),
    };
    (mailbox, Inbox { requests, thread })
}

impl Mailbox {
    /// A vCPU that has ended drops the request.
    pub(crate) fn send(&self, request: VcpuRequest) {
        if self.requests.send(request).is_ok() {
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

    pub(crate) fn ask<T>(
        &self,
        request: impl FnOnce(Sender<Result<T>>) -> VcpuRequest,
    ) -> Result<T> {
        self.request(request)()
    }

    /// Sends the request now, and a way to wait for its answer.
    pub(crate) fn request<T, F>(&self, request: F) -> impl FnOnce() -> Result<T> + use<T, F>
    where
        F: FnOnce(Sender<Result<T>>) -> VcpuRequest,
    {
        let (reply, answer) = mpsc::channel();
        self.send(request(reply));
        move || {
            answer
                .recv_timeout(TIMEOUT)
                .map_err(|_| Error::Unresponsive)?
        }
    }
}

impl Inbox {
    /// From now on each request kicks the calling thread.
    pub(crate) fn open(&self) {
        self.thread.store(gettid().as_raw(), Ordering::SeqCst);
    }

    pub(crate) fn take(&self) -> Option<VcpuRequest> {
        self.requests.try_recv().ok()
    }

    pub(crate) fn wait(&self, timeout: Duration) -> Option<VcpuRequest> {
        self.requests.recv_timeout(timeout).ok()
    }
}
