//! Records VMs, and the host around them.
//!
//! | Module | Job |
//! |---|---|
//! | `collector`, `local`, `sampler`, `exits`, `stream` | open the events, and empty their rings and the VMs' feeds |
//! | `plan`, `budget` | choose the sample period, and keep sampling's own cost down |
//! | `resolver`, `subject`, `scribe` | join overflows and guest samples, on a thread of their own, and write the recording |
//! | `guest`, `processes`, `host_kernel` | know whose code is where |
//! | `guest_files`, `perf_map` | read what only the guest has |
//! | `frames`, `unwind`, `cfi` | walk and name user stacks, the guest's and the host's alike |

mod budget;
mod cfi;
mod collector;
mod duty;
mod exits;
mod frames;
mod guest;
mod guest_files;
mod host_kernel;
mod local;
mod perf_map;
mod plan;
mod processes;
mod resolver;
mod sampler;
mod scribe;
mod stream;
mod subject;
mod unwind;

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use nix::unistd::Pid;

pub use collector::Recorder;
pub(crate) use guest::places;
pub use plan::Rate;

use crate::Event;

type Out = vpmu_profile::recording::Writer<Box<dyn Write + Send>>;

const KERNEL: &str = "[kernel]";
const UNKNOWN: &str = "[unknown]";

/// How to record.
#[derive(Clone, Debug)]
pub struct Options {
    /// `None` is cycles, or the clock on a host without counters.
    pub event: Option<Event>,
    /// How often to sample it.
    pub rate: Rate,
    /// A folder with more files to take symbols and unwind tables from.
    pub symbols: Option<PathBuf>,
    /// Whether the host's CPU is emulated.
    pub emulated: bool,
}

/// A VM that has agreed to be recorded.
pub struct Target {
    /// Its name in the recording.
    pub name: String,
    /// Its VMM's process, whose vCPU threads are named `vcpu0`, `vcpu1` and so on.
    pub vmm: Pid,
    /// Where its guest samples arrive. When our side is shut down, the VMM detaches and hangs up.
    pub feed: UnixStream,
    /// The host's folders that the guest can see.
    pub folders: Vec<PathBuf>,
    /// The file that the guest was booted from.
    pub kernel: PathBuf,
}

/// A VM that a [`Recorder`] has attached.
#[derive(Clone, Copy)]
pub struct Subject(resolver::Key);

/// What a recording came to.
#[derive(Debug)]
pub struct Totals {
    /// The samples written.
    pub samples: u64,
    /// The samples known to be lost.
    pub lost: u64,
    /// Whether [`Options::symbols`] held a file of the wrong build. A note says which.
    pub had_wrong_symbols: bool,
}
