//! Reads a Linux guest's files from its page cache, for a profiler that cannot open them.
//!
//! The profiler sends [`Query`] after query, and each gets one [`Reply`]. A message is framed as in
//! the [feed](crate::feed).

use std::io::{self, Read, Write};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use vm_memory::GuestMemoryMmap;

use crate::Inspector;

/// The most bytes that one query may ask for.
pub const LONGEST_READ: u32 = 1 << 20;

/// A file of the guest's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum File {
    /// The one that a process has mapped at an address.
    Mapped {
        /// The process.
        pid: u32,
        /// The address.
        address: u64,
    },
    /// By its path from the root of the guest's first process.
    Path(String),
    /// The `/tmp/perf-PID.map` of a process, as that process names it.
    PerfMap(u32),
    /// A whole disk, by its index.
    Disk(u32),
}

/// A request for part of a file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Query {
    /// Which.
    pub file: File,
    /// From where.
    pub offset: u64,
    /// How much at most.
    pub length: u32,
}

impl Query {
    /// How many bytes answer it, from a file of this size.
    pub fn length_within(&self, size: u64) -> usize {
        let most = self.length.min(LONGEST_READ);
        size.saturating_sub(self.offset).min(most.into()) as usize
    }
}

/// `None` if the file was not found.
pub type Reply = Option<Part>;

/// What there is of the bytes that were asked for.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Part {
    /// Tells the file from another that has taken its place.
    pub identity: u64,
    /// Of the whole file.
    pub size: u64,
    /// They stop early at the file's end, and at a page that is not in the guest's memory.
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
}

impl Inspector {
    /// Answers a query for anything but a disk. The vCPUs may run meanwhile.
    pub fn read_file(&self, memory: &GuestMemoryMmap, query: &Query) -> Reply {
        self.linux()?.read_file(memory, query)
    }
}

/// Writes a query or a reply.
pub fn send(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut bytes = Vec::new();
    crate::feed::append(message, &mut bytes);
    to.write_all(&bytes)
}

/// Reads one.
pub fn receive<T: DeserializeOwned>(mut from: impl Read) -> io::Result<T> {
    let mut size = [0; 4];
    from.read_exact(&mut size)?;
    let size = Some(u32::from_le_bytes(size)).filter(|&size| size <= LONGEST_READ + 64);
    let mut body = vec![0; size.ok_or(io::ErrorKind::InvalidData)? as usize];
    from.read_exact(&mut body)?;
    postcard::from_bytes(&body).map_err(io::Error::other)
}
