//! The hardware source, on counters that the host cannot take away.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use nix::errno::Errno;
use vpmu_core::{AfterRun, Event, Health, Meter, NO_ALARM, Reading, Refusal, Source};

use super::{Attachment, guest_event, sys};
use crate::Hardware;

/// The counters that the module reserves for the calling thread's vCPU. Reading one, or setting
/// its alarm, makes no system call.
pub struct Reserved {
    thread: Rc<Attachment>,
    counters: u8,
    /// How many the module had seen after the last run.
    overflows: u64,
    /// A bit for each counter that has a meter.
    taken: Rc<Cell<u32>>,
    /// For an event that needs more of the PMU than one counter.
    ordinary: Hardware,
}

impl Reserved {
    /// Reserves up to `wanted` counters. `thread` must be the calling one.
    pub fn new(thread: Rc<Attachment>, wanted: u8, ordinary: Hardware) -> Self {
        Self {
            counters: thread.reserve(wanted),
            overflows: 0,
            taken: Rc::default(),
            thread,
            ordinary,
        }
    }

    fn start(&self, event: sys::Event) -> Result<u32, Errno> {
        let free = (0..self.counters.into()).filter(|index| self.taken.get() >> index & 1 == 0);
        for index in free {
            let mut outcome = self.thread.program(index, event);
            if outcome == Err(Errno::EBUSY) {
                // This wins back a counter that the host has had, if it has let go of it.
                self.thread.reserve(self.counters);
                outcome = self.thread.program(index, event);
            }
            if outcome != Err(Errno::EBUSY) {
                return outcome.map(|()| index);
            }
        }
        // Whether it could ever be counted is still worth knowing.
        sys::call(&self.thread.device, |probe: &mut sys::Probe| {
            probe.event = event
        })?;
        Err(Errno::EBUSY)
    }
}

impl Source for Reserved {
    fn after_run(&mut self) -> AfterRun {
        let overflows = self.thread.overflows();
        match std::mem::replace(&mut self.overflows, overflows) == overflows {
            true => AfterRun::Nothing,
            false => AfterRun::Poll,
        }
    }

    fn open(&mut self, event: Event) -> Result<Box<dyn Meter>, Refusal> {
        let encoding = self.ordinary.encode(event)?;
        let index = match self.start(guest_event(encoding, event.rings)) {
            Ok(index) => index,
            Err(Errno::EOPNOTSUPP) => return self.ordinary.open(event),
            Err(Errno::ENOENT | Errno::EINVAL) => return Err(Refusal::Unsupported),
            Err(_) => return Err(Refusal::Busy),
        };
        self.taken.update(|taken| taken | 1 << index);
        Ok(Box::new(ReservedMeter {
            thread: self.thread.clone(),
            taken: self.taken.clone(),
            index,
        }))
    }

    fn encode(&self, event: Event) -> Option<(u32, u64)> {
        let encoding = self.ordinary.encode(event).ok()?;
        Some((encoding.kind, encoding.config))
    }

    fn run_time(&mut self) -> Duration {
        self.thread.guest_time()
    }
}

struct ReservedMeter {
    thread: Rc<Attachment>,
    taken: Rc<Cell<u32>>,
    index: u32,
}

impl ReservedMeter {
    fn counter(&self) -> &sys::Counter {
        &self.thread.mapping.page().counters[self.index as usize]
    }
}

impl Meter for ReservedMeter {
    fn read(&mut self) -> Reading {
        let counter = self.counter();
        Reading {
            count: counter.count.load(Relaxed),
            health: match counter.missed.load(Relaxed) {
                0 => Health::Counting,
                _ => Health::Stolen,
            },
        }
    }

    fn set_alarm(&mut self, events: u64) {
        let counter = self.counter();
        let alarm = match events {
            NO_ALARM.. => 0,
            _ => counter.count.load(Relaxed) + events.max(1),
        };
        if counter.alarm.swap(alarm, Relaxed) != alarm {
            self.thread.mapping.page().rearm.store(1, Relaxed);
        }
    }

    fn slot(&self) -> Option<u8> {
        Some(self.index as u8)
    }
}

impl Drop for ReservedMeter {
    fn drop(&mut self) {
        // Stopping a counter of our own cannot fail.
        let _ = self.thread.program(self.index, sys::Event::default());
        self.taken.update(|taken| taken & !(1 << self.index));
    }
}
