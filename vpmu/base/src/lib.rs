//! What the VMM, the profiler and the broker have in common, so that none has to link another.

pub mod elf;
pub mod framing;
mod switches;

pub use switches::{ExitCost, Switches, UNKNOWN_EXIT, plain_exit_name};

/// Asks a vCPU's thread for a sample of its guest.
pub const SAMPLE_SIGNAL: nix::sys::signal::Signal = nix::sys::signal::Signal::SIGPROF;

/// Nanoseconds of `CLOCK_MONOTONIC`, which is the clock of all samples.
pub fn now() -> u64 {
    let time = nix::time::clock_gettime(nix::time::ClockId::CLOCK_MONOTONIC);
    std::time::Duration::from(time.expect("Linux has a monotonic clock")).as_nanos() as u64
}
