//! Counter sessions on `/dev/vpmu`, in a guest of tallyvm's `paravirt` model.
//!
//! ```no_run
//! use vpmu_session::{Config, Event, Session, Target};
//!
//! let session = Session::open()?;
//! let [counter] = session.allocate()?;
//! session.configure(&[(counter, Config::user(Event::INSTRUCTIONS))])?;
//! session.attach(Target::Caller)?;
//! session.start()?;
//! // The work.
//! session.stop()?;
//! println!("{:?}", session.read()?[counter].exact());
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! Errors are the driver's, which `docs/sessions.md` lists. A call that fails changes nothing.

mod sys;
mod trace;

use std::fs::File;
use std::io::{self, Read};
use std::ops::Index;
use std::os::fd::{AsFd, BorrowedFd};

use zerocopy::{FromBytes, IntoBytes};

use sys::{Command, MAX_COUNTERS};
pub use trace::{Record, TraceStatus, WhenFull};

/// One of a session's counters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Counter(u32);

/// What to count, by the `config` of Linux's `perf_event_attr`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// `PERF_TYPE_HARDWARE`
    Hardware(u64),
    /// `PERF_TYPE_HW_CACHE`
    Cache(u64),
    /// `PERF_TYPE_RAW`, in the encoding of the host's CPU.
    Raw(u64),
}

impl Event {
    /// Core cycles.
    pub const CYCLES: Self = Self::Hardware(0);
    /// Retired instructions.
    pub const INSTRUCTIONS: Self = Self::Hardware(1);
    /// Retired branches.
    pub const BRANCHES: Self = Self::Hardware(4);
}

bitflags::bitflags! {
    /// Where a counter counts.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Rings: u32 {
        /// This needs `CAP_PERFMON`.
        const KERNEL = 1;
        /// User mode.
        const USER = 2;
    }

    /// The state of a session.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct State: u32 {
        /// It has a target.
        const ATTACHED = 1;
        /// It counts whenever the target runs.
        const STARTED = 2;
        /// Its thread has exited or gained privileges, or its CPU has gone offline.
        const ENDED = 4;
        /// It has stopped, since a pinned perf event had its counters or another session the trace.
        const DISPLACED = 8;
    }
}

/// What a counter does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    /// What it counts.
    pub event: Event,
    /// Where.
    pub rings: Rings,
    /// Events between two [`Overflow`]s, or 0 for none.
    pub period: u64,
}

impl Config {
    /// Counts in user mode, with no overflows.
    pub fn user(event: Event) -> Self {
        Self {
            event,
            rings: Rings::USER,
            period: 0,
        }
    }
}

/// Whose events a session counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// The calling thread's.
    Caller,
    /// Those of a thread that the caller may ptrace.
    Thread(i32),
    /// All on one CPU. This needs `CAP_PERFMON`.
    Cpu(u16),
}

/// What a counter shows. It is never scaled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Count {
    /// The value last written, and the events counted since.
    pub value: u64,
    /// For how long the host counted it.
    pub counted_ns: u64,
    /// For how long the host had no counter for it.
    pub missed_ns: u64,
}

impl Count {
    /// The value, unless the host missed some of it.
    pub fn exact(&self) -> Option<u64> {
        (self.missed_ns == 0).then_some(self.value)
    }
}

/// A session's counts at one moment, indexed by [`Counter`].
#[derive(Clone, Debug)]
pub struct Counts {
    /// Its state just before.
    pub state: State,
    counts: [Count; MAX_COUNTERS],
}

impl Index<Counter> for Counts {
    type Output = Count;

    fn index(&self, counter: Counter) -> &Count {
        &self.counts[counter.0 as usize]
    }
}

/// A counter has reached the end of its period.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Overflow {
    /// Which.
    pub counter: Counter,
    /// Its value when the interrupt came.
    pub value: u64,
    /// How many periods have ended since its last overflow.
    pub periods: u64,
    /// The interrupted instruction, unless that is in a kernel which the counter does not count.
    pub ip: Option<u64>,
    /// The interrupted thread.
    pub tid: i32,
    /// Its CPU.
    pub cpu: u32,
    /// By `CLOCK_MONOTONIC`.
    pub time_ns: u64,
    /// Overflows just before this one that the driver had no room for.
    pub dropped: u32,
}

/// A session, which threads may share. Dropping it frees its counters.
#[derive(Debug)]
pub struct Session(File);

impl Session {
    /// A new session, with no counters and no target.
    pub fn open() -> io::Result<Self> {
        const REMEDY: &str = "there is no /dev/vpmu; run in a guest with --vpmu=model=paravirt, \
            and with the vpmu module loaded";
        File::open("/dev/vpmu")
            .map(Self)
            .map_err(|error| match error.kind() {
                io::ErrorKind::NotFound => io::Error::new(error.kind(), REMEDY),
                _ => error,
            })
    }

    /// How many counters could be allocated now.
    pub fn available(&self) -> io::Result<u32> {
        Ok(sys::call(self.as_fd(), |_: &mut sys::Info| ())?.available)
    }

    /// Takes `N` more counters from the supply, or fails with [`io::ErrorKind::ResourceBusy`].
    /// The session must be stopped.
    pub fn allocate<const N: usize>(&self) -> io::Result<[Counter; N]> {
        let ask = |call: &mut sys::Allocate| call.count = N.try_into().unwrap_or(u32::MAX);
        let mut mask = sys::call(self.as_fd(), ask)?.counters;
        Ok(std::array::from_fn(|_| {
            let lowest = Counter(mask.trailing_zeros());
            mask &= mask.wrapping_sub(1);
            lowest
        }))
    }

    /// Gives counters back.
    pub fn free(&self, counters: &[Counter]) -> io::Result<()> {
        let mask = counters
            .iter()
            .fold(0, |mask, Counter(index)| mask | 1 << index);
        sys::call(self.as_fd(), |call: &mut sys::Free| call.counters = mask).map(drop)
    }

    /// Changes what these counters do, all at once. They keep their values.
    pub fn configure(&self, configs: &[(Counter, Config)]) -> io::Result<()> {
        let fill = |call: &mut sys::Configure| {
            for &(
                Counter(index),
                Config {
                    event,
                    rings,
                    period,
                },
            ) in configs
            {
                let (kind, config) = match event {
                    Event::Hardware(config) => (0, config),
                    Event::Cache(config) => (3, config),
                    Event::Raw(config) => (4, config),
                };
                call.counters |= 1 << index;
                call.configs[index as usize] = sys::Config {
                    kind,
                    rings: rings.bits(),
                    config,
                    period,
                };
            }
        };
        sys::call(self.as_fd(), fill).map(drop)
    }

    /// Sets these counters' values, all at once, and starts their periods and times afresh.
    pub fn write(&self, values: &[(Counter, u64)]) -> io::Result<()> {
        let fill = |call: &mut sys::Write| {
            for &(Counter(index), value) in values {
                call.counters |= 1 << index;
                call.values[index as usize] = value;
            }
        };
        sys::call(self.as_fd(), fill).map(drop)
    }

    /// Reads every counter. It works while the session runs, and after it has ended.
    pub fn read(&self) -> io::Result<Counts> {
        let sys::Read { state, counts, .. } = sys::call(self.as_fd(), |_| ())?;
        let state = State::from_bits_retain(state);
        Ok(Counts { state, counts })
    }

    /// Gives the session its target. It stays stopped.
    pub fn attach(&self, target: Target) -> io::Result<()> {
        let fill = |call: &mut sys::Attach| {
            (call.target, call.id) = match target {
                Target::Caller => (sys::TARGET_THREAD, 0),
                Target::Thread(tid) => (sys::TARGET_THREAD, tid),
                Target::Cpu(cpu) => (sys::TARGET_CPU, cpu.into()),
            }
        };
        sys::call(self.as_fd(), fill).map(drop)
    }

    /// Stops the session, and lets go of its target. Its counters keep their values.
    pub fn detach(&self) -> io::Result<()> {
        sys::command(self.as_fd(), Command::Detach)
    }

    /// Starts all its counters at once.
    pub fn start(&self) -> io::Result<()> {
        sys::command(self.as_fd(), Command::Start)
    }

    /// Stops them at once.
    pub fn stop(&self) -> io::Result<()> {
        sys::command(self.as_fd(), Command::Stop)
    }

    /// Waits for messages, and returns the overflows among them: none, if a trace has reached its
    /// threshold. To wait for other things too, poll the session's descriptor.
    pub fn overflows(&self) -> io::Result<Vec<Overflow>> {
        let mut buffer = [0; 4096];
        let length = (&self.0).read(&mut buffer)?;
        Ok(parse(&buffer[..length]))
    }
}

impl AsFd for Session {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn parse(mut messages: &[u8]) -> Vec<Overflow> {
    let mut overflows = Vec::new();
    while let Ok((head, _)) = sys::Head::read_from_prefix(messages)
        && let Some(message) = messages.split_off(..head.size as usize)
        && let Some(body) = message.get(size_of::<sys::Head>()..)
    {
        if head.tag == sys::MESSAGE_OVERFLOW
            && let Ok((overflow, _)) = sys::Overflow::read_from_prefix(body)
        {
            overflows.push(Overflow {
                counter: Counter(overflow.counter),
                ip: (overflow.ip != 0).then_some(overflow.ip),
                value: overflow.value,
                periods: overflow.periods,
                tid: overflow.tid,
                cpu: overflow.cpu,
                time_ns: overflow.time_ns,
                dropped: overflow.dropped,
            });
        }
    }
    overflows
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_messages_and_fields_are_stepped_over() {
        let unknown: [u32; 4] = [16, 99, 0, 0];
        let mut longer = [0u32; 16];
        longer[..3].copy_from_slice(&[64, sys::MESSAGE_OVERFLOW, 5]);
        let overflows = parse([&unknown[..], &longer, &longer].concat().as_bytes());
        let seen: Vec<_> = overflows.iter().map(|it| (it.counter, it.ip)).collect();
        assert_eq!(seen, [(Counter(5), None); 2]);
    }
}
