//! Why a VM cannot be sampled or counted.

use std::io;

use vpmu_perf::{Obstacle, Scope};

use crate::Event;

/// Why a VM cannot be sampled or counted.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The kernel's policy forbids it to this user.
    #[error(
        "kernel.perf_event_paranoid is {level}, which keeps this user from profiling {what}; \
         run this as root, or run `sudo sysctl kernel.perf_event_paranoid={needed}`"
    )]
    #[expect(missing_docs, reason = "the message shows what each field is")]
    Paranoid {
        level: i32,
        what: &'static str,
        needed: i32,
    },
    /// The host's CPU cannot count the event.
    #[error(
        "this host cannot count {0}; `tallyvm doctor` says whether it has counters at all, and \
         `-e cpu-clock` needs none"
    )]
    Unsupported(Event),
    /// Rings count as locked memory.
    #[error(
        "this user may lock no more memory for perf's buffers; raise `ulimit -l` or \
         kernel.perf_event_mlock_kb"
    )]
    LockedMemory,
    /// The thread or CPU is no longer there.
    #[error("it has ended")]
    Gone,
    /// Something else refused, or the host has an [`Obstacle`].
    #[error("{}", vpmu_perf::explain_refusal(.0, |_| "`-e cpu-clock`"))]
    Refused(io::Error),
    /// The folder of symbols will not do.
    #[error(transparent)]
    Symbols(#[from] vpmu_profile::symbols::Error),
    /// The recording cannot be written.
    #[error("cannot write the recording")]
    Write(#[source] io::Error),
    /// Another call to the host failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Error {
    /// What it means that `perf_event_open` failed.
    pub(crate) fn opening(event: Event, scope: Scope, error: io::Error) -> Self {
        let (what, needed) = match scope {
            Scope::Cpu(_) => ("the whole host", 0),
            Scope::Caller | Scope::Thread(_) => ("a VM", 1),
        };
        match (error.raw_os_error(), vpmu_perf::paranoia(), scope) {
            (Some(libc::ESRCH), ..) | (Some(libc::ENODEV), _, Scope::Cpu(_)) => Self::Gone,
            (Some(libc::EACCES), Some(level), _) if level > needed => Self::Paranoid {
                level,
                what,
                needed,
            },
            _ if let Some(obstacle) = Obstacle::of(&error) => Self::Refused(obstacle.into()),
            (Some(libc::ENOENT | libc::ENODEV | libc::EOPNOTSUPP), ..) => Self::Unsupported(event),
            _ => Self::Refused(error),
        }
    }
}
