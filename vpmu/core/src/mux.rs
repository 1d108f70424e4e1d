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
use crate::source::{Health, Meter, NO_ALARM, Refusal, Source};

/// How long a multiplexed event keeps a counter.
const TURN: Duration = Duration::from_millis(8);
/// How often meters are checked for theft, and idle ones aged.
const SWEEP: Duration = Duration::from_millis(100);
/// Sweeps after which an unused stream gives its counter back.
const IDLE_SWEEPS: u8 = 5;
/// Bounds what a guest that cycles through events can make us hold.
const MAX_STREAMS: usize = 24;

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
    idle_sweeps: u8,
    total: u64,
    /// Its growth between the last two readings, if it had a meter all the while.
    measured: Option<u64>,
    /// Only while alarms are being set: the distance to its next interrupt.
    nearest: u64,
    estimator: Estimator,
}

impl Stream {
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
    /// In the order of their claim to a counter.
    streams: Vec<Stream>,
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
    fn stream(&self, event: Event) -> Option<&Stream> {
        self.streams.iter().find(|stream| stream.event == event)
    }

    /// The event's total as of the last reading. Only its growth means anything.
    pub(crate) fn total(&self, event: Event) -> u64 {
        self.stream(event).map_or(0, |stream| stream.total)
    }

    pub(crate) fn is_metered(&self, event: Event) -> bool {
        self.stream(event).is_some_and(Stream::is_metered)
    }

    /// What the last [`Self::read_active`] added to the total, if all of it was measured.
    pub(crate) fn measured(&self, event: Event) -> Option<u64> {
        self.stream(event)?.measured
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
        self.is_metered(event) || self.source.open(event).err() != Some(Refusal::Unsupported)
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

    /// Makes exactly these events active. Call [`Self::read_active`] first.
    pub(crate) fn activate(&mut self, events: impl Iterator<Item = Event> + Clone) {
        let (mut wanted, mut has_new) = (0u64, false);
        for event in events.clone() {
            match self.streams.iter().position(|stream| stream.event == event) {
                Some(index) => wanted |= 1 << index,
                None => has_new = true,
            }
        }
        let mut lacks_a_meter = has_new;
        for (index, stream) in self.streams.iter_mut().enumerate() {
            let is_wanted = wanted >> index & 1 != 0;
            if is_wanted && !stream.active {
                stream.read(&mut self.losses);
                stream.idle_sweeps = 0;
            }
            stream.active = is_wanted;
            lacks_a_meter |= is_wanted && !stream.is_metered();
        }
        if !lacks_a_meter {
            self.contended_since = None;
            return;
        }
        for event in events {
            if self.stream(event).is_none() {
                self.add_stream(event);
            }
        }
        self.schedule();
    }

    fn add_stream(&mut self, event: Event) {
        if self.streams.len() >= MAX_STREAMS
            && let Some(idle) = self.streams.iter().position(|stream| !stream.active)
        {
            self.streams.remove(idle);
        }
        self.streams.push(Stream {
            event,
            supply: Supply::Unasked,
            active: true,
            idle_sweeps: 0,
            total: 0,
            measured: None,
            nearest: NO_ALARM,
            estimator: Estimator::default(),
        });
    }

    /// Finds a meter for each active stream that could now have one.
    fn schedule(&mut self) {
        for index in 0..self.streams.len() {
            let stream = &self.streams[index];
            let worth_asking = match stream.supply {
                Supply::Unasked => stream.active,
                Supply::Waiting => stream.active && self.idle_holder().is_some(),
                _ => false,
            };
            if worth_asking {
                self.streams[index].supply = self.ask(self.streams[index].event);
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
    pub(crate) fn set_alarms(&mut self, distances: impl Iterator<Item = (Event, u64)>) {
        // No alarm is further away, so a counter that only counts has no say.
        for (event, distance) in distances.filter(|&(_, distance)| distance < NO_ALARM) {
            if let Some(stream) = self.streams.iter_mut().find(|stream| stream.event == event) {
                stream.nearest = stream.nearest.min(distance);
            }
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
        self.streams.retain_mut(|stream| {
            stream.idle_sweeps += u8::from(!stream.active);
            if matches!(stream.supply, Supply::Starved) {
                stream.supply = Supply::Unasked;
            }
            stream.idle_sweeps <= IDLE_SWEEPS
        });
    }

    /// Sends the streams that have had their turn to the back of the queue.
    fn rotate(&mut self) {
        self.streams.sort_by_key(Stream::is_metered);
        for stream in &mut self.streams {
            if matches!(stream.supply, Supply::Metered { .. } | Supply::Waiting) {
                stream.supply = Supply::Unasked;
            }
        }
    }
}
