//! Timers that signal the thread that made them, and that thread's CPU time.

use std::io;
use std::time::{Duration, Instant};

use nix::sys::signal::{SigEvent, SigevNotify, Signal};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::{ClockId, clock_gettime};

pub(crate) fn thread_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID)
        .expect("Linux has a clock for every thread")
        .into()
}

/// A one-shot timer that signals the calling thread.
pub(crate) struct ThreadTimer(Timer);

impl ThreadTimer {
    pub(crate) fn new(clock: ClockId, signal: Signal) -> io::Result<Self> {
        let event = SigEvent::new(SigevNotify::SigevThreadId {
            signal,
            thread_id: nix::unistd::gettid().as_raw(),
            si_value: 0,
        });
        Ok(Self(Timer::new(clock, event)?))
    }

    pub(crate) fn fire_after(&mut self, delay: Duration) -> io::Result<()> {
        // Zero would disarm it.
        let expiration = Expiration::OneShot(delay.max(Duration::from_nanos(1)).into());
        Ok(self.0.set(expiration, TimerSetTimeFlags::empty())?)
    }
}

/// Brings a vCPU out of the guest at a deadline, or sooner.
pub struct WakeTimer {
    timer: ThreadTimer,
    armed_for: Option<Instant>,
}

impl WakeTimer {
    /// A timer that sends `signal` to the calling thread.
    pub fn new(signal: Signal) -> io::Result<Self> {
        Ok(Self {
            timer: ThreadTimer::new(ClockId::CLOCK_MONOTONIC, signal)?,
            armed_for: None,
        })
    }

    /// Makes sure of a signal by `deadline`. An earlier one that is still to come will do,
    /// so call this again after each signal.
    #[inline]
    pub fn wake_by(&mut self, deadline: Instant, now: Instant) -> io::Result<()> {
        if self
            .armed_for
            .is_none_or(|armed| armed <= now || armed > deadline)
        {
            self.timer
                .fire_after(deadline.saturating_duration_since(now))?;
            self.armed_for = Some(deadline);
        }
        Ok(())
    }
}
