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

use std::io::Read;

use crate::devices::virtio::Disk;
pub use crate::error::SnapshotError as Error;

pub use load::Snapshot;
pub use receive::{Destination, receive};
pub(crate) use send::send;
#[cfg(feature = "fuzzing")]
pub(crate) use state::seal;

const STATE: &str = "state";
const MEMORY: &str = "memory";
const KERNEL: &str = "kernel";
const INITRD: &str = "initrd";

fn disk_name(index: usize) -> String {
    format!("disk{index}.img")
}

/// Refuses a writable disk that is some snapshot's own copy.
pub fn check_not_saved(disk: &Disk) -> Result<(), Error> {
    let path = disk.path();
    let is_named_so = || {
        let name = path.file_name()?.to_str()?;
        let index = name.strip_prefix("disk")?.strip_suffix(".img")?;
        index.parse::<usize>().ok()
    };
    let mut start = [0; state::MAGIC.len()];
    let is_saved = is_named_so().is_some()
        && crate::boot::open(&path.with_file_name(STATE))
            .is_ok_and(|(mut file, _)| file.read_exact(&mut start).is_ok())
        && start == state::MAGIC.as_bytes();
    match is_saved && disk.keeps_writes() {
        true => Err(Error::OwnCopy(path.into())),
        false => Ok(()),
    }
}
