//! The end of a machine, which any thread can bring about.

use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use event_manager::{EventOps, EventSet, EventSubscriber, Events, MutEventSubscriber};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EventFd};

use crate::error::{Context, Error, Result};
use crate::sync::lock;

/// Why a machine ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// The guest powered off.
    PowerOff,
    /// The guest asked for a reset, as Linux does after a panic.
    Reset,
    /// A vCPU faulted while it delivered a double fault.
    TripleFault,
    /// The guest wrote this to port 0xf4.
    Code(u8),
    /// [`Handle::stop`](crate::Handle::stop) was called.
    Stopped,
    /// The vPMU suffered a loss under `on-loss=fail`.
    CounterLoss,
}

/// How a machine ends. The first to say so decides.
pub(crate) struct Ending {
    reached: AtomicBool,
    outcome: Mutex<Option<Result<Exit>>>,
    bell: EventFd,
}

impl Ending {
    pub(crate) fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            reached: AtomicBool::new(false),
            outcome: Mutex::new(None),
            bell: EventFd::new(EFD_CLOEXEC).context("create an eventfd")?,
        }))
    }

    pub(crate) fn is_reached(&self) -> bool {
        self.reached.load(Ordering::SeqCst)
    }

    pub(crate) fn reach(&self, outcome: Result<Exit>) {
        lock(&self.outcome).get_or_insert(outcome);
        self.reached.store(true, Ordering::SeqCst);
        // It fails only when it has been rung to the brim.
        let _ = self.bell.write(1);
    }

    pub(crate) fn take(&self) -> Result<Exit> {
        lock(&self.outcome).take().unwrap_or(Ok(Exit::Stopped))
    }
}

impl EventSubscriber for Ending {
    fn init(&self, ops: &mut EventOps) {
        ops.add(Events::new(&self.bell, EventSet::IN))
            .expect("a new epoll instance takes an eventfd");
    }

    fn process(&self, _events: Events, _ops: &mut EventOps) {}
}

/// Ends the machine when a share's file server hangs up. The guest would wait for it for ever.
pub(crate) struct ServerWatch {
    pub(crate) tag: String,
    pub(crate) socket: UnixStream,
    pub(crate) ending: Arc<Ending>,
}

impl MutEventSubscriber for ServerWatch {
    fn init(&mut self, ops: &mut EventOps) {
        ops.add(Events::new(&self.socket, EventSet::READ_HANG_UP))
            .expect("a new epoll instance takes a socket");
    }

    fn process(&mut self, _events: Events, _ops: &mut EventOps) {
        self.ending.reach(Err(Error::FileServer(self.tag.clone())));
    }
}
