//! One event's total, and where its counts come from.

use crate::estimate::Estimator;
use crate::event::Event;
use crate::loss::{LossKind, Losses};
use crate::source::{Health, Meter, NO_ALARM};

/// Sweeps after which an unused stream gives its counter back.
const IDLE_SWEEPS: u8 = 5;

pub(super) enum MeterState {
    Metered {
        meter: Box<dyn Meter>,
        /// The meter's count at the last reading, and the count at which it will fire.
        count: u64,
        alarm: u64,
    },
    /// The source has not been asked since a counter last came free.
    Unasked,
    /// Our other streams hold the counters; this one is estimated until its turn.
    Waiting,
    /// The host has left us no counter.
    Starved,
    Unsupported,
}

impl MeterState {
    pub(super) fn new(meter: Box<dyn Meter>) -> Self {
        Self::Metered {
            meter,
            count: 0,
            alarm: NO_ALARM,
        }
    }
}

pub(super) struct Stream {
    pub(super) event: Event,
    pub(super) meter: MeterState,
    /// Whether a running counter counts this event.
    pub(super) active: bool,
    /// Whether one will, from the next [`super::Multiplexer::activate`].
    pub(super) wanted: bool,
    pub(super) idle_sweeps: u8,
    /// The lower, the better its claim to a counter.
    pub(super) ticket: u64,
    pub(super) total: u64,
    /// Its growth between the last two readings, if it had a meter all the while.
    pub(super) measured: Option<u64>,
    /// Only while alarms are being set: the distance to its next interrupt.
    pub(super) nearest: u64,
    pub(super) estimator: Estimator,
}

impl Stream {
    pub(super) fn new(event: Event, ticket: u64) -> Self {
        Self {
            event,
            meter: MeterState::Unasked,
            active: false,
            wanted: false,
            idle_sweeps: 0,
            ticket,
            total: 0,
            measured: None,
            nearest: NO_ALARM,
            estimator: Estimator::default(),
        }
    }

    /// Whether it only keeps its place, until another event needs one.
    pub(super) fn has_expired(&self) -> bool {
        self.idle_sweeps > IDLE_SWEEPS
    }

    pub(super) fn is_metered(&self) -> bool {
        matches!(self.meter, MeterState::Metered { .. })
    }

    pub(super) fn slot(&self) -> Option<u8> {
        match &self.meter {
            MeterState::Metered { meter, .. } => meter.slot(),
            _ => None,
        }
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.active && matches!(self.meter, MeterState::Waiting)
    }

    /// Whether its alarm comes after an interrupt that is due in so many events.
    #[inline]
    pub(super) fn is_late_for(&self, distance: u64) -> bool {
        matches!(self.meter, MeterState::Metered { count, alarm, .. }
            if count.saturating_add(distance) < alarm)
    }

    /// Whether it is active, and turns out to have lost its meter since the last reading.
    pub(super) fn is_unseated(&mut self) -> bool {
        self.read(&mut Losses::default()).is_some() && self.active && !self.is_metered()
    }

    /// Adds what the meter has counted to the total, and returns it.
    #[inline]
    pub(super) fn read(&mut self, losses: &mut Losses) -> Option<u64> {
        let MeterState::Metered { meter, count, .. } = &mut self.meter else {
            return None;
        };
        let reading = meter.read();
        let growth = reading.count.saturating_sub(*count);
        *count += growth;
        self.total = self.total.wrapping_add(growth);
        let lost = match reading.health {
            Health::Counting => None,
            Health::Throttled => Some(LossKind::Throttled),
            Health::Stolen => {
                self.meter = MeterState::Unasked;
                Some(LossKind::Stolen)
            }
        };
        if let Some(kind) = lost.filter(|_| self.active) {
            losses.note(kind, Some(self.event));
        }
        Some(growth)
    }
}
