//! The recording: an append-only stream of sized records. `docs/recording.md` has the layout.

mod decoder;
mod merger;
pub(crate) mod wire;
mod writer;

use std::io;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub(crate) use decoder::Decoder;
pub use merger::Merger;
pub use vpmu_base::{ExitCost, Switches};
pub use writer::Writer;

use crate::{Layer, State};

/// Why a recording cannot be read, or read further.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The file cannot be read.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// Not even the header was written.
    #[error("it is empty; make a recording with `tallyvm record`")]
    Empty,
    /// It is some other kind of file.
    #[error("it is not a tallyvm recording; make one with `tallyvm record`")]
    Foreign,
    /// Its format has this version, which is later than ours.
    #[error("it has format version {0}, but this tallyvm reads only version {ours}; use a newer tallyvm", ours = wire::VERSION)]
    Newer(u32),
    /// Zeros stand in place of the record at this offset, as after a crash of the host.
    #[error("the recording was cut short at byte {0}")]
    Zeroed(u64),
    /// The record at this offset makes no sense.
    #[error("the recording is damaged at byte {0}")]
    Damaged(u64),
}

/// One event, sampled on one VM or on the host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    /// The VM's name, or none for the host itself.
    pub vm: Option<String>,
    /// Such as `cycles`, `cpu-clock` or `rc0`.
    pub event: String,
    /// Events to a sample; nanoseconds for `cpu-clock`.
    pub period: u64,
    /// Whether the CPU was an emulated one.
    pub emulated: bool,
}

/// A program, a library, a kernel or a module.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Object {
    /// Whose it is.
    pub layer: Layer,
    /// Its path, or `[kernel]`, `[vdso]`, `[unknown]` or a module's name in brackets.
    pub path: String,
    /// As from [`Head::id`](crate::symbols::Head::id); empty if unknown.
    pub id: Vec<u8>,
}

impl Object {
    /// The last part of its path.
    pub(crate) fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    /// Where this machine may have it too. Only a file of the same build is ever used.
    pub(crate) fn own_path(&self) -> Option<PathBuf> {
        self.path.starts_with('/').then(|| self.path.clone().into())
    }

    pub(crate) fn is_in_user_mode(&self) -> bool {
        matches!(self.layer, Layer::GuestUser | Layer::HostUser)
    }

    pub(crate) fn is_kernel_image(&self) -> bool {
        self.path == "[kernel]"
    }
}

/// A [`Source`] that a [`Writer`] has written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SourceId(u32);

/// An [`Object`] that a [`Writer`] has written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ObjectId(u32);

/// An address in an object, with its name, that a [`Writer`] has written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FrameId(u32);

/// One overflow of a counter.
///
/// A hypervisor sample on a vCPU thread has the guest's process, and the guest's frames that led to
/// the exit before the host's. Other hypervisor and host samples have only the host's.
#[derive(Clone, Copy, Debug)]
pub struct Sample<'a> {
    /// The event that overflowed.
    pub source: SourceId,
    /// Nanoseconds of `CLOCK_MONOTONIC`.
    pub time: u64,
    /// The vCPU, if the thread runs one.
    pub vcpu: Option<u16>,
    /// The state at the overflow.
    pub state: State,
    /// The process.
    pub pid: u32,
    /// The thread.
    pub tid: u32,
    /// The process's name.
    pub comm: &'a str,
    /// The reason for the VM exit that the hypervisor was handling.
    pub exit: Option<&'a str>,
    /// The stack, outermost first. It may be empty.
    pub frames: &'a [FrameId],
}

/// The thread of a [`Sample`].
#[derive(Clone, Copy, Debug)]
pub struct Thread<'a> {
    /// Its name, if that is known.
    pub name: Option<&'a str>,
    /// Whether it is the host's, and not a guest's.
    pub is_host: bool,
}
