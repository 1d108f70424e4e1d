//! What the core asks of whatever really counts.

use std::time::Duration;

use crate::event::Event;

/// The alarm distance that stands for "never".
pub const NO_ALARM: u64 = 1 << 46;

/// A supply of counts for one vCPU. It is only called while that vCPU is out of the guest.
pub trait Source {
    /// Starts counting from zero, with no alarm.
    fn open(&mut self, event: Event) -> Result<Box<dyn Meter>, Refusal>;

    /// How long the vCPU has run. Multiplexed counts are scaled by it.
    fn run_time(&mut self) -> Duration;
}

/// One running count. Dropping it gives its physical counter back.
pub trait Meter {
    /// The count so far, which never goes down.
    fn read(&mut self) -> Reading;

    /// Asks that the vCPU leave the guest after this many more events, in place of any
    /// earlier alarm. The VMM then calls [`Vpmu::poll`](crate::Vpmu::poll).
    fn set_alarm(&mut self, events: u64);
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
