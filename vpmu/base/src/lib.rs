//! What the VMM, the profiler and the broker have in common, so that none has to link another.

pub mod elf;
pub mod framing;
mod switches;

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

pub use switches::{ExitCost, Switches, UNKNOWN_EXIT, plain_exit_name};

/// Asks a vCPU's thread for a sample of its guest.
pub const SAMPLE_SIGNAL: nix::sys::signal::Signal = nix::sys::signal::Signal::SIGPROF;

/// Nanoseconds of `CLOCK_MONOTONIC`, which is the clock of all samples.
pub fn now() -> u64 {
    let time = nix::time::clock_gettime(nix::time::ClockId::CLOCK_MONOTONIC);
    std::time::Duration::from(time.expect("Linux has a monotonic clock")).as_nanos() as u64
}

/// Reads a thread's `schedstat` anew: its nanoseconds on a CPU, those waiting for one, and how often it got one.
pub fn schedstat(file: &File) -> io::Result<[u64; 3]> {
    let mut text = [0; 64];
    let length = file.read_at(&mut text, 0)?;
    let text = String::from_utf8_lossy(&text[..length]);
    let numbers = Vec::from_iter(text.split_whitespace().map_while(|word| word.parse().ok()));
    (numbers.first_chunk().copied()).ok_or(io::ErrorKind::InvalidData.into())
}
