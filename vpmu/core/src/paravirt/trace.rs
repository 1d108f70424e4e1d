//! The paravirtual branch trace, which goes into spans of physical memory that the guest lends.

use std::collections::VecDeque;

use zerocopy::IntoBytes;

use super::GuestRam;
use super::abi::{RECORD_SIZE, Span, TraceReading};
use crate::event::Rings;
use crate::follow::Branch;

#[derive(Default)]
pub(super) struct Trace {
    /// None while it is stopped.
    pub(super) rings: Rings,
    /// What is left of each. None is empty.
    pub(super) spans: VecDeque<Span>,
    pub(super) reading: TraceReading,
    /// The spans have been used up, and the guest has not yet lent more.
    pub(super) is_full: bool,
}

impl Trace {
    pub(super) fn start(&mut self, rings: Rings, spans: &[Span]) {
        self.rings = rings;
        self.spans.clear();
        self.spans
            .extend(spans.iter().filter(|span| span.records > 0));
        self.is_full = false;
        if !rings.is_empty() {
            self.reading = TraceReading::default();
        }
    }

    pub(super) fn distance_to_interrupt(&self) -> Option<u64> {
        self.spans
            .iter()
            .map(|span| span.records)
            .reduce(u64::saturating_add)
    }

    /// Returns how many it had no place for.
    pub(super) fn record(&mut self, mut branches: &[Branch], ram: &impl GuestRam) -> u64 {
        while let Some(span) = self.spans.front_mut()
            && let Some(fitting) = branches.get(..branches.len().min(span.records as usize))
            && !fitting.is_empty()
        {
            if ram.write(span.address, fitting.as_bytes()).is_err() {
                break;
            }
            let count = fitting.len() as u64;
            branches = &branches[fitting.len()..];
            self.reading.recorded = self.reading.recorded.wrapping_add(count);
            span.address = span.address.wrapping_add(count * RECORD_SIZE);
            span.records -= count;
            self.spans.pop_front_if(|span| span.records == 0);
            self.is_full = self.spans.is_empty();
        }
        self.reading.dropped = self.reading.dropped.wrapping_add(branches.len() as u64);
        branches.len() as u64
    }
}
