//! Lending meters to the host's module, which may give them to other events.

use super::stream::MeterState;
use super::{Multiplexer, StreamId};
use crate::event::Event;

/// A meter that has a slot, and its event.
pub(crate) struct Loan {
    pub(crate) slot: u8,
    pub(crate) event: Event,
    pub(crate) is_active: bool,
    pub(crate) count: u64,
    pub(crate) alarm: u64,
}

impl Multiplexer {
    pub(crate) fn encode(&self, event: Event) -> Option<(u32, u64)> {
        self.source.encode(event)
    }

    /// `None` if an active event has no meter with a slot.
    pub(crate) fn loans(&self) -> Option<impl Iterator<Item = Loan>> {
        let can_lend = (self.streams.iter()).all(|it| !it.active || it.slot().is_some());
        let loans = self.streams.iter().filter_map(|stream| match stream.meter {
            MeterState::Metered { count, alarm, .. } => Some(Loan {
                slot: stream.slot()?,
                event: stream.event,
                is_active: stream.active,
                count,
                alarm,
            }),
            _ => None,
        });
        can_lend.then_some(loans)
    }

    /// Takes the meters back as they are now. `used` has the slots that have been active.
    pub(crate) fn take_back(&mut self, loans: impl Iterator<Item = Loan>, used: u32) {
        let mut moved = Vec::new();
        for loan in loans {
            let Some(index) = (self.streams.iter()).position(|it| it.slot() == Some(loan.slot))
            else {
                continue;
            };
            let stream = &mut self.streams[index];
            if stream.event == loan.event {
                self.settle(index, &loan, used);
            } else {
                stream.active = false;
                moved.push((
                    std::mem::replace(&mut stream.meter, MeterState::Unasked),
                    loan,
                ));
            }
        }
        for (meter, loan) in moved {
            let StreamId(index) = self.want(loan.event, None);
            let stream = &mut self.streams[index];
            (stream.meter, stream.wanted) = (meter, false);
            stream.estimator.begin_turn();
            self.settle(index, &loan, u32::MAX);
        }
    }

    /// The meters have counted on since the module last read them, so no alarm may be moved before
    /// the next reading. Call it last, since [`Self::activate`] takes them to be fresh.
    pub(crate) fn mark_unread(&mut self) {
        self.is_stale = true;
    }

    fn settle(&mut self, index: usize, loan: &Loan, used: u32) {
        let stream = &mut self.streams[index];
        if let MeterState::Metered { count, alarm, .. } = &mut stream.meter {
            (*count, *alarm) = (loan.count, loan.alarm);
        }
        stream.active = loan.is_active;
        if used >> loan.slot & 1 != 0 {
            stream.idle_sweeps = 0;
        }
    }
}
