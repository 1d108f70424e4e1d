//! The host's own counters, as perf events on the vCPU's thread that count in guest mode only.

mod alarm;
mod borrowed;
mod host;
mod meter;
mod pinned;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use nix::sys::signal::Signal;
use vpmu_core::{Event, Meter, Refusal, Source};
use vpmu_perf::Scope;

pub use borrowed::{BorrowRequest, Borrowed, lend};
pub(crate) use host::encoding;
pub use host::{Error, HostPmu, host_vendor};
use meter::PerfMeter;
pub(crate) use pinned::Encoding;
use pinned::PerfEvent;

use crate::timer::thread_time;

/// Each stopped event keeps a descriptor, and two pages of locked memory.
const MOST_STOPPED: usize = 8;

/// The host's counters, for the vCPU that the calling thread runs.
pub struct Hardware {
    pmu: HostPmu,
    signal: Signal,
    /// The last used first.
    stopped: Rc<RefCell<VecDeque<(Event, PerfEvent)>>>,
}

impl Hardware {
    /// A source whose alarms send `signal` to the thread that opens its meters.
    /// On a hybrid host that thread must call [`HostPmu::pin_thread`].
    pub fn new(pmu: HostPmu, signal: Signal) -> Self {
        Self {
            pmu,
            signal,
            stopped: Rc::default(),
        }
    }

    pub(crate) fn encode(&self, event: Event) -> Result<Encoding, Refusal> {
        self.pmu.encode(event.kind).ok_or(Refusal::Unsupported)
    }
}

impl Source for Hardware {
    fn open(&mut self, event: Event) -> Result<Box<dyn Meter>, Refusal> {
        let encoding = self.encode(event)?;
        let stopped = self.stopped.clone();
        let known = stopped
            .borrow()
            .iter()
            .position(|(known, _)| *known == event);
        let perf = match known.and_then(|index| stopped.borrow_mut().remove(index)) {
            Some((_, perf)) => perf,
            None => PerfEvent::open_stopped(encoding, event.rings, Scope::Caller)
                .map_err(refusal)?
                .into(),
        };
        PerfMeter::start(perf, self.signal, move |perf| {
            let mut stopped = stopped.borrow_mut();
            stopped.truncate(MOST_STOPPED - 1);
            stopped.push_front((event, perf));
        })
    }

    fn run_time(&mut self) -> Duration {
        thread_time()
    }
}

/// Whatever is not the event's own fault may pass, so the multiplexer should ask again.
fn refusal(error: io::Error) -> Refusal {
    match error.raw_os_error() {
        Some(libc::ENOENT | libc::EINVAL | libc::EOPNOTSUPP | libc::ENXIO) => Refusal::Unsupported,
        _ => Refusal::Busy,
    }
}
