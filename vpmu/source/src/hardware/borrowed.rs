//! The hardware source for a process that may not open perf events, on those that another lends.
//!
//! Asking takes time that the guest's write to a register does not have. So events are ordered
//! ahead, and kept stopped until they are wanted.

use std::cell::RefCell;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use nix::sys::signal::Signal;
use nix::unistd::Pid;
use vpmu_core::{Event, EventKind, Meter, Refusal, Source};
use vpmu_perf::Scope;

use super::meter::PerfMeter;
use super::pinned::PerfEvent;
use super::{HostPmu, host};
use crate::timer::thread_time;

/// Each is a descriptor. A guest that wants yet more events is told that they cannot be counted.
const MOST_EVENTS: usize = 256;

/// Opens a stopped event on another process's vCPU thread, for its [`Borrowed`] source.
pub fn lend(thread: Pid, event: Event) -> io::Result<OwnedFd> {
    PerfEvent::open_stopped(
        host::encoding(event.kind),
        event.rings,
        Scope::Thread(thread),
    )
}

/// Where an event that was ordered is to be left. Dropping it means that it cannot be had just now.
pub struct BorrowRequest {
    /// What is wanted.
    pub event: Event,
    arrivals: Sender<Arrival>,
    outcome: Result<OwnedFd, Refusal>,
}

type Arrival = (Event, Result<OwnedFd, Refusal>);

impl BorrowRequest {
    /// Hands the event over, or says why not.
    pub fn fill(mut self, outcome: Result<OwnedFd, Refusal>) {
        self.outcome = outcome;
    }
}

impl Drop for BorrowRequest {
    fn drop(&mut self) {
        let outcome = std::mem::replace(&mut self.outcome, Err(Refusal::Busy));
        let _ = self.arrivals.send((self.event, outcome));
    }
}

enum Item {
    Ordered,
    Stopped(PerfEvent),
    InUse,
    Unsupported,
}

struct Stock {
    items: Vec<(Event, Item)>,
    order: Box<dyn Fn(BorrowRequest)>,
    arrivals: (Sender<Arrival>, Receiver<Arrival>),
}

impl Stock {
    fn item(&mut self, event: Event) -> Option<&mut Item> {
        self.items
            .iter_mut()
            .find_map(|(known, item)| (*known == event).then_some(item))
    }

    fn order(&mut self, event: Event) {
        if self.item(event).is_none() && self.items.len() < MOST_EVENTS {
            self.items.push((event, Item::Ordered));
            (self.order)(BorrowRequest {
                arrivals: self.arrivals.0.clone(),
                outcome: Err(Refusal::Busy),
                event,
            });
        }
    }

    fn shelve(&mut self, (event, outcome): Arrival) {
        self.items.retain(|(known, _)| *known != event);
        self.items.extend(match outcome {
            Ok(fd) => Some((event, Item::Stopped(fd.into()))),
            Err(Refusal::Unsupported) => Some((event, Item::Unsupported)),
            Err(Refusal::Busy) => None,
        });
    }
}

/// The host's counters, for the calling thread's vCPU. Clones share one stock of events.
#[derive(Clone)]
pub struct Borrowed {
    pmu: HostPmu,
    signal: Signal,
    stock: Rc<RefCell<Stock>>,
}

impl Borrowed {
    /// `order` must not wait. The rest is as for [`Hardware`](super::Hardware).
    pub fn new(pmu: HostPmu, signal: Signal, order: impl Fn(BorrowRequest) + 'static) -> Self {
        let stock = Rc::new(RefCell::new(Stock {
            items: Vec::new(),
            order: Box::new(order),
            arrivals: mpsc::channel(),
        }));
        Self { pmu, signal, stock }
    }

    /// Orders these events for each ring and for both.
    pub fn order(&self, kinds: &[EventKind]) {
        let mut stock = self.stock.borrow_mut();
        for &kind in kinds.iter().filter(|&&kind| self.pmu.can_count(kind)) {
            for rings in [1, 2, 3].map(vpmu_core::Rings::from_bits_truncate) {
                stock.order(Event { kind, rings });
            }
        }
    }

    /// Waits until every order has been answered.
    pub fn wait(&self) {
        let mut stock = self.stock.borrow_mut();
        while stock
            .items
            .iter()
            .any(|(_, item)| matches!(item, Item::Ordered))
            && let Ok(arrival) = stock.arrivals.1.recv()
        {
            stock.shelve(arrival);
        }
    }

    fn take(&self, event: Event) -> Result<PerfEvent, Refusal> {
        let mut stock = self.stock.borrow_mut();
        while let Ok(arrival) = stock.arrivals.1.try_recv() {
            stock.shelve(arrival);
        }
        stock.order(event);
        let item = stock.item(event).ok_or(Refusal::Unsupported)?;
        match std::mem::replace(item, Item::InUse) {
            Item::Stopped(perf) => Ok(perf),
            other => {
                *item = other;
                Err(if matches!(item, Item::Unsupported) {
                    Refusal::Unsupported
                } else {
                    Refusal::Busy
                })
            }
        }
    }
}

impl Source for Borrowed {
    fn expect_events(&mut self, events: &[EventKind]) {
        self.order(events);
    }

    fn open(&mut self, event: Event) -> Result<Box<dyn Meter>, Refusal> {
        self.pmu.encode(event.kind).ok_or(Refusal::Unsupported)?;
        let stock = self.stock.clone();
        let put_away = move |mut perf: PerfEvent| {
            perf.unmap();
            if let Some(item) = stock.borrow_mut().item(event) {
                *item = Item::Stopped(perf);
            }
        };
        PerfMeter::start(self.take(event)?, self.signal, put_away)
    }

    fn run_time(&mut self) -> Duration {
        thread_time()
    }
}
