//! Adds to a library's error the remedy that only the command line can name.

use std::io::ErrorKind;

use tallyvm_machine::snapshot::Error as SnapshotError;
use tallyvm_machine::{BootError, DiskError, Error};

/// The error with its causes, and then its remedy.
pub(crate) fn describe(error: &anyhow::Error) -> String {
    match error.chain().find_map(remedy) {
        Some(remedy) => format!("{error:#}; {remedy}"),
        None => format!("{error:#}"),
    }
}

const NO_JAIL: &str = "--no-jail does without";

fn remedy(error: &(dyn std::error::Error + 'static)) -> Option<&'static str> {
    if let Some(error) = error.downcast_ref() {
        return of_the_machine(error);
    }
    if let Some(error) = error.downcast_ref() {
        return of_a_boot(error);
    }
    if let Some(error) = error.downcast_ref() {
        return of_a_snapshot(error);
    }
    match error.downcast_ref() {
        Some(vpmu_broker::Error::State(..)) => Some("give --state a folder that you may write to"),
        Some(vpmu_broker::Error::Etcd(_)) => Some("check its members, --etcd and the certificates"),
        _ => (error.is::<tallyvm_jail::Error>() || error.is::<tallyvm_jail::ConfineError>())
            .then_some(NO_JAIL),
    }
}

fn of_the_machine(error: &Error) -> Option<&'static str> {
    match error {
        Error::KvmAbsent(_) => Some("`--lab auto` runs the guest on an emulated host instead"),
        Error::NoProcesses => Some("leave --pid out"),
        Error::Jail(_) => Some(NO_JAIL),
        Error::Disk(DiskError::Open { .. }) => Some("check the value of --disk"),
        Error::Boot(error) => of_a_boot(error),
        Error::Snapshot(error) => of_a_snapshot(error),
        _ => None,
    }
}

fn of_a_boot(error: &BootError) -> Option<&'static str> {
    Some(match error {
        BootError::Unreadable { what: "initrd", .. } => "check the path given to --initrd",
        BootError::Unreadable { .. } => "check the path given to --kernel",
        BootError::NoRoom { .. } => "raise --memory",
        BootError::LongCmdline { .. } => "shorten --append",
        _ => "without --kernel, the default one boots",
    })
}

fn of_a_snapshot(error: &SnapshotError) -> Option<&'static str> {
    Some(match error {
        SnapshotError::Shares => {
            "only a guest with --disk, --initrd or a bare-metal kernel, and no command or --share, has snapshots"
        }
        SnapshotError::Read(_, cause) if cause.kind() == ErrorKind::PermissionDenied => {
            "only its owner may read a snapshot, so `chown -R` it"
        }
        SnapshotError::Read(..) => "give --restore a folder that `tallyvm snapshot` wrote",
        SnapshotError::OwnCopy(_)
        | SnapshotError::OtherDisk { .. }
        | SnapshotError::DiskInUse { .. } => "--disk says where a disk is",
        SnapshotError::Count(..) => "each is a --disk or a --net",
        _ => return None,
    })
}
