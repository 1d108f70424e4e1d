//! What the core asks of whatever really counts.

use std::time::Duration;

use crate::event::{Event, EventKind, Rings};

/// The alarm distance that stands for "never".
pub const NO_ALARM: u64 = 1 << 46;

/// A meter of counts for one vCPU. It is only called while that vCPU is out of the guest.
pub trait Source {
    /// Starts counting from zero, with no alarm.
    fn open(&mut self, event: Event) -> Result<Box<dyn Meter>, Refusal>;

    /// How long the vCPU has run. Multiplexed counts are scaled by it.
    fn run_time(&mut self) -> Duration;

    /// Whether a follower credits every event that this source opens.
    fn is_exact(&self) -> bool {
        false
    }

    /// The guest may soon ask for these events. A source that is slow to open one can start now.
    fn expect_events(&mut self, _events: &[EventKind]) {}

    /// perf's type and config for the event, if a meter for it can have a [slot](Meter::slot).
    fn encode(&self, _event: Event) -> Option<(u32, u64)> {
        None
    }

    /// The VMM calls this right before it runs the guest.
    fn before_run(&mut self) -> std::io::Result<()> {
        Ok(())
    }

    /// The VMM calls this right after.
    fn after_run(&mut self) -> AfterRun {
        AfterRun::Nothing
    }

    /// Answers [`AfterRun::WantsRing`]. `None` if the vCPU is halted.
    fn observe_ring(&mut self, _ring: Option<Rings>) {}
}

/// What a source needs of the VMM after a run of the guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AfterRun {
    /// Nothing.
    Nothing,
    /// A meter has overflowed, perhaps without a signal. Call [`Vpmu::poll`](crate::Vpmu::poll).
    Poll,
    /// If a signal ended the run, call [`Source::observe_ring`].
    WantsRing,
}

/// One running count. Dropping it gives its physical counter back.
pub trait Meter {
    /// The count so far, which never goes down.
    fn read(&mut self) -> Reading;

    /// Sets the sample period: the vCPU is to leave the guest after this many more events. It
    /// replaces any earlier alarm. The VMM then calls [`Vpmu::poll`](crate::Vpmu::poll).
    fn set_alarm(&mut self, events: u64);

    /// Which of the host module's counters this is. A [`Plan`](crate::Plan) may restart that on
    /// another event.
    fn slot(&self) -> Option<u8> {
        None
    }
}

/// Why a source gave no meter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// It cannot count this event.
    Unsupported,
    /// It has no counter for the event just now.
    Busy,
}

/// What a meter shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reading {
    /// Events since the meter was opened.
    pub count: u64,
    /// Whether that is all of them.
    pub health: Health,
}

/// What befell a meter since it was last read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// It counted all the while.
    Counting,
    /// The host paused it for interrupting too often.
    Throttled,
    /// The host took its counter, and it will not count again.
    Stolen,
}
