//! A VM's own profiler process, which reads the guest's ELF files so that the VMM never has to.
//!
//! It is started before the VMM is jailed. For each job the VMM passes it a socket, on which the
//! [`Job`] follows, and the answer comes back whether the job has started.

mod process;

use std::fs::File;
use std::io::{self, Read};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::Context;
use serde::{Deserialize, Serialize};
use tallyvm_machine::control::{self, Name};
use vmm_sys_util::sock_ctrl_msg::ScmSocket;
use vpmu_guest::Mapping;

use crate::record::Wishes;
pub(crate) use process::{is_profiler, main};

const PROGRAM_NAME: &str = "tallyvm-profiler";
const NO_JAIL: &str = "--no-jail";
/// A traced guest waits while an address is being named.
const NAMING_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
enum Job {
    /// Into a file that comes with the job, until the job's socket is shut down.
    RecordToFile(PathBuf, Wishes),
    /// Into a socket that comes with the job, until that is shut down.
    Record(Wishes),
    /// Answers on a socket that comes with the job.
    Count { events: Vec<String>, host: bool },
    /// Answers each [`Question`] on the job's socket.
    Name {
        folders: Vec<PathBuf>,
        bare_kernel: Option<PathBuf>,
    },
}

/// An address, and the mapping that it is in.
type Question = (u64, Option<Mapping>);

/// The VMM's end. The process exits when this has closed and its jobs are done.
pub(crate) struct Profiler(UnixStream);

impl Profiler {
    pub(crate) fn spawn(vm: &Name, is_jailed: bool) -> anyhow::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        Command::new("/proc/self/exe")
            .arg0(PROGRAM_NAME)
            .arg(vm.to_string())
            .args((!is_jailed).then_some(NO_JAIL))
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            // Ctrl-C is for the guest.
            .process_group(0)
            .spawn()
            .context("cannot start the VM's profiler process")?;
        Ok(Self(ours))
    }

    /// Returns the job's socket once the job has started.
    fn start(&self, job: &Job, data: Option<RawFd>) -> anyhow::Result<UnixStream> {
        const GONE: &str = "the VM's profiler process has ended; restart the VM to profile it";
        let (mut ours, theirs) = UnixStream::pair()?;
        let descriptors = Vec::from_iter([theirs.as_raw_fd()].into_iter().chain(data));
        (self.0.send_with_fds(&[&[0][..]], &descriptors)).context(GONE)?;
        drop(theirs);
        control::send(&mut ours, job).context(GONE)?;
        let started: Result<(), String> = control::receive(&mut ours).context(GONE)?;
        started.map(|()| ours).map_err(anyhow::Error::msg)
    }

    /// Sampling has begun when this returns. `path` is the name that the user knows `file` by.
    pub(crate) fn record_to_file(
        &self,
        file: &File,
        path: PathBuf,
        wishes: Wishes,
    ) -> anyhow::Result<Recording> {
        (self.start(&Job::RecordToFile(path, wishes), Some(file.as_raw_fd()))).map(Recording)
    }

    /// The recording comes out of the socket that this returns.
    pub(crate) fn record(&self, wishes: Wishes) -> anyhow::Result<UnixStream> {
        self.start_with_socket(&Job::Record(wishes))
    }

    /// Each byte into the socket that this returns is answered with the totals.
    pub(crate) fn count(&self, events: Vec<String>, host: bool) -> anyhow::Result<UnixStream> {
        self.start_with_socket(&Job::Count { events, host })
    }

    fn start_with_socket(&self, job: &Job) -> anyhow::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        self.start(job, Some(theirs.as_raw_fd())).map(|_| ours)
    }

    /// For a guest that can see these folders of the host's, or that is this ELF file.
    pub(crate) fn namer(
        &self,
        folders: Vec<PathBuf>,
        bare_kernel: Option<PathBuf>,
    ) -> anyhow::Result<RemoteNamer> {
        let socket = self.start(
            &Job::Name {
                folders,
                bare_kernel,
            },
            None,
        )?;
        socket.set_read_timeout(Some(NAMING_TIMEOUT))?;
        Ok(RemoteNamer(socket))
    }
}

/// A recording that is being made. Dropping it waits until the file is complete.
pub(crate) struct Recording(UnixStream);

impl Drop for Recording {
    /// A recording that went wrong does not change how the VM ended.
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Write);
        let _ = io::copy(&mut (&self.0).take(1), &mut io::sink());
    }
}

/// Has the profiler process name addresses.
pub(crate) struct RemoteNamer(UnixStream);

impl RemoteNamer {
    /// The function that has `address`, or else its file in brackets.
    pub(crate) fn function(&mut self, mappings: &[Mapping], address: u64) -> Option<String> {
        let mapping =
            (mappings.iter()).find(|mapping| (mapping.start..mapping.end).contains(&address));
        control::send(&mut self.0, &(address, mapping)).ok()?;
        // A late answer would be taken for the next question's.
        let give_up = |_: &_| _ = self.0.shutdown(Shutdown::Both);
        control::receive(&mut &self.0).inspect_err(give_up).ok()?
    }
}
