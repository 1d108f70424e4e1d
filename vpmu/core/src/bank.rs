//! The virtual counters: each is a stored value plus the progress of its event's stream.

use serde::{Deserialize, Serialize};

use crate::event::{Event, Rings};
use crate::follow::Retired;
use crate::layout::{CounterId, Layout};
use crate::mux::Multiplexer;

/// Both vendors' counters are this many bits wide.
pub(crate) const COUNTER_WIDTH: u32 = 48;
pub(crate) const COUNTER_MASK: u64 = (1 << COUNTER_WIDTH) - 1;

/// What a running counter has been told to do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Program {
    pub(crate) event: Event,
    pub(crate) interrupts: bool,
}

struct Counter {
    id: CounterId,
    program: Option<Program>,
    value: u64,
    /// The stream's total when `value` was taken.
    origin: u64,
}

/// Overflows, as masks of [`CounterId::bit`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Overflows {
    status: u64,
    /// Those that want an interrupt and have not had one.
    unsignalled: u64,
    /// Those of them that the guest has been left to run with.
    held: u64,
    /// Those that were held when their counter was switched off. They show again when it is on.
    parked: u64,
}

impl Overflows {
    pub(crate) fn are_within(self, counters: u64) -> bool {
        (self.status | self.unsignalled | self.held | self.parked) & !counters == 0
    }
}

impl Counter {
    fn add(&mut self, events: u64, overflows: &mut Overflows) {
        if events > COUNTER_MASK - self.value {
            overflows.status |= self.id.bit();
            if self.program.is_some_and(|program| program.interrupts) {
                overflows.unsignalled |= self.id.bit();
            }
        }
        self.value = self.value.wrapping_add(events) & COUNTER_MASK;
    }
}

pub(crate) struct Bank {
    counters: Vec<Counter>,
    pub(crate) running: u8,
    pub(crate) overflows: Overflows,
}

impl Bank {
    pub(crate) fn new(layout: &Layout) -> Self {
        let stopped = |id| Counter {
            id,
            program: None,
            value: 0,
            origin: 0,
        };
        Self {
            counters: layout.counter_ids().map(stopped).collect(),
            running: 0,
            overflows: Overflows::default(),
        }
    }

    pub(crate) fn value(&self, id: CounterId) -> Option<u64> {
        let counter = self.counters.iter().find(|counter| counter.id == id)?;
        Some(counter.value)
    }

    pub(crate) fn set_value(&mut self, id: CounterId, value: u64) {
        if let Some(counter) = self.counters.iter_mut().find(|counter| counter.id == id) {
            counter.value = value & COUNTER_MASK;
            self.overflows.parked &= !id.bit();
        }
    }

    pub(crate) fn status(&self) -> u64 {
        self.overflows.status
    }

    pub(crate) fn set_status(&mut self, bits: u64) {
        self.overflows.status |= bits;
    }

    /// An overflow that the guest has dealt with must not interrupt it later: Linux
    /// would find no cause, and report an unknown NMI.
    pub(crate) fn clear_status(&mut self, bits: u64) {
        self.overflows.status &= !bits;
        self.overflows.unsignalled &= !bits;
    }

    pub(crate) fn wants_interrupt(&self) -> bool {
        self.overflows.unsignalled != 0
    }

    pub(crate) fn mark_signalled(&mut self) {
        self.overflows.unsignalled = 0;
    }

    /// The guest is about to run, and has had whatever interrupt it may have now.
    pub(crate) fn hold_the_rest(&mut self) {
        self.overflows.held = self.overflows.unsignalled;
    }

    /// AMD's driver expects an overflow's interrupt before it has switched the counter off, and
    /// warns of one that comes later.
    pub(crate) fn switch(&mut self, id: CounterId, is_on: bool) {
        let Overflows {
            status,
            unsignalled,
            held,
            parked,
        } = &mut self.overflows;
        let moved = id.bit() & if is_on { *parked } else { *held & *unsignalled };
        for (mask, is_set) in [(status, is_on), (unsignalled, is_on), (parked, !is_on)] {
            *mask = if is_set {
                *mask | moved
            } else {
                *mask & !moved
            };
        }
    }

    pub(crate) fn events(&self) -> impl Iterator<Item = Event> + Clone {
        let programs = self.counters.iter().filter_map(|counter| counter.program);
        programs.map(|program| program.event)
    }

    /// Brings the running counters up to date.
    pub(crate) fn advance(&mut self, mux: &mut Multiplexer) {
        if self.running == 0 {
            return;
        }
        mux.read_active();
        for counter in &mut self.counters {
            if let Some(program) = counter.program {
                let total = mux.total(program.event);
                counter.add(total.wrapping_sub(counter.origin), &mut self.overflows);
                counter.origin = total;
            }
        }
    }

    /// Starts and stops counters. Call [`Self::advance`] first.
    pub(crate) fn program(
        &mut self,
        mux: &mut Multiplexer,
        program_of: impl Fn(CounterId) -> Option<Program>,
    ) {
        let mut running = 0;
        for counter in &mut self.counters {
            counter.program =
                program_of(counter.id).filter(|program| mux.admits(program.event, running));
            running += u8::from(counter.program.is_some());
        }
        self.running = running;
        mux.activate(self.events());
        for counter in &mut self.counters {
            if let Some(program) = counter.program {
                counter.origin = mux.total(program.event);
            }
        }
    }

    pub(crate) fn counts_instructions(&self) -> bool {
        self.events().any(Event::is_instructions)
    }

    /// Counts instructions that the hardware did not see.
    pub(crate) fn retire(&mut self, mux: &Multiplexer, ring: Rings, retired: Retired) {
        if self.running == 0 {
            return;
        }
        for counter in &mut self.counters {
            // Without a meter the count is missing, and a few stray credits would hide that.
            if let Some(Program { event, .. }) = counter.program
                && let Some(events) = event.within(retired)
                && event.rings.contains(ring)
                && mux.is_metered(event)
            {
                counter.add(events, &mut self.overflows);
            }
        }
    }

    /// For each counter that interrupts: its event, and how many more of that it takes.
    pub(crate) fn distances(&self) -> impl Iterator<Item = (Event, u64)> {
        self.counters.iter().filter_map(|counter| {
            let program = counter.program.filter(|program| program.interrupts)?;
            Some((program.event, COUNTER_MASK - counter.value + 1))
        })
    }
}
