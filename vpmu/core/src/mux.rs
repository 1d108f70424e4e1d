//! Shares the source's meters among the events that the guest wants.
//!
//! Each distinct event is a stream with a total that only grows. A stream keeps its meter
//! when the guest stops counting, so that the next start costs no system call.

use std::time::{Duration, Instant};

use crate::allowance::{Allowance, Gate};
use crate::estimate::Estimator;
use crate::event::{Event, Rings};
use crate::follow::Retired;
use crate::loss::{LossKind, Losses};
use crate::paravirt::MAX_COUNTERS;
use crate::source::{Health, Meter, NO_ALARM, Refusal, Source};

/// How long a multiplexed event keeps a counter.
const TURN: Duration = Duration::from_millis(8);
/// How often meters are checked for theft, and idle ones aged.
const SWEEP: Duration = Duration::from_millis(100);
/// Sweeps after which an unused stream gives its counter back.
const IDLE_SWEEPS: u8 = 5;
/// Bounds what a guest that cycles through events can make us hold. Those that are active and
/// those that are about to be must fit.
const MAX_STREAMS: usize = 2 * MAX_COUNTERS as usize;

/// Names a stream for as long as that is active.
#[derive(Clone, Copy)]
pub(crate) struct StreamId(usize);

enum Supply {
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

struct Stream {
    event: Event,
    supply: Supply,
    /// Whether a running counter counts this event.
    active: bool,
    /// Whether one will, from the next [`Multiplexer::activate`].
    wanted: bool,
    idle_sweeps: u8,
    /// The lower, the better its claim to a counter.
    ticket: u64,
    total: u64,
    /// Its growth between the last two readings, if it had a meter all the while.
    measured: Option<u64>,
    /// Only while alarms are being set: the distance to its next interrupt.
    nearest: u64,
    estimator: Estimator,
}

impl Stream {
    fn new(event: Event, ticket: u64) -> Self {
        Self {
            event,
            supply: Supply::Unasked,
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
    fn has_expired(&self) -> bool {
        self.idle_sweeps > IDLE_SWEEPS
    }

    fn is_metered(&self) -> bool {
        matches!(self.supply, Supply::Metered { .. })
    }

    fn is_waiting(&self) -> bool {
        self.active && matches!(self.supply, Supply::Waiting)
    }

    /// Adds what the meter has counted to the total, and returns it.
    #[inline]
    fn read(&mut self, losses: &mut Losses) -> Option<u64> {
        let Supply::Metered { meter, count, .. } = &mut self.supply else {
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
                self.supply = Supply::Unasked;
                Some(LossKind::Stolen)
            }
        };
        if let Some(kind) = lost.filter(|_| self.active) {
            losses.note(kind, Some(self.event));
        }
        Some(growth)
    }
}

pub(crate) struct Multiplexer {
    source: Box<dyn Source>,
    streams: Vec<Stream>,
    tickets: u64,
    /// The source's run time at the last reading, kept only while a stream is waiting.
    contended_since: Option<Duration>,
    /// How many meters we had when the source last had no more. Asking it in vain is dear.
    full_at: Option<usize>,
    next_turn: Option<Instant>,
    next_sweep: Option<Instant>,
    pub(crate) losses: Losses,
    pub(crate) gate: Gate,
}

impl Multiplexer {
    pub(crate) fn new(source: Box<dyn Source>) -> Self {
        Self {
            source,
            streams: Vec::with_capacity(MAX_STREAMS),
            tickets: 0,
            contended_since: None,
            full_at: None,
            next_turn: None,
            next_sweep: None,
            losses: Losses::default(),
            gate: Gate::default(),
        }
    }

    /// Whether a counter may run on this event, beside so many `others`.
    #[inline]
    pub(crate) fn admits(&mut self, event: Event, others: u8) -> bool {
        self.gate.admits(event, others, &mut self.losses)
    }

    pub(crate) fn admits_trace(&mut self) -> bool {
        self.gate.admits_trace(&mut self.losses)
    }

    /// Call [`Self::read_active`] before, and [`Self::activate`] after.
    pub(crate) fn set_allowance(&mut self, allowance: Allowance) {
        let is_over = self.meters() > allowance.meters.into();
        self.gate.set(allowance);
        for stream in &mut self.streams {
            if is_over || matches!(stream.supply, Supply::Waiting | Supply::Starved) {
                stream.supply = Supply::Unasked;
            }
        }
    }

    fn meters(&self) -> usize {
        self.streams
            .iter()
            .filter(|stream| stream.is_metered())
            .count()
    }

    #[inline]
    pub(crate) fn event(&self, id: StreamId) -> Event {
        self.streams[id.0].event
    }

    /// The total as of the last reading. Only its growth means anything.
    #[inline]
    pub(crate) fn total(&self, id: StreamId) -> u64 {
        self.streams[id.0].total
    }

    #[inline]
    pub(crate) fn is_metered(&self, id: StreamId) -> bool {
        self.streams[id.0].is_metered()
    }

    /// What the last [`Self::read_active`] added to the total, if all of it was measured.
    #[inline]
    pub(crate) fn measured(&self, id: StreamId) -> Option<u64> {
        self.streams[id.0].measured
    }

    /// The rings of the active events that have meters.
    pub(crate) fn metered_rings(&self) -> Rings {
        let metered = self
            .streams
            .iter()
            .filter(|it| it.active && it.is_metered());
        metered.map(|stream| stream.event.rings).collect()
    }

    /// Notes that active events which a follower cannot count are short in `ring`.
    pub(crate) fn note_followed(&mut self, ring: Rings) {
        for &Stream { event, .. } in self
            .streams
            .iter()
            .filter(|stream| stream.active && stream.is_metered())
        {
            if event.rings.contains(ring) && event.within(Retired::ONE).is_none() {
                self.losses.note(LossKind::Followed, Some(event));
            }
        }
    }

    /// Whether the source has the event at all, though it may have no counter for it now.
    pub(crate) fn can_count(&mut self, event: Event) -> bool {
        let has_it = |stream: &Stream| stream.event == event && stream.is_metered();
        self.streams.iter().any(has_it)
            || self.source.open(event).err() != Some(Refusal::Unsupported)
    }

    /// Brings the totals of the active streams up to date.
    pub(crate) fn read_active(&mut self) {
        let elapsed = self.contended_since.as_mut().map(|since| {
            let now = self.source.run_time();
            now.saturating_sub(std::mem::replace(since, now))
        });
        for stream in self.streams.iter_mut().filter(|stream| stream.active) {
            let growth = stream.read(&mut self.losses);
            stream.measured = growth.filter(|_| stream.is_metered());
            let Some(elapsed) = elapsed else { continue };
            match growth {
                Some(events) => stream.estimator.observe(events, elapsed),
                None if stream.is_waiting() => stream.estimator.miss(elapsed),
                None => continue,
            }
            stream.total = stream.total.wrapping_add(stream.estimator.take());
        }
    }

    /// Reads the idle streams too, since their alarms can still fire.
    pub(crate) fn read_idle(&mut self) {
        for stream in self.streams.iter_mut().filter(|stream| !stream.active) {
            stream.read(&mut self.losses);
        }
    }

    /// Has the next [`Self::activate`] make this event active.
    #[inline]
    pub(crate) fn want(&mut self, event: Event) -> StreamId {
        let is_it = |stream: &Stream| stream.event == event && !stream.has_expired();
        let known = self.streams.iter().position(is_it);
        let index = known.unwrap_or_else(|| self.add_stream(event));
        self.streams[index].wanted = true;
        StreamId(index)
    }

    /// Makes exactly the wanted events active. Call [`Self::read_active`] first.
    pub(crate) fn activate(&mut self) {
        let mut lacks_a_meter = false;
        for stream in &mut self.streams {
            let is_wanted = std::mem::take(&mut stream.wanted);
            if is_wanted && !stream.active {
                stream.read(&mut self.losses);
                stream.idle_sweeps = 0;
            }
            stream.active = is_wanted;
            lacks_a_meter |= is_wanted && !stream.is_metered();
        }
        match lacks_a_meter {
            true => self.schedule(),
            false => self.contended_since = None,
        }
    }

    #[cold]
    fn add_stream(&mut self, event: Event) -> usize {
        self.tickets += 1;
        let new = Stream::new(event, self.tickets);
        let is_full = self.streams.len() == MAX_STREAMS;
        let spare = (self.streams.iter_mut().enumerate())
            .filter(|(_, stream)| !stream.active && !stream.wanted)
            .filter(|(_, stream)| is_full || stream.has_expired())
            .max_by_key(|(_, stream)| stream.idle_sweeps);
        if let Some((index, stream)) = spare {
            *stream = new;
            return index;
        }
        self.streams.push(new);
        self.streams.len() - 1
    }

    /// Of the streams that pass the `test`, the first in the queue after this ticket.
    fn next_after(&self, ticket: u64, test: impl Fn(&Stream) -> bool) -> Option<usize> {
        let later = (self.streams.iter().enumerate())
            .filter(|(_, stream)| test(stream) && stream.ticket > ticket);
        let (index, _) = later.min_by_key(|(_, stream)| stream.ticket)?;
        Some(index)
    }

    /// Finds a meter for each active stream that could now have one.
    fn schedule(&mut self) {
        let could_use_one =
            |it: &Stream| it.active && matches!(it.supply, Supply::Unasked | Supply::Waiting);
        let mut ticket = 0;
        while let Some(index) = self.next_after(ticket, could_use_one) {
            let stream = &self.streams[index];
            ticket = stream.ticket;
            if !stream.is_waiting() || self.idle_holder().is_some() {
                self.streams[index].supply = self.ask(stream.event);
                if self.streams[index].is_metered() {
                    self.streams[index].estimator.begin_turn();
                }
            }
        }
        match (self.is_contended(), self.contended_since) {
            (true, None) => self.contended_since = Some(self.source.run_time()),
            (false, Some(_)) => self.contended_since = None,
            _ => {}
        }
    }

    fn is_contended(&self) -> bool {
        self.streams.iter().any(Stream::is_waiting)
    }

    /// The stream that has held a meter unused for longest.
    fn idle_holder(&self) -> Option<usize> {
        (0..self.streams.len())
            .filter(|&index| !self.streams[index].active && self.streams[index].is_metered())
            .max_by_key(|&index| self.streams[index].idle_sweeps)
    }

    /// Opens a meter, evicting idle streams until there is room.
    fn ask(&mut self, event: Event) -> Supply {
        let (supply, loss) = loop {
            let (held, idle) = (self.meters(), self.idle_holder());
            let is_full = idle.is_some() && self.full_at.is_some_and(|full| held >= full);
            let meter = match held < self.gate.allowance.meters.into() && !is_full {
                true => self.source.open(event),
                false => Err(Refusal::Busy),
            };
            if matches!(meter, Err(Refusal::Busy)) {
                self.full_at = Some(held);
            }
            match (meter, idle) {
                (Ok(meter), _) => {
                    return Supply::Metered {
                        meter,
                        count: 0,
                        alarm: NO_ALARM,
                    };
                }
                (Err(Refusal::Unsupported), _) => {
                    break (Supply::Unsupported, LossKind::Unsupported);
                }
                (Err(Refusal::Busy), Some(idle)) => self.streams[idle].supply = Supply::Unasked,
                (Err(Refusal::Busy), None) if self.streams.iter().any(Stream::is_metered) => {
                    break (Supply::Waiting, LossKind::Multiplexed);
                }
                (Err(Refusal::Busy), None) => break (Supply::Starved, LossKind::Starved),
            }
        };
        self.losses.note(loss, Some(event));
        supply
    }

    /// Sets each meter's alarm, given how far each counter of its event is from interrupting.
    ///
    /// An alarm that is too early stays: it costs one needless exit at most, where
    /// moving it would cost a system call at every context switch in the guest.
    pub(crate) fn set_alarms(&mut self, distances: impl Iterator<Item = (StreamId, u64)>) {
        for (id, distance) in distances {
            let stream = &mut self.streams[id.0];
            stream.nearest = stream.nearest.min(distance);
        }
        for stream in &mut self.streams {
            let distance = std::mem::replace(&mut stream.nearest, NO_ALARM);
            if let Supply::Metered {
                meter,
                count,
                alarm,
            } = &mut stream.supply
                && (*alarm <= *count || *count + distance < *alarm)
            {
                *alarm = *count + distance;
                meter.set_alarm(distance);
            }
        }
    }

    /// When [`Self::tick`] next has work to do.
    #[inline]
    pub(crate) fn next_tick(&mut self, now: Instant) -> Option<Instant> {
        if self.streams.is_empty() {
            self.next_sweep = None;
            return None;
        }
        let sweep = *self.next_sweep.get_or_insert(now + SWEEP);
        Some(match self.contended_since {
            Some(_) => sweep.min(*self.next_turn.get_or_insert(now + TURN)),
            None => sweep,
        })
    }

    /// Does the periodic work that is due. Read all streams first.
    pub(crate) fn tick(&mut self, now: Instant) {
        if self.next_sweep.take_if(|due| *due <= now).is_some() {
            self.sweep();
        }
        if self.is_contended() && self.next_turn.take_if(|due| *due <= now).is_some() {
            self.rotate();
        }
        // Opening and closing meters is not the guest's time.
        self.contended_since = None;
        self.schedule();
    }

    fn sweep(&mut self) {
        self.full_at = None;
        for stream in self.streams.iter_mut().filter(|it| !it.has_expired()) {
            stream.idle_sweeps += u8::from(!stream.active);
            if stream.has_expired() || matches!(stream.supply, Supply::Starved) {
                stream.supply = Supply::Unasked;
            }
        }
        while self.streams.pop_if(|last| last.has_expired()).is_some() {}
    }

    /// Sends the streams that have had their turn to the back of the queue.
    fn rotate(&mut self) {
        while let Some(index) = self.next_after(0, Stream::is_metered) {
            self.tickets += 1;
            let stream = &mut self.streams[index];
            (stream.supply, stream.ticket) = (Supply::Unasked, self.tickets);
        }
        for stream in &mut self.streams {
            if matches!(stream.supply, Supply::Waiting) {
                stream.supply = Supply::Unasked;
            }
        }
    }
}
