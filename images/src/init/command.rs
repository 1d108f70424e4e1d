//! Starting the command on its pipes or terminal, and seeing it to its end.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::sync::Arc;
use std::{env, io, thread};

use nix::errno::Errno;
use nix::sys::signal::{self, Signal};
use nix::unistd::Pid;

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
    fn connect(self, launch: &Launch, pty: Option<&Pty>) -> io::Result<BTreeMap<StreamId, File>> {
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
            thread::spawn(|| pump(ours, writer));
        }
        Ok(ends)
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
pub(super) fn spawn(launch: &Launch, streams: Streams) -> Result<io::Result<Running>, Error> {
    let Launch { plan, wiring, .. } = launch;
    let pty = (wiring.terminal.as_ref())
        .map(|terminal| Pty::open(terminal, &plan.user))
        .transpose()
        .step("open a terminal")?;
    let ends = (streams.connect(launch, pty.as_ref())).step("make the command's pipes")?;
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
    sys::log_in(&mut command, &plan.user, terminal);
    Ok(match command.spawn() {
        Ok(child) => {
            let pid = Pid::from_raw(child.id().cast_signed());
            Ok(Running { pid, pty })
        }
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
    pid: Pid,
    pty: Option<Pty>,
}

impl Running {
    pub(super) fn remote(&self) -> Remote {
        Remote {
            pid: self.pid,
            terminal: self.pty.as_ref().map(|pty| pty.master.clone()),
        }
    }

    /// Reaps orphans until the command ends. Then kills the rest, so that the output pipes close.
    pub(super) fn wait(self) -> Result<Finish, Error> {
        let status = loop {
            match sys::wait_any().step("wait for the command")? {
                (pid, status) if pid == self.pid => break status,
                _ => {}
            }
        };
        let _ = signal::kill(Pid::from_raw(-1), Signal::SIGKILL);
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

    pub(super) fn resize(&self, size: WindowSize) {
        if let Some(terminal) = &self.terminal {
            let _ = sys::set_window_size(terminal, size);
        }
    }
}
