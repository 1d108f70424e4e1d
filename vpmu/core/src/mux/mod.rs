//! Shares the source's meters among the events that the guest wants.
//!
//! Each distinct event is a stream with a total that only grows. A stream keeps its meter
//! when the guest stops counting, so that the next start costs no system call.

mod loan;
mod stream;

use std::time::{Duration, Instant};

use crate::allowance::{Allowance, Gate};
use crate::event::{Architectural, Event, EventKind, Rings};
use crate::follow::Retired;
use crate::loss::{LossKind, Losses};
use crate::paravirt::MAX_COUNTERS;
use crate::source::{Meter, NO_ALARM, Refusal, Source};
pub(crate) use loan::Loan;
use stream::{MeterState, Stream};

/// How often the events that wait for a counter get one.
const TURN: Duration = Duration::from_millis(8);
/// How often meters are checked for theft, and idle ones aged.
const SWEEP: Duration = Duration::from_millis(100);
/// The same under a plan. Each sweep then costs a return to user space, and the module sees a theft.
const SWEEP_UNDER_A_PLAN: Duration = Duration::from_millis(500);
/// Bounds what a guest that cycles through events can make us hold. Those that are active and
/// those that are about to be must fit.
const MAX_STREAMS: usize = 2 * MAX_COUNTERS as usize;

/// Names a stream for as long as that is active.
#[derive(Clone, Copy)]
pub(crate) struct StreamId(usize);

pub(crate) struct Multiplexer {
    source: Box<dyn Source>,
    streams: Vec<Stream>,
    tickets: u64,
    /// The source's run time at the last reading, kept only while a stream is waiting.
    contended_since: Option<Duration>,
    /// How many meters we held at the last `Busy`. It avoids an open that would fail, which is slow.
    full_at: Option<usize>,
    next_turn: Option<Instant>,
    next_sweep: Option<Instant>,
    /// Whether the guest may have run since the active streams were read.
    is_stale: bool,
    pub(crate) has_plan: bool,
    /// Whether what the meters count is not the guest's.
    pub(crate) drops_counts: bool,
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
            is_stale: false,
            has_plan: false,
            drops_counts: false,
            losses: Losses::default(),
            gate: Gate::default(),
        }
    }

    pub(crate) fn source(&mut self) -> &mut dyn Source {
        &mut *self.source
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
        self.full_at = None;
        for stream in &mut self.streams {
            if is_over || matches!(stream.meter, MeterState::Waiting | MeterState::Starved) {
                stream.meter = MeterState::Unasked;
            }
        }
    }

    /// The losses that go on, although they are noted only once.
    pub(crate) fn standing_losses(&self) -> Vec<LossKind> {
        let is_unsupported =
            |it: &Stream| !it.has_expired() && matches!(it.meter, MeterState::Unsupported);
        let unsupported =
            (self.streams.iter().any(is_unsupported)).then_some(LossKind::Unsupported);
        Vec::from_iter(unsupported.into_iter().chain(self.gate.standing_refusal()))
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
        if self.source.is_exact() {
            return;
        }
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

    /// Whether the guest may open the event. The source may have no counter for it now.
    pub(crate) fn can_open(&mut self, event: Event) -> bool {
        // Many tools give up if they cannot open cycles. Starting them reports the loss.
        if self.source.is_exact() && event.kind == EventKind::Architectural(Architectural::Cycles) {
            return true;
        }
        let has_it = |stream: &Stream| stream.event == event && stream.is_metered();
        self.streams.iter().any(has_it) || self.open(event).err() != Some(Refusal::Unsupported)
    }

    /// Brings the totals of the active streams up to date.
    pub(crate) fn read_active(&mut self) {
        self.is_stale = false;
        let elapsed = self.contended_since.as_mut().map(|since| {
            let now = self.source.run_time();
            now.saturating_sub(std::mem::replace(since, now))
        });
        for stream in self.streams.iter_mut().filter(|stream| stream.active) {
            let mut growth = stream.read(&mut self.losses);
            if let (true, Some(events)) = (self.drops_counts, &mut growth) {
                stream.total = stream.total.wrapping_sub(std::mem::take(events));
            }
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

    /// Has the next [`Self::activate`] make this event active. It is `likely` to have that stream.
    #[inline]
    pub(crate) fn want(&mut self, event: Event, likely: Option<StreamId>) -> StreamId {
        let is_it = |stream: &Stream| stream.event == event && !stream.has_expired();
        let index = match likely {
            Some(StreamId(index)) if self.streams.get(index).is_some_and(is_it) => index,
            _ => (self.streams.iter().position(is_it)).unwrap_or_else(|| self.add_stream(event)),
        };
        self.streams[index].wanted = true;
        StreamId(index)
    }

    /// Makes exactly the wanted events active. Call [`Self::read_active`] first.
    pub(crate) fn activate(&mut self) {
        self.gate.end_programming();
        self.is_stale = false;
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
        let could_use_one = |it: &Stream| {
            it.active && matches!(it.meter, MeterState::Unasked | MeterState::Waiting)
        };
        let mut ticket = 0;
        while let Some(index) = self.next_after(ticket, could_use_one) {
            let stream = &self.streams[index];
            ticket = stream.ticket;
            if !stream.is_waiting() || self.idle_holder().is_some() {
                self.streams[index].meter = self.ask(stream.event);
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

    /// Opens a meter, unless that costs an active stream its own: perf seats the older of two
    /// events first, though the other is running.
    fn open(&mut self, event: Event) -> Result<Box<dyn Meter>, Refusal> {
        let meter = self.source.open(event)?;
        let unseated = self.streams.iter_mut().position(Stream::is_unseated);
        let Some(stream) = unseated.map(|index| &mut self.streams[index]) else {
            return Ok(meter);
        };
        drop(meter);
        // The guest has not run since, so nothing is lost.
        stream.meter = (self.source.open(stream.event)).map_or_else(
            |_| {
                self.losses.note(LossKind::Stolen, Some(stream.event));
                MeterState::Unasked
            },
            MeterState::new,
        );
        Err(Refusal::Busy)
    }

    /// Opens a meter, evicting idle streams until there is room.
    fn ask(&mut self, event: Event) -> MeterState {
        let (meter, loss) = loop {
            let (held, idle) = (self.meters(), self.idle_holder());
            let is_full = idle.is_some() && self.full_at.is_some_and(|full| held >= full);
            let meter = match held < self.gate.allowance.meters.into() && !is_full {
                true => self.open(event),
                false => Err(Refusal::Busy),
            };
            if matches!(meter, Err(Refusal::Busy)) {
                self.full_at = Some(held);
            }
            match (meter, idle) {
                (Ok(meter), _) => return MeterState::new(meter),
                (Err(Refusal::Unsupported), _) => {
                    break (MeterState::Unsupported, LossKind::Unsupported);
                }
                (Err(Refusal::Busy), Some(idle)) => self.streams[idle].meter = MeterState::Unasked,
                (Err(Refusal::Busy), None) if self.streams.iter().any(Stream::is_metered) => {
                    break (MeterState::Waiting, LossKind::Multiplexed);
                }
                (Err(Refusal::Busy), None) => break (MeterState::Starved, LossKind::Starved),
            }
        };
        self.losses.note(loss, Some(event));
        meter
    }

    /// Whether [`Self::set_alarms`] would move an alarm without knowing its meter's count.
    ///
    /// An alarm is due at a count, but a meter takes a distance from now. Measured from an old
    /// reading, that would postpone it by all the events since.
    #[inline]
    pub(crate) fn needs_reading(
        &self,
        mut distances: impl Iterator<Item = (StreamId, u64)>,
    ) -> bool {
        self.is_stale && distances.any(|(id, distance)| self.streams[id.0].is_late_for(distance))
    }

    /// Whether the guest has run since the meters were read.
    pub(crate) fn is_stale(&self) -> bool {
        self.is_stale
    }

    /// Sets each meter's alarm, given how far each counter of its event is from interrupting.
    /// It is the last call before the guest runs.
    ///
    /// An alarm that is too early stays: it costs one needless exit at most, where
    /// moving it would cost a system call at every context switch in the guest.
    pub(crate) fn set_alarms(&mut self, distances: impl Iterator<Item = (StreamId, u64)>) {
        // No alarm is further away, so a counter that only counts has no say.
        for (id, distance) in distances.filter(|&(_, distance)| distance < NO_ALARM) {
            let stream = &mut self.streams[id.0];
            stream.nearest = stream.nearest.min(distance);
        }
        for stream in &mut self.streams {
            let distance = std::mem::replace(&mut stream.nearest, NO_ALARM);
            if let MeterState::Metered {
                meter,
                count,
                alarm,
            } = &mut stream.meter
                && (*alarm <= *count || *count + distance < *alarm)
            {
                *alarm = *count + distance;
                meter.set_alarm(distance);
            }
        }
        self.is_stale = true;
    }

    /// When [`Self::tick`] next has work to do.
    #[inline]
    pub(crate) fn next_tick(&mut self, now: Instant) -> Option<Instant> {
        if self.streams.is_empty() {
            self.next_sweep = None;
            return None;
        }
        let sweep = *self.next_sweep.get_or_insert_with(|| {
            let is_starved = |it: &Stream| matches!(it.meter, MeterState::Starved);
            match self.has_plan && !self.streams.iter().any(is_starved) {
                true => now + SWEEP_UNDER_A_PLAN,
                false => now + SWEEP,
            }
        });
        Some(match self.contended_since {
            Some(_) => sweep.min(*self.next_turn.get_or_insert_with(|| now + TURN)),
            None => sweep,
        })
    }

    /// Does the periodic work that is due. Read all streams first.
    pub(crate) fn tick(&mut self, now: Instant) {
        if self.is_contended() && self.next_turn.take_if(|due| *due <= now).is_some() {
            self.rotate();
        }
        if self.next_sweep.take_if(|due| *due <= now).is_some() {
            self.sweep();
        }
        // Opening and closing meters is not the guest's time.
        self.contended_since = None;
        self.schedule();
    }

    fn sweep(&mut self) {
        self.full_at = None;
        for stream in self.streams.iter_mut().filter(|it| !it.has_expired()) {
            stream.idle_sweeps += u8::from(!stream.active);
            if stream.has_expired()
                || matches!(stream.meter, MeterState::Waiting | MeterState::Starved)
            {
                stream.meter = MeterState::Unasked;
            }
        }
        while self.streams.pop_if(|last| last.has_expired()).is_some() {}
    }

    /// Has the streams that have waited longest change places with those that have had their turn.
    fn rotate(&mut self) {
        let last = self.tickets;
        while let Some(next) = self.next_after(0, |it| it.is_waiting() && it.ticket <= last)
            && let Some(done) = self.next_after(0, Stream::is_metered)
        {
            self.streams[next].meter = MeterState::Unasked;
            self.tickets += 1;
            let stream = &mut self.streams[done];
            (stream.meter, stream.ticket) = (MeterState::Waiting, self.tickets);
            if stream.active {
                self.losses.note(LossKind::Multiplexed, Some(stream.event));
            }
        }
    }
}
