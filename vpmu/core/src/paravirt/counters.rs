//! The paravirtual counters. Each holds only what was measured, and for how long nothing was.

use std::time::Instant;

use super::MAX_COUNTERS;
use super::abi::Reading;
use crate::event::{Event, Rings};
use crate::follow::Retired;
use crate::mux::Multiplexer;

#[derive(Clone, Copy)]
pub(super) struct Program {
    pub(super) wanted: Option<Event>,
    /// `None` if it cannot or may not be counted, so that all its time is missed.
    pub(super) event: Option<Event>,
    /// The count at which it interrupts, or 0.
    pub(super) period: u64,
    /// The counters without which it does not count.
    pub(super) peers: u32,
}

pub(super) struct Counters {
    /// `None` while it is stopped.
    pub(super) programs: [Option<Program>; MAX_COUNTERS as usize],
    pub(super) readings: [Reading; MAX_COUNTERS as usize],
    len: usize,
    /// How many have an event.
    pub(super) admitted: u8,
    advanced_at: Option<Instant>,
    /// From an interrupt until the guest has handled it, so that a handler cannot cause the next.
    pub(super) are_paused: bool,
}

impl Counters {
    pub(super) fn new(len: u8) -> Self {
        Self {
            programs: Default::default(),
            readings: Default::default(),
            len: len.clamp(1, MAX_COUNTERS).into(),
            admitted: 0,
            advanced_at: None,
            are_paused: false,
        }
    }

    /// A bit for each counter that there is.
    pub(super) fn mask(&self) -> u32 {
        (1 << self.len) - 1
    }

    pub(super) fn readings(&self) -> &[Reading] {
        &self.readings[..self.len]
    }

    pub(super) fn start(&mut self, index: usize, program: Program) {
        self.programs[index] = Some(program);
        self.readings[index] = Reading::default();
    }

    pub(super) fn stop(&mut self, counters: u32) {
        for (index, program) in self.programs.iter_mut().enumerate() {
            program.take_if(|_| counters >> index & 1 != 0);
        }
    }

    /// Gives each started counter its event, as far as the allowance goes.
    pub(super) fn ration(&mut self, mux: &mut Multiplexer) {
        self.admitted = 0;
        for program in self.programs[..self.len].iter_mut().flatten() {
            program.event = program
                .wanted
                .filter(|&event| mux.admits(event, self.admitted));
            self.admitted += u8::from(program.event.is_some());
        }
    }

    pub(super) fn events(&self) -> impl Iterator<Item = Event> + Clone {
        self.programs
            .iter()
            .filter_map(|program| program.as_ref()?.event)
    }

    fn running(&self) -> impl Iterator<Item = (usize, Program)> {
        (0..self.len).filter_map(|index| Some((index, self.programs[index]?)))
    }

    /// The counters for whose event, and whose running peers' events, `test` holds.
    fn with_peers(&self, test: impl Fn(Event) -> bool) -> u32 {
        let failing = self
            .running()
            .filter(|(_, program)| !program.event.is_some_and(&test));
        let failing = failing.fold(0, |mask, (index, _)| mask | 1 << index);
        let passing =
            (self.running()).filter(|(index, program)| (program.peers | 1 << index) & failing == 0);
        passing.fold(0, |mask, (index, _)| mask | 1 << index)
    }

    /// Brings the running counters up to date.
    pub(super) fn advance(&mut self, mux: &mut Multiplexer, now: Instant) {
        mux.read_active();
        let since = self.advanced_at.replace(now).unwrap_or(now);
        let elapsed = now.saturating_duration_since(since).as_nanos() as u64;
        let measured = self.with_peers(|event| mux.measured(event).is_some());
        for (index, reading) in self.readings.iter_mut().enumerate() {
            let Some(program) = self.programs[index] else {
                continue;
            };
            match program.event.filter(|_| measured >> index & 1 != 0) {
                Some(event) => {
                    let growth = mux.measured(event).filter(|_| !self.are_paused);
                    reading.count = reading.count.wrapping_add(growth.unwrap_or(0));
                    reading.counted_ns = reading.counted_ns.wrapping_add(elapsed);
                }
                None => reading.missed_ns = reading.missed_ns.wrapping_add(elapsed),
            }
        }
    }

    /// The counters that are counting just now.
    pub(super) fn counting(&self, mux: &Multiplexer) -> u32 {
        match self.are_paused {
            true => 0,
            false => self.with_peers(|event| mux.is_metered(event)),
        }
    }

    /// Counts instructions that the hardware did not see.
    pub(super) fn retire(&mut self, mux: &Multiplexer, ring: Rings, retired: Retired) {
        let counting = self.counting(mux);
        for (index, reading) in self.readings.iter_mut().enumerate() {
            let event = self.programs[index].and_then(|program| program.event);
            let event =
                event.filter(|event| event.rings.contains(ring) && counting >> index & 1 != 0);
            let events = event.and_then(|event| event.within(retired));
            reading.count = reading.count.wrapping_add(events.unwrap_or(0));
        }
    }

    pub(super) fn wants_interrupt(&self) -> bool {
        let is_due = |(index, program): (usize, Program)| {
            (1..=self.readings[index].count).contains(&program.period)
        };
        !self.are_paused && self.running().any(is_due)
    }

    /// How many more of this event will make one of the `counting` counters interrupt.
    pub(super) fn distance_to_interrupt(&self, counting: u32, event: Event) -> Option<u64> {
        self.running()
            .filter(|(index, program)| counting >> index & 1 != 0 && program.event == Some(event))
            .map(|(index, program)| program.period.saturating_sub(self.readings[index].count))
            .filter(|&distance| distance > 0)
            .min()
    }
}
