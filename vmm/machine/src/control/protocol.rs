//! What goes over a control connection: one request, then one response, and for some requests
//! a stream.
//!
//! A message is two little-endian `u32`s, the protocol's version and the body's size, and then
//! the body as JSON. Readers skip fields that they do not know and refuse requests that they do
//! not know, so adding either needs no new version.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use vpmu_base::framing::{self, BadHeader};
use vpmu_kvm::{LeaseStatus, VpmuStatus};

use super::Error;
use crate::stats::VcpuStats;

pub(super) const VERSION: u32 = 1;
pub(super) const MAX_BODY: usize = 256 << 10;

/// What a client asks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "kebab-case")]
pub enum Request {
    /// Answered by [`Response::Status`].
    Status,
    /// Answered by [`Response::Done`], perhaps before the VM has ended. A guest with a disk is
    /// asked to shut down the first time, and ended the second.
    Stop,
    /// Answered by [`Response::Done`] and a [snapshot](crate::snapshot::receive). The guest stands
    /// still until the client hangs up, or sends a byte to end it.
    Snapshot {
        /// Whether the guest is to go on, and will so change its disks.
        copies_disks: bool,
    },
    /// Answered by [`Response::Vcpus`].
    Vcpus,
    /// Answered by [`Response::Feed`], and then by the feed itself.
    Feed,
    /// Answered by [`Response::Done`] if the VM can use the host's module. Each byte from the
    /// client is then answered by a message with each vCPU's switch totals so far.
    Switches,
    /// For a VM that is [elsewhere](Response::Elsewhere): record yourself. Answered by
    /// [`Response::Done`] and the recording, which ends when the client shuts its side down.
    Record(Sampling),
    /// For a VM that is elsewhere: count for yourself. Answered by [`Response::Done`]. Each byte
    /// from the client is then answered by a message with the totals so far.
    Count {
        /// None means the best that the host has.
        events: Vec<String>,
        /// Whether to count the rest of its host too.
        host: bool,
    },
    /// Answered by [`Response::Done`] and a line of text for each branch, until the client shuts
    /// its side down. The last line is `end`.
    Trace {
        /// Only this process of the guest's.
        pid: Option<u32>,
        /// At most so many.
        branches: Option<u64>,
        /// For at most so long.
        duration: Duration,
    },
}

/// Further requests, since [`Request`] is closed to additions. On the socket they are all alike.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "kebab-case")]
#[non_exhaustive]
pub enum ExtraRequest {
    /// As [`Request::Feed`], and the feed also has the waits of the guest's threads.
    FeedWithWaits,
    /// As [`Request::Record`], likewise.
    RecordWithWaits(Sampling),
    /// For a client that has a feed. Answered by [`Response::Done`], and then each
    /// [query](vpmu_guest::files) for a file of the guest's is.
    Files,
    /// Answered by [`Response::Done`] once the guest stands still.
    Pause,
    /// Answered by [`Response::Done`].
    Resume,
    /// Answered by [`Response::Done`], and a message that says whether the guest runs, and which
    /// of its losses go on.
    Condition,
    /// Answered by [`Response::Done`], and a message with the totals of its vCPUs and devices.
    Totals,
    /// Answered by [`Response::Done`]. The connection is then the guest's serial port.
    Console,
    /// Answered by [`Response::Done`], and a message that says who the command is to run as. The
    /// connection is then a session with the guest's init.
    Exec {
        /// That of the session's protocol.
        version: u32,
    },
}

/// A request of either kind.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum AnyRequest {
    /// One of the first.
    Basic(Request),
    /// One of the further ones.
    Extra(ExtraRequest),
}

/// The options of `tallyvm record`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sampling {
    /// `None` means the best that the host has.
    pub event: Option<String>,
    /// Samples a second.
    pub frequency: Option<u64>,
    /// Events a sample.
    pub period: Option<u64>,
    /// A folder with more files to take symbols from.
    pub symbols: Option<PathBuf>,
    /// Whether to record the rest of the host too.
    pub host: bool,
}

/// What a VM answers. Its text is as trustworthy as the user who runs that VM.
#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "response", rename_all = "kebab-case")]
pub enum Response {
    /// The VM's state.
    Status(Status),
    /// Its vCPUs' running totals.
    Vcpus {
        /// One for each.
        vcpus: Vec<VcpuStats>,
    },
    /// Its vCPUs now answer a profiler's signal.
    Feed {
        /// The host's folders that the guest can see.
        folders: Vec<String>,
        /// The file that it was booted from.
        kernel: String,
    },
    /// Its vCPUs are in a lab, out of the reach of this host's perf events.
    Elsewhere,
    /// The request was accepted.
    Done,
    /// The request was not.
    Refused {
        /// Why not.
        reason: String,
    },
}

/// A VM's account of itself.
#[derive(Clone, Serialize, Deserialize)]
pub struct Status {
    /// The number of vCPUs.
    pub cpus: u8,
    /// Guest memory, in bytes.
    pub memory: u64,
    /// Whole seconds since the VM was asked for.
    pub uptime: u64,
    /// False while its kernel is fetched or its lab boots.
    pub started: bool,
    /// Whether it runs in a lab of its own, on an emulated CPU.
    pub emulated: bool,
    /// Absent if the guest has no PMU, or has not started.
    pub vpmu: Option<VpmuStatus>,
    /// Absent if it runs under the built-in limits, or has not started.
    #[serde(default)]
    pub lease: Option<LeaseStatus>,
}

/// Sends a request over a fresh connection and waits for the response, for `timeout` in all.
pub fn exchange(
    stream: &UnixStream,
    request: &impl Serialize,
    timeout: Duration,
) -> Result<Response, Error> {
    let mut stream = Timed::new(stream, timeout);
    send(&mut stream, request)?;
    receive(&mut stream)
}

/// Writes one message.
pub fn send(to: &mut impl Write, message: &impl Serialize) -> Result<(), Error> {
    let body = serde_json::to_vec(message)?;
    if body.len() > MAX_BODY {
        return Err(Error::TooLarge(body.len()));
    }
    Ok(to.write_all(&framing::frame(VERSION, &body))?)
}

/// Reads one message.
pub fn receive<T: DeserializeOwned>(from: &mut impl Read) -> Result<T, Error> {
    let mut header = [[0; 4]; 2];
    from.read_exact(header.as_flattened_mut())?;
    let size = framing::body_size(header, VERSION, MAX_BODY).map_err(|bad| match bad {
        BadHeader::Version(version) => Error::Version(version),
        BadHeader::TooLarge(size) => Error::TooLarge(size),
    })?;
    let mut body = vec![0; size];
    from.read_exact(&mut body)?;
    Ok(serde_json::from_slice(&body)?)
}

/// A stream with one deadline for all its I/O. A timeout per call would never expire on a peer
/// that sends a byte at a time.
pub(super) struct Timed<'a> {
    stream: &'a UnixStream,
    deadline: Instant,
}

impl<'a> Timed<'a> {
    pub(super) fn new(stream: &'a UnixStream, timeout: Duration) -> Self {
        let deadline = Instant::now() + timeout;
        Self { stream, deadline }
    }

    fn time_left(&self) -> io::Result<Duration> {
        Some(self.deadline.saturating_duration_since(Instant::now()))
            .filter(|left| !left.is_zero())
            .ok_or(io::ErrorKind::TimedOut.into())
    }
}

impl Drop for Timed<'_> {
    /// A stream has no deadline.
    fn drop(&mut self) {
        let _ = self.stream.set_read_timeout(None);
        let _ = self.stream.set_write_timeout(None);
    }
}

impl Read for Timed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.set_read_timeout(Some(self.time_left()?))?;
        self.stream.read(buffer)
    }
}

impl Write for Timed<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.set_write_timeout(Some(self.time_left()?))?;
        self.stream.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
