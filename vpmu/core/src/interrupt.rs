//! Decides when an overflow may send the guest its PMI.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::allowance::{Allowance, Gate};
use crate::loss::{LossKind, Losses};
use crate::plan::{Clock, abi};
use crate::rate::RateLimiter;

/// The most overflow interrupts that one vCPU gets, averaged over time.
pub const MAX_INTERRUPTS_PER_SECOND: u32 = 20_000;

/// How far ahead of the cap a burst may run. Sampling by frequency starts with one.
const BURST: Duration = Duration::from_millis(100);
/// A guest that has not restarted its PMU by now is not in its handler any more.
const SERVICE_LIMIT: Duration = Duration::from_millis(100);
/// The most handler time that one interrupt is charged for.
const LONGEST_HANDLER: Duration = Duration::from_millis(10);
/// In a storm, handlers get one part in this many of the vCPU's time.
const STORM_SHARE: u32 = 4;

/// The local APIC's performance counter entry, LVTPC.
pub trait InterruptSink {
    /// A failure of the host.
    type Error;

    /// Interrupts the vCPU in the way that the entry asks for.
    fn raise(&mut self) -> Result<Delivery, Self::Error>;
}

/// What became of an interrupt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// It is on its way to the guest.
    Delivered,
    /// The entry is masked, so the interrupt is gone, as on hardware.
    Masked,
}

/// A rate of overflow interrupts that several vCPUs share. It is touched only for an interrupt.
#[derive(Debug)]
pub struct InterruptPool {
    /// Nanoseconds that each interrupt costs.
    interval: AtomicU64,
    limiter: Mutex<RateLimiter>,
}

impl InterruptPool {
    const SHUT: u64 = u64::MAX;

    /// A pool with no limit yet.
    pub fn new(_now: Instant) -> Self {
        Self {
            interval: AtomicU64::new(0),
            limiter: Mutex::new(RateLimiter::new(BURST)),
        }
    }

    /// Sets the rate, which may be zero or infinite.
    pub fn set_rate(&self, per_second: f64) {
        self.interval.store((1e9 / per_second) as u64, Relaxed);
    }

    /// Takes one interrupt out, or says when to try again.
    fn draw(&self, now: Instant) -> Result<(), Instant> {
        // The rate may change before then.
        let latest_retry = now + BURST;
        let cost = match self.interval.load(Relaxed) {
            Self::SHUT => return Err(latest_retry),
            nanoseconds => Duration::from_nanos(nanoseconds),
        };
        let mut limiter = self.limiter.lock().unwrap_or_else(PoisonError::into_inner);
        limiter.forgive(now, cost);
        if let Some(until) = limiter.blocked_until(now) {
            return Err(until.min(latest_retry));
        }
        limiter.charge(now, cost);
        Ok(())
    }
}

fn capped_rate(allowance: &Allowance) -> u32 {
    (allowance.interrupts_per_second).min(MAX_INTERRUPTS_PER_SECOND)
}

pub(crate) enum Verdict {
    Raise,
    /// Until when, if an interrupt is wanted.
    Wait(Option<Instant>),
}

/// Keeps one interrupt in service at a time, and the rate under its cap.
///
/// Hardware masks LVTPC until the handler is done. KVM's APIC gives us no safe way to do
/// that, so we wait instead for the write with which the handler restarts the PMU.
pub(crate) struct PmiLimiter {
    /// What getting an interrupt to the guest is taken to cost, in multiples of its handler.
    delivery: u32,
    /// What each interrupt costs, at the present cap.
    interval: Duration,
    in_service_since: Option<Instant>,
    raised_at: Option<Instant>,
    rate: RateLimiter,
    /// When the last handler ended, until the next interrupt is wanted.
    serviced_at: Option<Instant>,
    /// How long the last two handlers took.
    handlers: [Duration; 2],
    /// Whether the pending interrupt has been reported as held back.
    is_capped: bool,
    /// Whether a program ran on for the last interrupt's branch stack. Then there is no storm,
    /// however long a handler takes to read that.
    pub(crate) had_program_stack: bool,
}

impl Default for PmiLimiter {
    fn default() -> Self {
        Self {
            delivery: 0,
            interval: Duration::ZERO,
            in_service_since: None,
            raised_at: None,
            rate: RateLimiter::new(BURST),
            serviced_at: None,
            handlers: Default::default(),
            is_capped: false,
            had_program_stack: false,
        }
    }
}

impl PmiLimiter {
    /// For handlers that make only one exit. Delivery then takes most of the time, and would pass
    /// for the guest's own work.
    pub(crate) fn for_quick_handlers() -> Self {
        Self {
            delivery: 3,
            ..Self::default()
        }
    }

    pub(crate) fn verdict(
        &mut self,
        is_wanted: bool,
        now: Instant,
        gate: &mut Gate,
        losses: &mut Losses,
    ) -> Verdict {
        let was_capped = std::mem::take(&mut self.is_capped);
        if !is_wanted {
            return Verdict::Wait(None);
        }
        // The handler of the last interrupt may deal with this overflow too.
        let service_ends = self.in_service_since.map(|since| since + SERVICE_LIMIT);
        if let Some(until) = service_ends.filter(|&until| until > now) {
            return Verdict::Wait(Some(until));
        }
        let rate = capped_rate(&gate.allowance);
        self.interval = Duration::from_secs(1) / rate.max(1);
        self.charge_for_storm(now);
        let until = match (self.rate.blocked_until(now), &gate.allowance.pool) {
            _ if rate == 0 => None,
            (Some(until), _) => Some(until),
            (None, Some(pool)) if let Err(until) = pool.draw(now) => Some(until),
            (None, _) => return Verdict::Raise,
        };
        self.is_capped = true;
        if !was_capped {
            gate.consumption.held_back += 1;
            losses.note(LossKind::RateCapped, None);
        }
        Verdict::Wait(until)
    }

    /// Masked interrupts are charged too: they cost the host as much.
    pub(crate) fn raised(&mut self, now: Instant, delivery: Delivery) {
        self.raised_unwatched(now);
        self.in_service_since = (delivery == Delivery::Delivered).then_some(now);
    }

    /// For an interrupt whose handler makes no exit.
    pub(crate) fn raised_unwatched(&mut self, now: Instant) {
        self.rate.charge(now, self.interval);
        self.raised_at = Some(now);
    }

    /// When an interrupt can no longer be part of a storm, so that its handler need not be timed.
    pub(crate) fn calm_from(&self) -> Option<Instant> {
        let gap = Some(self.calm_gap()).filter(|gap| !gap.is_zero())?;
        Some(self.raised_at? + gap)
    }

    fn calm_gap(&self) -> Duration {
        2 * self.handler()
    }

    /// What an interrupt takes the guest. The shorter of two, since the host may have preempted one.
    fn handler(&self) -> Duration {
        let [earlier, last] = self.handlers;
        (earlier.min(last) * (1 + self.delivery)).min(LONGEST_HANDLER)
    }

    /// Lets the host's module send the interrupts that we would send at once, at no surcharge.
    pub(crate) fn lend(&self, pmi: &mut abi::Pmi, allowance: &Allowance, clock: Clock) {
        let ns = |span: Duration| span.as_nanos() as u64;
        let at = |time: Option<Instant>| time.map_or(0, |time| clock.ns(time));
        let (rate, is_quick) = (capped_rate(allowance), self.delivery > 0);
        // The module knows only its own vCPU.
        let is_shared = (allowance.pool.as_ref()).is_some_and(|it| it.interval.load(Relaxed) != 0);
        let rested = at(self.serviced_at.map(|at| at + self.handler()));
        *pmi = abi::Pmi {
            not_before_ns: match self.calm_from() {
                _ if rate == 0 || is_shared => u64::MAX,
                calm if is_quick => calm.map_or(u64::MAX, |calm| clock.ns(calm).max(rested)),
                _ => rested,
            },
            gap_ns: if is_quick { ns(self.calm_gap()) } else { 0 },
            interval_ns: ns(Duration::from_secs(1) / rate.max(1)),
            paid_up_ns: at(self.rate.paid_up),
            burst_ns: ns(BURST),
            raised_ns: at(self.in_service_since),
            serviced_ns: 0,
            handler_ns: self.handlers.map(ns),
            raised: 0,
            signalled: 0,
            is_in_service: self.is_in_service().into(),
            is_retracted: 0,
        };
    }

    pub(crate) fn take_back(&mut self, pmi: &abi::Pmi, clock: Clock) {
        if pmi.raised > 0 {
            self.rate.paid_up = Some(clock.time(pmi.paid_up_ns));
            self.raised_at = Some(clock.time(pmi.raised_ns));
            (self.in_service_since, self.serviced_at) = (self.raised_at, None);
        }
        if pmi.serviced_ns > 0 {
            self.serviced_at = Some(clock.time(pmi.serviced_ns));
        }
        if pmi.is_in_service == 0 || pmi.is_retracted != 0 {
            self.in_service_since = None;
        }
        self.handlers = pmi.handler_ns.map(Duration::from_nanos);
    }

    pub(crate) fn is_in_service(&self) -> bool {
        self.in_service_since.is_some()
    }

    pub(crate) fn set_in_service(&mut self, is_in_service: bool, now: Instant) {
        self.in_service_since = is_in_service.then_some(now);
    }

    pub(crate) fn serviced(&mut self, now: Instant) {
        if let Some(since) = self.in_service_since.take() {
            self.serviced_at = Some(now);
            self.handlers = [self.handlers[1], now.saturating_duration_since(since)];
        }
    }

    /// Where VM exits are expensive, the fixed cap would still let a guest do nothing but take
    /// interrupts. So one that comes sooner after a handler than the handler took costs more.
    fn charge_for_storm(&mut self, now: Instant) {
        let Some(serviced_at) = self.serviced_at.take() else {
            return;
        };
        let handler = self.handler();
        if now < serviced_at + handler && !self.had_program_stack {
            self.rate
                .surcharge((handler * STORM_SHARE).saturating_sub(self.interval));
        }
    }
}
