//! Snapshots. `docs/snapshots.md` has the format.
//!
//! A machine [sends](crate::Handle::snapshot) one as a stream, so that it need not be able to make
//! files. Another process [`receive`]s that into a folder, which is opened as a [`Snapshot`].

mod contents;
mod features;
mod load;
mod receive;
mod send;
mod state;
#[cfg(test)]
mod tests;

use std::io::{self, Read};
use std::path::{Path, PathBuf};

pub use load::Snapshot;
pub use receive::{Destination, receive};
pub(crate) use send::send;
pub(crate) use state::SavedVcpu;
#[cfg(feature = "fuzzing")]
pub(crate) use state::seal;

const STATE: &str = "state";
const MEMORY: &str = "memory";
const KERNEL: &str = "kernel";
const INITRD: &str = "initrd";

fn disk_name(index: usize) -> String {
    format!("disk{index}.img")
}

/// Whether this is a snapshot's copy of a disk, which nothing may change.
pub(crate) fn is_saved_disk(path: &Path) -> bool {
    let is_named_so = || {
        let name = path.file_name()?.to_str()?;
        let index = name.strip_prefix("disk")?.strip_suffix(".img")?;
        index.parse::<usize>().ok()
    };
    let mut start = [0; state::MAGIC.len()];
    is_named_so().is_some()
        && crate::boot::open(&path.with_file_name(STATE))
            .is_ok_and(|(mut file, _)| file.read_exact(&mut start).is_ok())
        && start == state::MAGIC.as_bytes()
}

fn remedy_for_reading(error: &io::Error) -> &'static str {
    match error.kind() {
        io::ErrorKind::PermissionDenied => "only its owner may read a snapshot, so `chown -R` it",
        _ => "give --restore a folder that `tallyvm snapshot` wrote",
    }
}

/// Why a snapshot cannot be made, or cannot be run.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error(
        "its shared folders, or its command's streams, are state that the host holds; only a guest \
         with --disk, --initrd or a bare-metal kernel, and no command or --share, has snapshots"
    )]
    Shares,
    #[error("{} is not empty; name a new folder", .0.display())]
    Occupied(PathBuf),
    #[error("{} is {}, which a snapshot cannot replace; name a new folder inside it", .0.display(), .1)]
    Irreplaceable(PathBuf, &'static str),
    #[error("another snapshot is being written to {}; name another folder", .0.display())]
    Busy(PathBuf),
    #[error("cannot write the snapshot {}: {}; name a folder with room, in one that you may write to", .0.display(), .1)]
    Write(PathBuf, io::Error),
    #[error("the VM broke the snapshot off: {0}")]
    BrokenOff(String),
    #[error("cannot read {}: {}; {}", .0.display(), .1, remedy_for_reading(.1))]
    Read(PathBuf, io::Error),
    #[error("the snapshot is damaged: {} {}; copy it again, or make another", .0.display(), .1)]
    Damaged(PathBuf, &'static str),
    #[error("the snapshot is damaged: what it says of its {0} does not add up; make another")]
    Inconsistent(&'static str),
    #[error("the snapshot has version {0} of the format; restore it with a later tallyvm")]
    Version(u32),
    #[error(
        "this host cannot run the snapshot: {0}; restore it on a host like the one that made it"
    )]
    Unrunnable(String),
    #[error("{} is not the disk as it was at the snapshot; {remedy}", path.display())]
    OtherDisk { path: PathBuf, remedy: String },
    #[error("{} is a snapshot's own copy, which the guest would change; copy it to a new file, and give that to --disk", .0.display())]
    OwnCopy(PathBuf),
    #[error("the disk {} is in use; end the VM that has it, or {remedy}", path.display())]
    DiskInUse { path: PathBuf, remedy: String },
    #[error(
        "the snapshot's guest was started with {0} --{1}; give as many, or none to keep its own"
    )]
    Count(usize, &'static str),
    #[error("the snapshot's guest {0}; leave {1} out")]
    Differs(String, &'static str),
}
