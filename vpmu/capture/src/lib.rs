//! Samples and counts VMs from their host, by state.
//!
//! A [`Recorder`] writes a recording, and a [`Meter`] counts. Both open perf events on a VMM's
//! threads with the caller's own privileges, so the VMM needs none.
//!
//! Each state has an event of its own, so a sample's state is the one at its overflow, however late
//! the interrupt. An overflow on a vCPU's thread also sends it [`SNAPSHOT_SIGNAL`], which the VMM
//! answers with a snapshot on its [feed](vpmu_guest::feed).

mod count;
mod error;
mod event;
mod exits;
mod names;
mod probe;
mod record;
mod switches;
mod threads;

pub use count::{Count, EventCounts, Meter};
pub use error::Error;
pub use event::Event;
pub use names::Namer;
pub use record::{Options, Rate, Recorder, Subject, Target, Totals};
pub use switches::SwitchMeter;
pub use threads::OWN_THREADS;

/// Asks a vCPU's thread for a snapshot.
pub const SNAPSHOT_SIGNAL: nix::sys::signal::Signal = nix::sys::signal::Signal::SIGPROF;

/// Nanoseconds of `CLOCK_MONOTONIC`, which is the clock of samples and snapshots.
pub fn now() -> u64 {
    let time = nix::time::clock_gettime(nix::time::ClockId::CLOCK_MONOTONIC);
    std::time::Duration::from(time.expect("Linux has a monotonic clock")).as_nanos() as u64
}
