//! A VM's lease. A thread of its own talks to the broker, so nothing here waits once it is taken.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};
use vpmu_core::{Event, EventKind, Vendor};

use crate::keeper::{LeaseClient, Task};
use crate::protocol::{Applicant, Ask, Notice, NoticeKind, Reply, Request};
use crate::{Error, Terms, Usage};

/// How long the last report may hold the VMM's exit up.
const TIME_TO_END: Duration = Duration::from_secs(1);

/// Opens a stream to the broker, each time that one is needed.
pub type Connector = Box<dyn FnMut() -> io::Result<UnixStream> + Send>;

/// The VM, as its lease's thread sees it.
pub trait Holder: Send + Sync {
    /// Its running totals.
    fn usage(&self) -> Usage;

    /// The terms have changed, or lapsed. [`Lease::terms`] gives these already.
    fn hear(&self, before: &Terms, now: &Terms);
}

pub(crate) struct Shared {
    /// The zero of our stamps.
    pub(crate) epoch: Instant,
    pub(crate) terms: Mutex<Arc<Terms>>,
    pub(crate) generation: AtomicU64,
    pub(crate) is_connected: AtomicBool,
    pub(crate) holder: OnceLock<Arc<dyn Holder>>,
    pub(crate) wake: EventFd,
}

impl Shared {
    pub(crate) fn stored(&self) -> MutexGuard<'_, Arc<Terms>> {
        self.terms.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn terms(&self) -> Arc<Terms> {
        let terms = self.stored().clone();
        match terms.until {
            Some(until) if until <= self.epoch.elapsed() => Arc::new(Terms {
                counters: 0,
                until: None,
                shortfall: Some("the broker has not renewed its share of fleet_counters".into()),
                ..Terms::clone(&terms)
            }),
            _ => terms,
        }
    }
}

/// A VM's lease. It outlives its broker, and reconnects. Dropping it gives it back.
pub struct Lease {
    shared: Arc<Shared>,
    tasks: Sender<Task>,
    keeper: JoinHandle<()>,
}

impl Lease {
    /// Joins the broker, with no counters yet.
    pub fn join(connector: Connector, applicant: Applicant) -> Result<Self, Error> {
        Self::start(connector, applicant, false)
    }

    /// The same, but if the broker is down the lease allows nothing, and joins when it can.
    pub fn join_or_wait(connector: Connector, applicant: Applicant) -> Result<Self, Error> {
        Self::start(connector, applicant, true)
    }

    fn start(connector: Connector, applicant: Applicant, waits: bool) -> Result<Self, Error> {
        let tenant = applicant.tenant.as_deref().unwrap_or_default();
        let shared = Arc::new(Shared {
            epoch: Instant::now(),
            terms: Mutex::new(Terms::none(tenant, "the broker is down".into()).into()),
            generation: AtomicU64::new(0),
            is_connected: AtomicBool::new(false),
            holder: OnceLock::new(),
            wake: EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK)?,
        });
        let (tasks, inbox) = mpsc::channel();
        let mut keeper = LeaseClient::new(shared.clone(), connector, applicant, inbox);
        match keeper.connect() {
            Err(Error::Down(_)) if waits => {}
            outcome => outcome?,
        }
        let thread = thread::Builder::new().name("lease".into());
        Ok(Self {
            keeper: thread.spawn(move || keeper.run())?,
            shared,
            tasks,
        })
    }

    /// Asks for counters, and says how many the guest should be shown.
    pub fn take(&self, ask: Ask) -> Result<u8, Error> {
        match self.call(Request::Take(ask))? {
            Reply::Granted { size, .. } => Ok(size),
            _ => Err(Error::Unexpected),
        }
    }

    /// The architectural events of the host's PMU, and how many counters it has free.
    pub fn probe(&self, vendor: Vendor) -> Result<(Vec<EventKind>, u8), Error> {
        let Reply::Pmu { events, counters } = self.call(Request::Probe)? else {
            return Err(Error::Unexpected);
        };
        let events = events
            .iter()
            .filter_map(|name| EventKind::parse(name, vendor));
        Ok((events.collect(), counters))
    }

    /// Has the broker open a stopped perf event on one of our threads. `then` is called with it
    /// later, on another thread.
    pub fn open(
        &self,
        thread: i32,
        event: Event,
        then: impl FnOnce(Result<OwnedFd, Error>) + Send + 'static,
    ) {
        let event = event.to_string();
        self.send(Task::Call(
            Request::Open { thread, event },
            Box::new(|answer| then(answer.and_then(|(_, fd)| fd.ok_or(Error::Unexpected)))),
        ));
    }

    /// From now on the holder's usage is reported, and it hears of changes. There is one.
    pub fn hand_to(&self, holder: Arc<dyn Holder>) {
        self.shared.holder.get_or_init(|| holder);
    }

    /// Puts a line in the broker's audit log, now or when it is back.
    pub fn notice(&self, kind: NoticeKind, detail: String) {
        self.send(Task::Notice(Notice { kind, detail }));
    }

    /// The terms in force. Past their [end](Self::end_of) they have no counters.
    pub fn terms(&self) -> Arc<Terms> {
        self.shared.terms()
    }

    /// When these terms lapse, unless they are renewed.
    pub fn end_of(&self, terms: &Terms) -> Option<Instant> {
        self.shared.epoch.checked_add(terms.until?)
    }

    /// It changes with the terms, and takes no lock to read.
    #[inline]
    pub fn generation(&self) -> u64 {
        self.shared.generation.load(Ordering::Acquire)
    }

    /// Whether the broker is there.
    pub fn is_connected(&self) -> bool {
        self.shared.is_connected.load(Ordering::Relaxed)
    }

    /// Reports the last of the usage, and gives the lease back.
    pub fn end(&self) {
        let (done, wait) = mpsc::channel();
        self.send(Task::End(done));
        let _ = wait.recv_timeout(TIME_TO_END);
    }

    fn call(&self, request: Request) -> Result<Reply, Error> {
        let (reply, answer) = mpsc::channel();
        self.send(Task::Call(request, Box::new(move |it| _ = reply.send(it))));
        let answer = answer.recv().map_err(|_| Error::Unexpected)?;
        answer.map(|(reply, _)| reply)
    }

    fn send(&self, task: Task) {
        // After the end there is nobody to ask.
        if self.tasks.send(task).is_ok() {
            let _ = self.shared.wake.write(1);
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if !self.keeper.is_finished() {
            self.end();
        }
    }
}
