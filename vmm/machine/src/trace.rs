//! The host's trace of a guest's branches.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use vm_memory::GuestMemoryMmap;
use vpmu_core::{Branch, Rings};
use vpmu_guest::{Inspector, Mapping, Observer, Task, VcpuState};
use vpmu_kvm::BranchSink;

use crate::error::{Error, Result};
use crate::memory::Memory;
use crate::requests::{Mailbox, VcpuRequest};
use crate::sync::lock;

const QUEUED_STRETCHES: usize = 16;
const TIME_TO_STOP: Duration = Duration::from_secs(1);

/// Branches that one vCPU took in a row.
pub struct Stretch {
    /// Which.
    pub vcpu: u16,
    /// The task that it was running by their end, if the guest is a Linux that can be read.
    pub task: Option<Task>,
    /// That task's executable mappings.
    pub mappings: Option<Arc<[Mapping]>>,
    /// In order.
    pub branches: Vec<Branch>,
    state: VcpuState,
}

/// What a machine's traces share.
#[derive(Default)]
pub(crate) struct Traces {
    /// Whether the latest trace is over, while anything is left of it.
    latest: Mutex<Weak<AtomicBool>>,
}

impl Traces {
    /// Makes sure that the vCPUs can be followed, and that nobody else has them.
    /// `linux` is `None` for any other guest. Returns the flag that ends the claim.
    pub(crate) fn claim(
        &self,
        vcpus: &[Mailbox],
        memory: &Memory,
        linux: Option<Arc<Inspector>>,
        needs_tasks: bool,
    ) -> Result<(Arc<Inspector>, Arc<AtomicBool>)> {
        if let Some(inspector) = &linux {
            let state = vcpus[0].ask(VcpuRequest::ReadState)?;
            inspector.learn(memory, &state);
            if inspector.findings().is_none() || inspector.is_booting(memory, &state) {
                return Err(Error::Booting);
            }
        }
        let inspector = linux.unwrap_or_default();
        if needs_tasks && !inspector.knows_tasks() {
            return Err(Error::NoProcesses);
        }
        let is_over = Arc::<AtomicBool>::default();
        match &mut *lock(&self.latest) {
            latest
                if latest
                    .upgrade()
                    .is_some_and(|is_over| !is_over.load(Ordering::Relaxed)) =>
            {
                return Err(Error::Traced);
            }
            latest => *latest = Arc::downgrade(&is_over),
        }
        Ok((inspector, is_over))
    }

    pub(crate) fn open(
        &self,
        vcpus: &[Mailbox],
        memory: Memory,
        linux: Option<Arc<Inspector>>,
        pid: Option<u32>,
    ) -> Result<Trace> {
        let (inspector, is_over) = self.claim(vcpus, &memory, linux, pid.is_some())?;
        let (queue, stretches) = mpsc::sync_channel(QUEUED_STRETCHES);
        let trace = Trace {
            observer: Observer::new(inspector.clone()),
            is_over: is_over.clone(),
            vcpus: vcpus.into(),
            backlog: VecDeque::new(),
            stretches,
            memory,
        };
        attach(vcpus, || Tracer {
            observer: Observer::new(inspector.clone()),
            is_over: is_over.clone(),
            queue: queue.clone(),
            pid,
        })?;
        Ok(trace)
    }
}

/// Gives each vCPU a sink.
pub(crate) fn attach<S: BranchSink + 'static>(
    vcpus: &[Mailbox],
    sink: impl Fn() -> S,
) -> Result<()> {
    // A vCPU that has begun may wait for a reader, so all are asked before any is waited for.
    let (reply, replies) = mpsc::channel();
    for vcpu in vcpus {
        vcpu.send(VcpuRequest::Trace(Some(Box::new(sink())), reply.clone()));
    }
    drop(reply);
    match replies.iter().count() == vcpus.len() {
        true => Ok(()),
        false => Err(Error::Unresponsive),
    }
}

/// While this lives, the vCPUs are followed. They wait for its reader, so that nothing is lost.
pub struct Trace {
    stretches: Receiver<Stretch>,
    /// What was on its way when the trace was stopped.
    backlog: VecDeque<Stretch>,
    is_over: Arc<AtomicBool>,
    vcpus: Vec<Mailbox>,
    observer: Observer,
    memory: Memory,
}

impl Trace {
    /// It is disconnected after its last branch, once it is stopped or the guest has ended.
    pub fn receive(&mut self, timeout: Duration) -> Result<Stretch, RecvTimeoutError> {
        self.backlog
            .pop_front()
            .map_or_else(|| self.stretches.recv_timeout(timeout), Ok)
    }

    /// The function of Linux's that has this address of a stretch.
    pub fn kernel_function(&mut self, stretch: &Stretch, address: u64) -> Option<String> {
        self.observer
            .kernel_function(&self.memory, &stretch.state, address)
    }

    /// Lets the vCPUs go. What they have traced is still to be read.
    pub fn stop(&mut self) {
        if !self.is_over.swap(true, Ordering::Relaxed) {
            let wake = |vcpu: &Mailbox| vcpu.send(VcpuRequest::Trace(None, mpsc::channel().0));
            self.vcpus.iter().for_each(wake);
            // Some may be waiting for room in the queue.
            self.backlog.extend(std::iter::from_fn(|| {
                self.stretches.recv_timeout(TIME_TO_STOP).ok()
            }));
        }
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        self.stop();
    }
}

/// One vCPU's end of a trace.
struct Tracer {
    /// With one, only that process's user mode is traced.
    pid: Option<u32>,
    queue: SyncSender<Stretch>,
    is_over: Arc<AtomicBool>,
    observer: Observer,
}

impl Tracer {
    fn covers(&self, task: Option<&Task>) -> bool {
        self.pid
            .is_none_or(|pid| task.is_some_and(|task| task.pid == pid))
    }
}

impl BranchSink for Tracer {
    fn is_over(&self) -> bool {
        self.is_over.load(Ordering::Relaxed)
    }

    fn rings(&self) -> Rings {
        self.pid.map_or(Rings::all(), |_| Rings::USER)
    }

    fn covers_current_task(&mut self, memory: &GuestMemoryMmap, state: &VcpuState) -> bool {
        let task = self.observer.task(memory, state).map(|(task, _)| task);
        self.covers(task.as_ref())
    }

    fn push(&mut self, vcpu: u16, memory: &GuestMemoryMmap, state: VcpuState, branches: &[Branch]) {
        let (task, mappings) = self.observer.task(memory, &state).unzip();
        if self.covers(task.as_ref()) {
            let (mappings, branches) = (mappings.flatten(), branches.into());
            // If the reader has gone, the trace is over.
            let _ = self.queue.send(Stretch {
                vcpu,
                task,
                mappings,
                branches,
                state,
            });
        }
    }
}
