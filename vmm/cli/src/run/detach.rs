//! Says when the VM runs: to the `tallyvm run --detach` that is waiting, or to systemd.

use std::fs::File;
use std::io::{self, BufRead, BufReader, PipeReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::sync::{Arc, Once};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, bail};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{self, Pid};

use super::supervisor::Supervisor;
use crate::process::{self, has_hung_up};

const BETWEEN_LOOKS: Duration = Duration::from_millis(50);

pub(super) enum Side {
    /// The command that the user typed, which is done.
    Starter(ExitCode),
    Vm(Starter),
}

/// The VM's connection to the process that waits for it.
pub(super) struct Starter {
    socket: UnixStream,
    /// Our own stderr, if that process is passing it on.
    messages: Option<PipeReader>,
    is_told: Once,
}

/// Splits this process, which must have no other thread yet.
pub(super) fn split() -> anyhow::Result<Side> {
    let (ours, starters) = UnixStream::pair()?;
    let (messages, stderr) = io::pipe()?;
    if let Some(vm) = process::fork()? {
        drop((ours, stderr));
        return wait(vm, &starters, messages).map(Side::Starter);
    }
    unistd::setsid()?;
    let null = File::options().read(true).write(true).open("/dev/null")?;
    unistd::dup2_stdin(&null)?;
    // A terminal may go away, and a pipe's reader would wait for the VM's end.
    if !is_a_file(io::stdout()) {
        unistd::dup2_stdout(&null)?;
    }
    let messages = (!is_a_file(io::stderr())).then_some(messages);
    if messages.is_some() {
        unistd::dup2_stderr(stderr)?;
    }
    Ok(Side::Vm(Starter {
        socket: ours,
        is_told: Once::new(),
        messages,
    }))
}

fn is_a_file(stream: impl AsFd) -> bool {
    nix::sys::stat::fstat(stream).is_ok_and(|it| it.st_mode & libc::S_IFMT == libc::S_IFREG)
}

fn wait(vm: Pid, socket: &UnixStream, messages: PipeReader) -> anyhow::Result<ExitCode> {
    let mut messages = BufReader::new(messages);
    let copier = thread::spawn(move || {
        let mut line = Vec::new();
        while messages
            .read_until(b'\n', &mut line)
            .is_ok_and(|length| length > 0)
        {
            let _ = io::stderr().write_all(&std::mem::take(&mut line));
        }
    });
    let mut name = String::new();
    if BufReader::new(socket).read_line(&mut name)? > 0 {
        process::print(&name)?;
        return Ok(ExitCode::SUCCESS);
    }
    let status = waitpid(vm, None).context("cannot wait for the VM")?;
    let _ = copier.join();
    match status {
        WaitStatus::Exited(_, status) => Ok(ExitCode::from(status as u8)),
        _ => bail!("the VM's process was killed before it ran; look in the host's log"),
    }
}

impl Starter {
    pub(super) fn tell(&self, supervisor: &Supervisor) {
        (self.is_told).call_once(|| _ = writeln!(&self.socket, "{}", supervisor.name()));
    }

    /// Once the starter has gone, nothing else keeps that pipe from filling.
    fn discard_messages(&self) {
        let _ = io::copy(&mut &self.socket, &mut io::sink());
        if let Some(mut messages) = self.messages.as_ref() {
            let _ = io::copy(&mut messages, &mut io::sink());
        }
    }
}

pub(super) fn announce_when_running(supervisor: &Arc<Supervisor>, starter: Option<Arc<Starter>>) {
    if starter.is_none() && env::var_os("NOTIFY_SOCKET").is_none() {
        return;
    }
    let supervisor = supervisor.clone();
    thread::spawn(move || {
        while !supervisor.is_ready() {
            if starter.as_ref().is_some_and(|it| has_hung_up(&it.socket)) {
                // It was interrupted, and nobody knows of this VM.
                return drop(signal_hook::low_level::raise(libc::SIGINT));
            }
            thread::sleep(BETWEEN_LOOKS);
        }
        let _ = sd_notify::notify(&[sd_notify::NotifyState::Ready]);
        if let Some(starter) = starter {
            starter.tell(&supervisor);
            starter.discard_messages();
        }
    });
}
