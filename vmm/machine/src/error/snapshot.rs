//! Why a snapshot cannot be made or run.

use std::io;
use std::path::PathBuf;

/// Why a snapshot cannot be made, or cannot be run.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum SnapshotError {
    #[error("its shared folders, or its command's streams, are state that the host holds")]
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
    #[error("cannot read {}: {}", .0.display(), .1)]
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
    #[error("{} is a snapshot's own copy, which the guest would change; copy it to a new file, and use that", .0.display())]
    OwnCopy(PathBuf),
    #[error("the disk {} is in use; end the VM that has it, or {remedy}", path.display())]
    DiskInUse { path: PathBuf, remedy: String },
    #[error(
        "the snapshot's guest was started with {0} {1} devices; give as many, or none to keep its own"
    )]
    Count(usize, &'static str),
    #[error("the snapshot's guest {0}; leave {1} out")]
    Differs(String, &'static str),
}
