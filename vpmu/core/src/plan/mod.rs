//! Hands a PMU to the host's module for one run of the guest, and takes it back.
//!
//! The module serves what the [`Plan`] covers: the events that already have meters, and the
//! register values that this crate has decoded before. `docs/fast-path.md` has the design.

pub(crate) mod abi;

use std::time::{Duration, Instant};

pub use abi::Plan;

use crate::event::Event;
use crate::follow::Retired;
use crate::interrupt::PmiLimiter;
use crate::mux::{Loan, Multiplexer};

/// What the module did while it had the PMU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Served {
    /// The accesses that it served or declined.
    pub accesses: u64,
    /// The PMIs that it sent.
    pub interrupts: u64,
}

/// The module's clock.
#[derive(Clone, Copy)]
pub(crate) struct Clock(Instant);

impl Clock {
    pub(crate) fn ns(self, time: Instant) -> u64 {
        time.saturating_duration_since(self.0).as_nanos() as u64
    }

    pub(crate) fn time(self, ns: u64) -> Instant {
        self.0 + Duration::from_nanos(ns)
    }
}

/// Writes one vCPU's plan: the part that both kinds of PMU have.
pub struct Planner {
    pub(crate) clock: Clock,
    /// Those in the plan. Each has been allowed, and has had a slot.
    events: Vec<Event>,
    /// The allowance under which they were.
    generation: u64,
    is_handed_over: bool,
}

impl Planner {
    /// For a plan whose clock read zero at `epoch`.
    pub fn new(epoch: Instant) -> Self {
        Self {
            clock: Clock(epoch),
            events: Vec::with_capacity(abi::EVENTS),
            generation: 0,
            is_handed_over: false,
        }
    }

    /// Whether the module has the PMU, which must then be taken back before any other use.
    pub fn is_handed_over(&self) -> bool {
        self.is_handed_over
    }

    fn forget(&mut self, plan: &mut Plan) {
        self.events.clear();
        plan.nr_choices = 0;
    }

    /// Lends the meters. It fails if an event that is being counted has none that the module can read.
    pub(crate) fn lend(&mut self, plan: &mut Plan, mux: &Multiplexer) -> Option<()> {
        let generation = std::mem::replace(&mut self.generation, mux.gate.generation);
        if generation != self.generation || plan.nr_choices as usize == abi::CHOICES {
            self.forget(plan);
        }
        (plan.lent, plan.active, plan.used) = (0, 0, 0);
        for loan in mux.loans()? {
            if !mux.gate.allowance.allows(loan.event.kind) {
                continue;
            }
            let index = (self.index_of(loan.event)).or_else(|| self.add(plan, mux, loan.event))?;
            *plan.slots.get_mut(usize::from(loan.slot))? = abi::Slot {
                count: loan.count,
                alarm: loan.alarm,
                event: index as u64,
            };
            plan.events[index].slot = loan.slot;
            plan.lent |= 1 << loan.slot;
            plan.active |= u32::from(loan.is_active) << loan.slot;
        }
        (plan.running, plan.max_running) = (0, mux.gate.allowance.counters.into());
        Some(())
    }

    fn index_of(&self, event: Event) -> Option<usize> {
        self.events.iter().position(|&known| known == event)
    }

    #[cold]
    fn add(&mut self, plan: &mut Plan, mux: &Multiplexer, event: Event) -> Option<usize> {
        let Some(place) = plan.events.get_mut(self.events.len()) else {
            self.forget(plan);
            return None;
        };
        let (kind, config) = mux.encode(event)?;
        let is_credited = event.within(Retired::ONE) == Some(1);
        *place = abi::Event {
            rings: event.rings.bits().into(),
            credited: if is_credited { event.rings.bits() } else { 0 },
            slot: 0,
            config,
            kind,
        };
        self.events.push(event);
        Some(self.events.len() - 1)
    }

    /// The program of a counter that is on.
    pub(crate) fn program(&self, event: Event, interrupts: bool) -> u8 {
        let event = self
            .index_of(event)
            .map_or(abi::UNKNOWN, |index| index as u8);
        abi::ON | event | if interrupts { abi::INTERRUPTS } else { 0 }
    }

    pub(crate) fn event(&self, program: u8) -> Option<Event> {
        let index = usize::from(program) % abi::EVENTS;
        (program != 0).then(|| self.events.get(index).copied())?
    }

    /// Marks a counter as running. Its program must be in the plan, with an event that is active.
    pub(crate) fn run(plan: &mut Plan, counter: usize) {
        let event = usize::from(plan.programs[counter]) % abi::EVENTS;
        plan.counters[counter].slot = plan.events[event].slot;
        plan.running |= 1 << counter;
    }

    /// Lets the module serve `value` from now on, if the plan has the events of its `programs`.
    pub(crate) fn offer(plan: &mut Plan, group: u32, value: u64, programs: &[u8]) {
        let (known, free) = plan.choices.split_at_mut(plan.nr_choices as usize);
        if let Some(choice) = free.first_mut()
            && programs.iter().all(|program| program & abi::UNKNOWN == 0)
            && !known
                .iter()
                .any(|it| (it.value, it.group) == (value, group))
        {
            (choice.value, choice.group) = (value, group);
            choice.programs[..programs.len()].copy_from_slice(programs);
            plan.nr_choices += 1;
        }
    }

    /// The last step of a hand-over.
    pub(crate) fn switch_on(
        &mut self,
        plan: &mut Plan,
        mux: &Multiplexer,
        limiter: &PmiLimiter,
        now: Instant,
    ) {
        limiter.lend(&mut plan.pmi, &mux.gate.allowance, self.clock);
        plan.nr_running = plan.running.count_ones();
        (plan.counter_ns, plan.charged_ns) = (0, self.clock.ns(now));
        (plan.accesses, plan.unsignalled, plan.is_unpublished) = (0, 0, 0);
        (plan.is_on, self.is_handed_over) = (1, true);
    }

    /// The first step of taking it back. The meters are not read, so nothing that they have
    /// counted since the module's last reading is lost.
    pub(crate) fn switch_off(
        &mut self,
        plan: &mut Plan,
        mux: &mut Multiplexer,
        limiter: &mut PmiLimiter,
    ) -> Served {
        (plan.is_on, self.is_handed_over) = (0, false);
        let slots = (0..)
            .zip(&plan.slots)
            .filter(|(slot, _)| plan.lent >> slot & 1 != 0);
        let loans = slots.filter_map(|(slot, state)| {
            Some(Loan {
                event: *self.events.get(state.event as usize)?,
                is_active: plan.active >> slot & 1 != 0,
                count: state.count,
                alarm: state.alarm,
                slot,
            })
        });
        mux.take_back(loans, plan.used);
        let ran = Duration::from_nanos(plan.counter_ns);
        (mux.gate).resume_charging(ran, plan.nr_running, self.clock.time(plan.charged_ns));
        limiter.take_back(&plan.pmi, self.clock);
        Served {
            accesses: plan.accesses,
            interrupts: plan.pmi.raised.saturating_sub(plan.pmi.is_retracted.into()),
        }
    }
}
