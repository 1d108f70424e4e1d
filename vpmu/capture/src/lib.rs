//! Samples and counts VMs from their host, by state.
//!
//! A [`Recorder`] writes a recording, and a [`EventCounter`] counts. Both open perf events on a VMM's
//! threads with the caller's own privileges, so the VMM needs none.
//!
//! Each state has an event of its own, so a sample's state is the one at its overflow, however late
//! the interrupt. An overflow on a vCPU's thread also sends it [`SAMPLE_SIGNAL`], which the VMM
//! answers with a guest sample on its [feed](vpmu_guest::feed).

mod count;
mod error;
mod event;
mod exits;
mod names;
mod probe;
mod record;
mod threads;

pub use count::{Count, EventCounter, EventCounts};
pub use error::Error;
pub use event::Event;
pub use names::Namer;
pub use record::{Options, Rate, Recorder, Subject, Target, Totals};
pub use threads::OWN_THREADS;
pub use vpmu_base::{SAMPLE_SIGNAL, now};

/// The former name of [`SAMPLE_SIGNAL`].
#[deprecated(note = "renamed to `SAMPLE_SIGNAL`")]
pub const SNAPSHOT_SIGNAL: nix::sys::signal::Signal = SAMPLE_SIGNAL;

/// The former name of [`EventCounter`].
#[deprecated(note = "renamed to `EventCounter`")]
pub type Meter = EventCounter;

/// The former name of [`vpmu_source::SwitchCounter`].
#[deprecated(note = "now `vpmu_source::SwitchCounter`")]
pub type SwitchMeter = vpmu_source::SwitchCounter;
