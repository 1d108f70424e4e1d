//! Starting the command on its pipes or terminal, and seeing it to its end.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::{env, thread};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{self, Signal};
use nix::unistd::Pid;

use super::children::Children;
use super::{Error, Step};
use crate::session::frame::{Finish, Launch, StreamId, Wiring};
use crate::session::link::{Link, Reader, Writer, pump};
use crate::session::terminal::{Terminal, WindowSize};
use crate::session::{Plan, User};
use crate::sys;

/// The guest's ends of the command's streams. However the set-up goes, the host sees each one end.
pub(super) struct Streams {
    input: Reader,
    outputs: Vec<(StreamId, Writer)>,
}

impl Streams {
    pub(super) fn new(link: &Arc<Link>, wiring: &Wiring) -> Self {
        let outputs = wiring.outputs().into_iter();
        Self {
            input: link.reader(StreamId::STDIN),
            outputs: outputs.map(|id| (id, link.writer(id))).collect(),
        }
    }

    /// Starts to copy each stream, and returns the command's end of each.
    fn connect(
        self,
        launch: &Launch,
        pty: Option<&Pty>,
        end: &Arc<PipeReader>,
    ) -> io::Result<BTreeMap<StreamId, File>> {
        let user = &launch.plan.user;
        let mut ends = BTreeMap::new();
        let (theirs, ours) = match pty.filter(|_| launch.wiring.terminal_stdin) {
            Some(pty) => (pty.slave.try_clone()?, pty.master.try_clone()?),
            None => pipe(user)?,
        };
        ends.insert(StreamId::STDIN, theirs);
        thread::spawn(|| pump(self.input, ours));

        for (stream, writer) in self.outputs {
            let (ours, theirs) = match pty.filter(|_| stream == StreamId::TERMINAL) {
                Some(pty) => (pty.master.try_clone()?, pty.slave.try_clone()?),
                None => pipe(user)?,
            };
            ends.insert(stream, theirs);
            let output = Output {
                file: ours,
                end: end.clone(),
                left: MOST_AFTER_THE_END,
            };
            thread::spawn(|| pump(output, writer));
        }
        Ok(ends)
    }
}

/// More than a pipe holds, and so all that a command can have left in it.
const MOST_AFTER_THE_END: usize = 16 << 20;

/// What a command writes. It ends with the command, even if that has left processes behind.
struct Output {
    file: File,
    /// Closes when the command has ended.
    end: Arc<PipeReader>,
    left: usize,
}

impl Read for Output {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // In this order: whatever was written before the end is then seen with it.
        let mut both =
            [self.end.as_fd(), self.file.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        poll(&mut both, PollTimeout::NONE)?;
        let [has_ended, has_data] = both.map(|fd| fd.any() == Some(true));
        if !has_data || self.left == 0 {
            return Ok(0);
        }
        let count = self.file.read(buffer)?;
        self.left = self.left.saturating_sub(count * usize::from(has_ended));
        Ok(count)
    }
}

/// A pipe that `user` may open again, as `/dev/stdout` does.
fn pipe(user: &User) -> io::Result<(File, File)> {
    let (reader, writer) = io::pipe()?;
    fchown(&reader, Some(user.uid), Some(user.gid))?;
    Ok((OwnedFd::from(reader).into(), OwnedFd::from(writer).into()))
}

struct Pty {
    master: Arc<File>,
    /// Held open, because reading the master fails whenever no one has the slave.
    slave: File,
}

impl Pty {
    fn open(terminal: &Terminal, user: &User) -> io::Result<Self> {
        let mut options = File::options();
        options.read(true).write(true).custom_flags(libc::O_NOCTTY);
        let master = options.open("/dev/ptmx")?;
        let slave = sys::open_pty_slave(&master)?;
        fchown(&slave, Some(user.uid), None)?;
        terminal.apply(&slave)?;
        let master = Arc::new(master);
        Ok(Self { master, slave })
    }
}

/// The outer error is ours. The inner one says that the command cannot be executed.
pub(super) fn spawn(
    launch: &Launch,
    streams: Streams,
    children: &Children,
) -> Result<io::Result<Running>, Error> {
    let Launch { plan, wiring, .. } = launch;
    let pty = (wiring.terminal.as_ref())
        .map(|terminal| Pty::open(terminal, &plan.user))
        .transpose()
        .step("open a terminal")?;
    let (end, lifetime) = io::pipe().step("make the command's pipes")?;
    let ends =
        (streams.connect(launch, pty.as_ref(), &end.into())).step("make the command's pipes")?;
    let copy = |file: &File| file.try_clone().step("duplicate a stream");

    let Some((program, arguments)) = plan.command.split_first() else {
        return Ok(Err(Errno::ENOENT.into()));
    };
    let mut command = Command::new(program);
    command
        .args(arguments)
        .env_clear()
        .envs(plan.env.iter().cloned())
        .stdin(copy(&ends[&StreamId::STDIN])?)
        .stdout(copy(&ends[&wiring.stdout])?)
        .stderr(copy(&ends[&wiring.stderr])?);
    let terminal = pty.as_ref().map(|pty| copy(&pty.slave)).transpose()?;
    if plan.cwd.is_dir() {
        command.current_dir(&plan.cwd);
    }
    sys::log_in(&mut command, launch, terminal);
    Ok(match children.spawn(&mut command) {
        Ok((pid, status)) => Ok(Running {
            pid,
            pty,
            status,
            _lifetime: lifetime,
        }),
        // execvp reports a folder on the PATH that it may not search; a shell says "not found".
        Err(_) if is_absent(program, plan) => Err(Errno::ENOENT.into()),
        Err(error) => Err(error),
    })
}

fn is_absent(program: &OsStr, plan: &Plan) -> bool {
    let lacks = |path| env::split_paths(path).all(|folder| !folder.join(program).exists());
    !program.as_encoded_bytes().contains(&b'/') && plan.var("PATH").is_some_and(lacks)
}

/// The command, which leads a session and a process group of its own.
pub(super) struct Running {
    pub(super) pid: Pid,
    pty: Option<Pty>,
    status: Receiver<ExitStatus>,
    _lifetime: PipeWriter,
}

impl Running {
    pub(super) fn remote(&self) -> Remote {
        Remote {
            pid: self.pid,
            terminal: self.pty.as_ref().map(|pty| pty.master.clone()),
        }
    }

    pub(super) fn wait(self) -> Result<Finish, Error> {
        let status = (self.status.recv().map_err(io::Error::other)).step("wait for the command")?;
        Ok(match status.signal() {
            Some(signal) => Finish::Signalled(signal as u8),
            None => Finish::Exited(status.code().unwrap_or_default() as u8),
        })
    }
}

/// What the host may do to the running command.
pub(super) struct Remote {
    pid: Pid,
    terminal: Option<Arc<File>>,
}

impl Remote {
    /// Signals that a keyboard raises go to the whole job, as they would locally.
    pub(super) fn signal(&self, signal: i32) {
        let _ = Signal::try_from(signal).and_then(|signal| match signal {
            Signal::SIGINT | Signal::SIGQUIT => signal::killpg(self.pid, signal),
            _ => signal::kill(self.pid, signal),
        });
    }

    pub(super) fn hang_up(&self) {
        let _ = signal::killpg(self.pid, Signal::SIGHUP);
    }

    pub(super) fn resize(&self, size: WindowSize) {
        if let Some(terminal) = &self.terminal {
            let _ = sys::set_window_size(terminal, size);
        }
    }
}
