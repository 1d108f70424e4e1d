//! The virtual counters: each is a stored value plus the progress of its event's stream.

use serde::{Deserialize, Serialize};

use crate::event::{Event, Rings};
use crate::follow::Retired;
use crate::layout::{CounterId, Layout};
use crate::mux::{Multiplexer, StreamId};

/// Both vendors' counters are this many bits wide.
pub(crate) const COUNTER_WIDTH: u32 = 48;
pub(crate) const COUNTER_MASK: u64 = (1 << COUNTER_WIDTH) - 1;

/// What a counter's own registers tell it to do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Program {
    pub(crate) event: Event,
    pub(crate) interrupts: bool,
}

struct Counter {
    id: CounterId,
    program: Option<Program>,
    /// Where it last ran.
    stream: Option<StreamId>,
    value: u64,
}

/// A counter that is running.
struct Run {
    /// Its place in the bank.
    index: usize,
    program: Program,
    stream: StreamId,
    /// The stream's total when the counter's value was taken.
    origin: u64,
}

/// Overflows, as masks of [`CounterId::bit`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Overflows {
    status: u64,
    /// Those that want an interrupt and have not had one.
    unsignalled: u64,
    /// Those of them whose PMI was still pending at the last VM entry.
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
    /// The global control register.
    enabled: u64,
    running: Vec<Run>,
    /// Whether `running` may not be what the registers ask for.
    pub(crate) is_stale: bool,
    pub(crate) overflows: Overflows,
}

impl Bank {
    pub(crate) fn new(layout: &Layout) -> Self {
        let stopped = |id| Counter {
            id,
            program: None,
            stream: None,
            value: 0,
        };
        let counters = Vec::from_iter(layout.counter_ids().map(stopped));
        Self {
            // At reset the general counters are enabled, for software that knows no global control.
            enabled: (1 << layout.general) - 1,
            running: Vec::with_capacity(counters.len()),
            is_stale: false,
            overflows: Overflows::default(),
            counters,
        }
    }

    pub(crate) fn running(&self) -> u8 {
        self.running.len() as u8
    }

    pub(crate) fn running_counters(&self) -> impl Iterator<Item = usize> {
        self.running.iter().map(|run| run.index)
    }

    /// Each one's program and value.
    pub(crate) fn counters(&self) -> impl Iterator<Item = (Option<Program>, u64)> {
        self.counters.iter().map(|it| (it.program, it.value))
    }

    /// Whether no PMI is being held back, and every counter that the guest has started is running.
    pub(crate) fn is_ordinary(&self) -> bool {
        let is_on = |it: &&Counter| it.program.is_some() && self.enabled & it.id.bit() != 0;
        self.overflows.unsignalled | self.overflows.parked == 0
            && self.counters.iter().filter(is_on).count() == self.running.len()
    }

    /// Goes on from where the host's module has left the counters.
    pub(crate) fn load(
        &mut self,
        values: impl Iterator<Item = u64>,
        enabled: u64,
        status: u64,
        unsignalled: u64,
    ) {
        (self.counters.iter_mut().zip(values)).for_each(|(counter, value)| counter.value = value);
        (self.overflows.status, self.overflows.unsignalled) = (status, unsignalled);
        (self.enabled, self.is_stale) = (enabled, true);
    }

    pub(crate) fn enabled(&self) -> u64 {
        self.enabled
    }

    pub(crate) fn enable(&mut self, counters: u64) {
        self.is_stale |= std::mem::replace(&mut self.enabled, counters) != counters;
    }

    pub(crate) fn set_program(&mut self, id: CounterId, program: Option<Program>) {
        if let Some(counter) = self.counters.iter_mut().find(|counter| counter.id == id) {
            counter.program = program;
            self.is_stale |= self.enabled & id.bit() != 0;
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

    /// A driver expects an overflow's interrupt before it has switched the counter off. Linux warns
    /// of one that comes later: on AMD at once, and on Intel when its last event is closed.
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

    /// Brings the running counters up to date.
    pub(crate) fn advance(&mut self, mux: &mut Multiplexer) {
        if self.running.is_empty() {
            return;
        }
        mux.read_active();
        for run in &mut self.running {
            let total = mux.total(run.stream);
            let growth = total.wrapping_sub(std::mem::replace(&mut run.origin, total));
            self.counters[run.index].add(growth, &mut self.overflows);
        }
    }

    /// Starts and stops counters as the registers ask. Call [`Self::advance`] before those change.
    pub(crate) fn reprogram(&mut self, mux: &mut Multiplexer) {
        if !std::mem::take(&mut self.is_stale) {
            return;
        }
        self.running.clear();
        let counters = self.counters.iter_mut().enumerate();
        for (index, counter) in counters.take_while(|_| self.enabled != 0) {
            if self.enabled & counter.id.bit() != 0
                && let Some(program) = counter.program
                && mux.admits(program.event, self.running.len() as u8)
            {
                let stream = mux.want(program.event, counter.stream);
                self.running.push(Run {
                    stream: *counter.stream.insert(stream),
                    origin: 0,
                    index,
                    program,
                });
            }
        }
        mux.activate();
        for run in &mut self.running {
            run.origin = mux.total(run.stream);
        }
    }

    pub(crate) fn counts_instructions(&self) -> bool {
        (self.running.iter()).any(|run| run.program.event.is_instructions())
    }

    /// Counts instructions that the hardware did not see.
    #[inline]
    pub(crate) fn retire(&mut self, mux: &Multiplexer, ring: Rings, retired: Retired) {
        self.credit(mux, ring, |event| event.within(retired));
    }

    /// Adds to each running counter what `count` gives for its event.
    #[inline]
    pub(crate) fn credit(
        &mut self,
        mux: &Multiplexer,
        ring: Rings,
        count: impl Fn(Event) -> Option<u64>,
    ) {
        for run in &self.running {
            let event = run.program.event;
            // Without a meter the count is missing, and a few stray credits would hide that.
            if let Some(events @ 1..) = count(event)
                && event.rings.contains(ring)
                && mux.is_metered(run.stream)
            {
                self.counters[run.index].add(events, &mut self.overflows);
            }
        }
    }

    /// For each counter that interrupts: its stream, and how many more events it takes.
    pub(crate) fn distances(&self) -> impl Iterator<Item = (StreamId, u64)> {
        let interrupting = self.running.iter().filter(|run| run.program.interrupts);
        interrupting.map(|run| {
            (
                run.stream,
                COUNTER_MASK - self.counters[run.index].value + 1,
            )
        })
    }
}
