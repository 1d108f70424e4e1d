//! The paravirtual PMU: batches of commands in a page of the guest's, and a doorbell.
//!
//! A VMM makes one [`Paravirt`] per vCPU, traps writes to [`DOORBELL`], and otherwise drives it as
//! it would a [`Vpmu`](crate::Vpmu). Its interrupt must be an NMI. `docs/paravirt.md` has the ABI.

pub(crate) mod abi;
mod counters;
mod interrupt;
mod plan;
mod saved;
mod trace;

use std::time::Instant;

use zerocopy::IntoBytes;

use crate::allowance::{Allowance, Consumption};
use crate::event::{Event, Rings, Vendor};
use crate::follow::{self, Branch, BranchCounts, Followed, Headroom, LinearMemory, Retired};
use crate::interrupt::{InterruptSink, PmiLimiter, Verdict};
use crate::loss::{Loss, LossKind};
use crate::model::Fault;
use crate::mux::Multiplexer;
use crate::source::Source;
use crate::stack::BranchStack;
use abi::{Batch, Command, Doorbell, Refusal};
use counters::{Counters, LONGEST_GAP, Program};
pub use saved::Saved;
use trace::Trace;

/// The MSR that the guest writes.
pub const DOORBELL: u32 = 0x5456_4d00;
/// The most counters that a vCPU can have.
pub const MAX_COUNTERS: u8 = 16;

/// The guest's RAM, by physical address. An access that is not wholly within it is a fault.
pub trait GuestRam {
    /// Copies from it.
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), Fault>;

    /// Copies to it.
    fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Fault>;

    /// Where this process has the page at `address`. A [`Plan`](crate::Plan) needs that.
    fn host_address(&self, _address: u64) -> Option<usize> {
        None
    }
}

/// One vCPU's PMU. Every method is for that vCPU's thread, between two runs of the guest.
pub struct Paravirt<R> {
    ram: R,
    vendor: Vendor,
    /// The page of the last doorbell.
    page: u64,
    /// Commands are read once, since another vCPU can change the page at any time.
    commands: Box<[u8; abi::COMMANDS_SIZE]>,
    counters: Counters,
    /// `None` if it is not on offer.
    trace: Option<Trace>,
    dropped: u64,
    /// Likewise.
    stack: Option<BranchStack>,
    mux: Multiplexer,
    limiter: PmiLimiter,
}

impl<R: GuestRam> Paravirt<R> {
    /// A PMU with 1 to [`MAX_COUNTERS`] counters, whose raw events are `vendor`'s.
    pub fn new(counters: u8, vendor: Vendor, source: Box<dyn Source>, ram: R) -> Self {
        Self {
            page: 0,
            commands: Box::new([0; _]),
            counters: Counters::new(counters),
            trace: None,
            dropped: 0,
            stack: None,
            mux: Multiplexer::new(source),
            limiter: PmiLimiter::for_quick_handlers(),
            vendor,
            ram,
        }
    }

    /// The same with a branch trace, which takes a [follower](Followed).
    pub fn with_branch_trace(self) -> Self {
        let trace = Some(Trace::default());
        Self { trace, ..self }
    }

    /// The same with branch stacks, which also take a follower.
    pub fn with_branch_stacks(self) -> Self {
        let stack = Some(BranchStack::default());
        Self { stack, ..self }
    }

    /// Holds the guest to these limits from now on.
    pub fn set_allowance(&mut self, allowance: Allowance, now: Instant) {
        self.counters.advance(&mut self.mux, now);
        self.mux.set_allowance(allowance);
        self.reprogram();
    }

    /// Its source, for the calls around each run of the guest.
    pub fn source(&mut self) -> &mut dyn Source {
        self.mux.source()
    }

    /// What the guest has had, as of the last entry.
    pub fn consumption(&self) -> Consumption {
        self.mux.gate.consumption
    }

    /// The losses that go on now, although they were reported only when they began.
    pub fn standing_losses(&self) -> Vec<LossKind> {
        self.mux.standing_losses()
    }

    fn reprogram(&mut self) {
        self.counters.ration(&mut self.mux);
        self.mux.activate();
        self.counters.review(&self.mux);
        if self
            .trace
            .as_ref()
            .is_some_and(|trace| !trace.rings.is_empty())
        {
            self.mux.admits_trace();
        }
    }

    /// The guest's write to [`DOORBELL`].
    pub fn ring(&mut self, value: u64, now: Instant) -> Result<(), Fault> {
        let Doorbell {
            page,
            length,
            resumes,
        } = Doorbell::decode(value)?;
        // An empty batch must name a real page too.
        self.ram
            .read(page + abi::COMMANDS, &mut self.commands[..length.max(1)])?;
        let batch = Batch::new(&mut self.commands[..length])?;

        self.counters.advance(&mut self.mux, now);
        batch.answer(|command| {
            execute(
                command,
                self.vendor,
                &mut self.counters,
                &mut self.trace,
                &mut self.mux,
            )
        });
        if length > 0 {
            self.reprogram();
            self.ram
                .write(page + abi::COMMANDS, &self.commands[..length])?;
        } else if !self.counters.are_all_metered() {
            self.reprogram();
        }
        if resumes {
            self.counters.resume();
            self.limiter.serviced(now);
        }
        self.page = page;
        self.publish()
    }

    /// Whether [`Self::retire`] could have any effect.
    pub fn counts_instructions(&self) -> bool {
        self.counters.events().any(Event::is_instructions)
    }

    /// Counts an instruction that the VMM carried out, after its effect.
    pub fn retire(&mut self, ring: Rings) {
        self.counters.retire(ring, Retired::ONE);
    }

    /// Looks for overflows and losses. Call it when an alarm has brought the vCPU out.
    pub fn poll(&mut self, now: Instant) {
        self.counters.advance(&mut self.mux, now);
        self.mux.read_idle();
    }

    /// Raises the interrupt if one is due, and sets the source's alarms.
    /// Returns when to call again, even if the guest would not have exited by then.
    pub fn before_entry<S: InterruptSink>(
        &mut self,
        now: Instant,
        nmi: &mut S,
    ) -> Result<Option<Instant>, S::Error> {
        if self.mux.next_tick(now).is_some_and(|due| due <= now) {
            self.poll(now);
            self.mux.tick(now);
            self.counters.review(&self.mux);
        }
        if self.mux.needs_reading(self.counters.distances()) {
            self.counters.advance(&mut self.mux, now);
        }
        let is_full = self.trace.as_ref().is_some_and(|trace| trace.is_full);
        let has_waited = self.stack.as_ref().is_some_and(BranchStack::is_begun);
        let verdict = match has_waited || is_full && !self.counters.are_paused {
            // Held back, this one would cost records; and it costs the host no interrupt of its own.
            true => Verdict::Raise,
            false => self.limiter.verdict(
                self.counters.wants_interrupt(),
                now,
                &mut self.mux.gate,
                &mut self.mux.losses,
            ),
        };
        let retry = match verdict {
            Verdict::Wait(until) => until,
            Verdict::Raise if !self.publish_stack() => None,
            Verdict::Raise => self.interrupt(now, is_full, nmi).map(|()| None)?,
        };
        // Under a plan, sweeps are too rare to time a pause.
        let watch = (self.counters.are_paused && self.mux.has_plan).then(|| now + LONGEST_GAP);
        let retry = retry.into_iter().chain(watch).min();
        self.mux.set_alarms(self.counters.distances());
        self.mux.gate.charge(self.counters.admitted.into(), now);
        Ok(retry.into_iter().chain(self.mux.next_tick(now)).min())
    }

    /// The losses since the last call. The guest sees those too that cost it a counter.
    pub fn take_losses(&mut self) -> impl Iterator<Item = Loss> {
        self.mux.losses.drain()
    }

    fn publish(&self) -> Result<(), Fault> {
        if let Some(trace) = &self.trace {
            self.ram
                .write(self.page + abi::TRACE_READING, trace.reading.as_bytes())?;
        }
        self.ram.write(
            self.page + abi::READINGS,
            self.counters.readings().as_bytes(),
        )
    }
}

impl<R: GuestRam> Followed for Paravirt<R> {
    fn traced_rings(&self) -> Rings {
        let is_on = !self.counters.are_paused && self.mux.gate.allowance.branch_trace;
        let trace = self.trace.as_ref().filter(|_| is_on);
        trace.map_or(Rings::empty(), |trace| trace.rings)
    }

    fn counted_rings(&self) -> Rings {
        match self.counters.are_paused {
            true => Rings::empty(),
            false => self.mux.metered_rings(),
        }
    }

    fn headroom(&self, ring: Rings, _: &dyn LinearMemory) -> Headroom {
        let instructions = follow::nearest(self.counters.distances(), &self.mux, ring);
        let records = self.trace.as_ref().and_then(Trace::distance_to_interrupt);
        Headroom {
            instructions,
            records: records.unwrap_or(u64::MAX),
        }
    }

    fn credit(&mut self, ring: Rings, retired: Retired) {
        self.counters.retire(ring, retired);
        self.mux.note_followed(ring);
    }

    fn credit_branches(&mut self, ring: Rings, counts: &BranchCounts) {
        (self.counters).credit(ring, |event| counts.count_of(event.kind));
    }

    /// Both ends must be traced, so that a trace of user mode shows nothing of the kernel.
    fn record(&mut self, branches: &[Branch], from: Rings, to: Rings, _: &dyn LinearMemory) {
        if self.traced_rings().contains(from | to)
            && let Some(trace) = &mut self.trace
            && let dropped @ 1.. = trace.record(branches, &self.ram)
        {
            self.dropped += dropped;
            self.mux.losses.note(LossKind::BranchesDropped, None);
        }
    }

    fn branch_stack(&mut self) -> Option<&mut BranchStack> {
        self.stack.as_mut()
    }

    fn set_translated(&mut self, is_on: bool) {
        self.counters.advance(&mut self.mux, Instant::now());
        self.mux.drops_counts = is_on;
    }

    fn take_dropped(&mut self) -> u64 {
        std::mem::take(&mut self.dropped)
    }
}

fn execute(
    command: Command,
    vendor: Vendor,
    counters: &mut Counters,
    trace: &mut Option<Trace>,
    mux: &mut Multiplexer,
) -> Result<(), Refusal> {
    let absent = !counters.mask();
    match command {
        Command::Probe(event) => {
            let event = event.decode(vendor)?;
            let is_countable = mux.gate.offers(event, &mut mux.losses) && mux.can_open(event);
            is_countable.then_some(()).ok_or(Refusal::Unsupported)
        }
        Command::Start(start, reloads) => {
            let event = start.event.decode(vendor);
            let bit = 1u32.checked_shl(start.counter).unwrap_or(u32::MAX);
            if (bit | start.peers) & absent != 0 || event == Err(Refusal::Invalid) {
                return Err(Refusal::Invalid);
            }
            let program = Program {
                event: event.ok(),
                stream: None,
                period: start.period,
                peers: start.peers,
                name: Some(start.event),
                reloads,
            };
            counters.start(start.counter as usize, program);
            Ok(())
        }
        Command::Stop(stop) if stop.counters & absent != 0 || stop.reserved != 0 => {
            Err(Refusal::Invalid)
        }
        Command::Stop(stop) => {
            counters.stop(stop.counters);
            Ok(())
        }
        Command::Trace(command, _) if command.reserved != 0 => Err(Refusal::Invalid),
        Command::Trace(command, spans) => {
            let trace = trace.as_mut().ok_or(Refusal::Unsupported)?;
            trace.start(abi::rings(command.rings)?, spans);
            Ok(())
        }
    }
}
