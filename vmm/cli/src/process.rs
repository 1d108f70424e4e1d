//! This process's standard output, its children, and what the kernel says of its state.

use std::fs;
use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, ensure};
use nix::unistd::{ForkResult, Pid};

/// A signal so soon after another is no second request: `timeout` sends each twice.
pub(crate) const ECHO: Duration = Duration::from_millis(500);

/// Unlike `print!`, this does not panic before `| head`.
pub(crate) fn print(text: &str) -> anyhow::Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write to standard output"),
    }
}

/// Returns the child to the parent, and `None` to the child.
#[allow(unsafe_code)]
pub(crate) fn fork() -> anyhow::Result<Option<Pid>> {
    ensure!(
        status_mask("Threads") == 1,
        "cannot fork a process with threads; mount /proc"
    );
    // SAFETY: no other thread exists, so the child inherits no lock that is held.
    Ok(
        match unsafe { nix::unistd::fork() }.context("cannot start a process")? {
            ForkResult::Parent { child } => Some(child),
            ForkResult::Child => None,
        },
    )
}

/// One of the hexadecimal fields of proc_pid_status(5), or 0 if it cannot be read.
pub(crate) fn status_mask(field: &str) -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    (status.lines())
        .find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))
        .and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok())
        .unwrap_or(0)
}

/// The signals by which a user ends a command. Under nohup SIGHUP is ignored, which a handler
/// would undo.
pub(crate) fn fatal_signals() -> Vec<i32> {
    let is_under_nohup = status_mask("SigIgn") & (1 << (libc::SIGHUP - 1)) != 0;
    let mut signals = vec![libc::SIGINT, libc::SIGQUIT, libc::SIGTERM];
    signals.extend((!is_under_nohup).then_some(libc::SIGHUP));
    signals
}

/// Whether a client that says nothing else has shut its side down.
pub(crate) fn has_hung_up(stream: &impl std::os::fd::AsFd) -> bool {
    use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
    let mut stream = [PollFd::new(stream.as_fd(), PollFlags::POLLIN)];
    poll(&mut stream, PollTimeout::ZERO) == Ok(1)
}
