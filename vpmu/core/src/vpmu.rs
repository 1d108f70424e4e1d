//! One vCPU's PMU: ties a model's registers to the counters, the multiplexer and the pacer.

use std::time::Instant;

use crate::bank::Bank;
use crate::event::Rings;
use crate::interrupt::{InterruptSink, Pacer, Verdict};
use crate::layout::Layout;
use crate::loss::Loss;
use crate::model::{self, Fault, Model};
use crate::mux::Multiplexer;
use crate::source::Source;

/// One vCPU's PMU. Every method is for that vCPU's thread, between two runs of the guest.
pub struct Vpmu {
    model: Box<dyn Model>,
    bank: Bank,
    mux: Multiplexer,
    pacer: Pacer,
    /// Whether a write since the last entry left the PMU running, as a handler's last one does.
    restarted: bool,
}

impl Vpmu {
    /// A PMU as after reset. It holds nothing of the source until the guest starts a counter.
    pub fn new(layout: Layout, source: Box<dyn Source>) -> Self {
        Self {
            model: model::new(layout),
            bank: Bank::new(&layout),
            mux: Multiplexer::new(source),
            pacer: Pacer::default(),
            restarted: false,
        }
    }

    /// The guest's RDMSR.
    pub fn read_msr(&mut self, msr: u32) -> Result<u64, Fault> {
        self.bank.advance(&mut self.mux);
        self.model.read(&self.bank, msr)
    }

    /// The guest's WRMSR.
    pub fn write_msr(&mut self, msr: u32, value: u64) -> Result<(), Fault> {
        self.bank.advance(&mut self.mux);
        self.model.write(&mut self.bank, msr, value)?;
        self.reprogram();
        self.restarted |= !self.model.is_frozen();
        Ok(())
    }

    /// The guest's RDPMC. The caller checks the privilege level against CR4.PCE.
    pub fn rdpmc(&mut self, index: u32) -> Result<u64, Fault> {
        self.bank.advance(&mut self.mux);
        let counter = self.model.rdpmc_counter(index);
        counter.and_then(|id| self.bank.value(id)).ok_or(Fault)
    }

    /// Whether [`Self::retire`] could have any effect.
    pub fn counts_instructions(&self) -> bool {
        self.bank.counts_instructions()
    }

    /// Counts an instruction that the VMM carried out, and the hardware so never saw.
    /// Call it after the instruction's effect: a WRMSR that starts a counter counts itself.
    pub fn retire(&mut self, ring: Rings) {
        self.bank.retire(&self.mux, ring);
    }

    /// Looks for overflows and losses. Call it when an alarm has brought the vCPU out.
    pub fn poll(&mut self) {
        self.bank.advance(&mut self.mux);
        self.mux.read_idle();
    }

    /// Raises the interrupt if one is due, and sets the source's alarms.
    /// Returns when to call again, even if the guest would not have exited by then.
    pub fn before_entry<S: InterruptSink>(
        &mut self,
        now: Instant,
        sink: &mut S,
    ) -> Result<Option<Instant>, S::Error> {
        if self.mux.next_tick(now).is_some_and(|due| due <= now) {
            self.poll();
            self.mux.tick(now);
        }
        if std::mem::take(&mut self.restarted) {
            self.pacer.serviced(now);
        }
        let retry = self.interrupt(now, sink)?;
        self.mux
            .set_alarms(|event| self.bank.distance_to_interrupt(event));
        Ok(retry.into_iter().chain(self.mux.next_tick(now)).min())
    }

    /// The losses since the last call.
    pub fn take_losses(&mut self) -> impl Iterator<Item = Loss> {
        self.mux.losses.drain()
    }

    fn reprogram(&mut self) {
        self.bank
            .program(&mut self.mux, |id| self.model.program(id));
    }

    /// Returns when to try again, if the interrupt must wait.
    fn interrupt<S: InterruptSink>(
        &mut self,
        now: Instant,
        sink: &mut S,
    ) -> Result<Option<Instant>, S::Error> {
        match self
            .pacer
            .verdict(self.bank.wants_interrupt(), now, &mut self.mux.losses)
        {
            Verdict::Wait(until) => Ok(until),
            Verdict::Raise => {
                self.bank.advance(&mut self.mux);
                self.bank.mark_signalled();
                self.pacer.raised(now, sink.raise()?);
                self.model.interrupting();
                self.reprogram();
                Ok(None)
            }
        }
    }
}
