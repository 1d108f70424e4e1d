//! The host's end of a session.
//!
//! Everything that can block has its own thread and reports to one event loop, so neither a hung
//! guest nor a stalled pipe keeps a signal or the timeout from being acted on.

use std::io::{self, BufReader};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGWINCH};
use signal_hook::iterator::Signals;

use super::frame::{Finish, Frame, Launch, Message, StreamId};
use super::link::Link;
use super::stdio::Stdio;
use super::terminal::RawMode;
use super::{Plan, Setup, tunnel};
use crate::sys;

/// How many events, or messages for the guest, may be waiting.
const BACKLOG: usize = 64;
/// How long the guest has to acknowledge a signal before the next one ends the session.
const TIMEOUT: Duration = Duration::from_secs(1);
/// How long output may take to drain once a forwarded signal has killed the command.
const LAST_WORDS: Duration = Duration::from_secs(2);

/// A failure on the host's side of a session.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error("cannot set up the command's streams and signals; check `ulimit -n`")]
    Setup(#[source] io::Error),
    #[error("cannot write the command's output")]
    Output(#[source] io::Error),
    #[error("the guest broke the session protocol; --verbose shows its console")]
    Protocol(#[source] io::Error),
}

/// How a session ended. Text from the guest is short and free of control characters.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The command exited with this code.
    Exited(u8),
    /// This signal killed the command.
    Signalled(i32),
    /// The command could not be executed.
    CannotRun {
        /// 127 if it was not found, else 126.
        code: u8,
        /// A whole sentence for the user.
        message: String,
    },
    /// This signal came before the command started, or while the guest was not answering.
    Interrupted(i32),
    /// The guest's init failed, for this reason.
    SetupFailed(String),
    /// The guest stopped without reporting a status: it panicked, or was shut down.
    Vanished,
    /// The time given to [`Session::set_timeout`] ran out.
    TimedOut,
    /// [`Handle::cancel`] was called.
    Cancelled,
}

impl Outcome {
    /// The status to exit with, following `env` and `timeout`. Cancelling counts as SIGTERM.
    pub fn exit_code(&self) -> u8 {
        match *self {
            Self::Exited(code) | Self::CannotRun { code, .. } => code,
            Self::Signalled(signal) | Self::Interrupted(signal) => 128 | signal as u8,
            Self::Cancelled => 128 | SIGTERM as u8,
            Self::TimedOut => 124,
            Self::SetupFailed(_) | Self::Vanished => 125,
        }
    }

    fn of(finish: Finish, plan: &Plan) -> Self {
        match finish {
            Finish::Exited(code) => Self::Exited(code),
            Finish::Signalled(signal) => Self::Signalled((signal & 0x7f).into()),
            Finish::CannotRun { errno } => {
                let program = plan.command.first().cloned().unwrap_or_default();
                let (code, why) = match errno {
                    libc::ENOENT => (127, "command not found"),
                    _ => (126, nix::errno::Errno::from_raw(errno).desc()),
                };
                let message = format!("cannot run {}: {why}", program.display());
                Self::CannotRun { code, message }
            }
            Finish::SetupFailed(reason) => {
                let printable = reason.chars().filter(|c| !c.is_control());
                Self::SetupFailed(printable.take(1024).collect())
            }
        }
    }
}

pub(super) enum Event {
    Guest(Message),
    /// The port closed, cleanly or not.
    Hangup(io::Result<()>),
    Signal(i32),
    /// Ctrl-C was typed at a raw terminal, and is on its way to the guest as a byte.
    InterruptKey,
    /// One of the command's output streams has ended.
    Drained(io::Result<()>),
    Cancel,
}

/// Lets other threads reach into a [`Session`]. It is harmless once the session is over.
#[derive(Clone)]
pub struct Handle {
    port: Arc<UnixStream>,
    link: Arc<Link>,
    events: SyncSender<Event>,
    started: Arc<AtomicBool>,
}

impl Handle {
    /// Connects to the Unix socket at `path` in the guest.
    ///
    /// Fails with `NotConnected` until the command has started, and with the guest's own error if
    /// nothing listens there.
    pub fn connect(&self, path: &Path) -> io::Result<UnixStream> {
        let path = path.into();
        self.open_tunnel(|stream| Message::Connect { stream, path })
    }

    /// A port for a further [`Session`], whose command runs beside this one's. Of its plan, init
    /// heeds the command, environment, user and umask, and the folder if the guest has it.
    pub fn open_session(&self) -> io::Result<UnixStream> {
        self.open_tunnel(Message::Exec)
    }

    fn open_tunnel(&self, request: impl FnOnce(StreamId) -> Message) -> io::Result<UnixStream> {
        match self.has_started() {
            true => tunnel::open(&self.link, request),
            false => Err(io::ErrorKind::NotConnected.into()),
        }
    }

    /// Whether the command has started.
    pub fn has_started(&self) -> bool {
        self.started.load(Ordering::Acquire)
    }

    /// Ends the session at once, with [`Outcome::Cancelled`].
    pub fn cancel(&self) {
        let _ = self.events.send(Event::Cancel);
    }

    /// Says that the guest has stopped, for a VMM that keeps its end of the port open.
    ///
    /// What the guest had sent is still delivered; without a status it has [`Outcome::Vanished`].
    pub fn guest_stopped(&self) {
        let _ = self.port.shutdown(Shutdown::Both);
    }
}

/// One command in one guest, joined to this process's streams, terminal and signals.
///
/// While the command runs the terminal may be raw, so other messages to it should end in `\r\n`.
/// End a session through its [`Handle`], never by exiting, or the terminal stays that way.
pub struct Session {
    handle: Handle,
    events: Receiver<Event>,
    signals: signal_hook::iterator::Handle,
    deadline: Option<Instant>,
    setup: Setup,
}

impl Session {
    /// Takes the host's end of the port named [`PORT_NAME`](super::PORT_NAME).
    ///
    /// From here on the process catches SIGINT, SIGTERM, SIGHUP, SIGQUIT and SIGWINCH.
    pub fn new(port: UnixStream) -> Result<Self, Error> {
        let (sender, events) = mpsc::sync_channel(BACKLOG);
        let link = Link::new(port.try_clone().map_err(Error::Setup)?);
        let signals = catch_signals(sender.clone()).map_err(Error::Setup)?;
        let handle = Handle {
            port: Arc::new(port),
            link,
            events: sender,
            started: Arc::default(),
        };
        Ok(Self {
            handle,
            events,
            signals,
            deadline: None,
            setup: Setup::current(),
        })
    }

    /// A handle for other threads.
    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    /// Ends the session with [`Outcome::TimedOut`] when `timeout` has passed from now.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.deadline = Instant::now().checked_add(timeout);
    }

    /// Replaces [`Setup::current`].
    pub fn set_setup(&mut self, setup: Setup) {
        self.setup = setup;
    }

    /// Waits for the guest to boot, runs `plan` and delivers its output. The VM may then be killed.
    ///
    /// `user_rdpmc` is asked once the guest's kernel is up. If it says no, init switches RDPMC off
    /// in user mode, so that programs fall back to `read`.
    pub fn run(self, plan: Plan, user_rdpmc: impl FnOnce() -> bool) -> Result<Outcome, Error> {
        let stdio = Stdio::new().map_err(Error::Setup)?;
        self.listen();
        let guest = self.speak();
        // A full backlog means that the guest is not reading, which the next signal finds out.
        let tell = |message| drop(guest.try_send(message));

        let mut user_rdpmc = Some(user_rdpmc);
        let mut _raw_mode: Option<RawMode> = None;
        let mut open_outputs = 0;
        let mut outcome = None;
        let mut deadline = self.deadline;
        let mut forwarded = None;
        let mut unanswered_since: Option<Instant> = None;

        loop {
            let started = self.handle.started.load(Ordering::Relaxed);
            let Some(event) = self.next_event(deadline) else {
                let killed = outcome.filter(|_| deadline != self.deadline);
                return Ok(killed.unwrap_or(Outcome::TimedOut));
            };
            match event {
                Event::Guest(Message::Hello) => {
                    let user_rdpmc = user_rdpmc.take().ok_or_else(out_of_turn)?;
                    open_outputs = stdio.receive_output(&self.handle.link, &self.handle.events);
                    tell(Message::Launch(Box::new(Launch {
                        plan: plan.clone(),
                        setup: self.setup.clone(),
                        wiring: stdio.wiring(),
                        user_rdpmc: user_rdpmc(),
                    })));
                }
                Event::Guest(Message::Started) if user_rdpmc.is_none() && !started => {
                    _raw_mode = stdio.enter_raw_mode().map_err(Error::Setup)?;
                    stdio.send_input(&self.handle.link, &self.handle.events);
                    self.handle.started.store(true, Ordering::Release);
                    // The window may have changed since the plan was sent.
                    if let Some(size) = stdio.window_size() {
                        tell(Message::Resize(size));
                    }
                }
                Event::Guest(Message::Finished(finish)) if outcome.is_none() => {
                    let finish = Outcome::of(finish, &plan);
                    if forwarded.is_some_and(|signal| finish == Outcome::Signalled(signal)) {
                        deadline = Some(Instant::now() + LAST_WORDS);
                    }
                    outcome = Some(finish);
                }
                Event::Guest(Message::Pong) => unanswered_since = None,
                Event::Guest(_) => return Err(out_of_turn()),
                Event::Signal(SIGWINCH) => {
                    if let Some(size) = stdio.window_size().filter(|_| started) {
                        tell(Message::Resize(size));
                    }
                }
                Event::Signal(_) | Event::InterruptKey => {
                    let signal = match event {
                        Event::Signal(signal) => signal,
                        _ => SIGINT,
                    };
                    let hung = unanswered_since.is_some_and(|since| since.elapsed() > TIMEOUT);
                    if !started || hung || outcome.is_some() {
                        return Ok(Outcome::Interrupted(signal));
                    }
                    if matches!(event, Event::Signal(_)) {
                        tell(Message::Signal(signal));
                    }
                    tell(Message::Ping);
                    forwarded = Some(signal);
                    unanswered_since.get_or_insert_with(Instant::now);
                }
                Event::Drained(result) => {
                    result.map_err(Error::Output)?;
                    open_outputs -= 1;
                }
                Event::Hangup(result) => {
                    result.map_err(Error::Protocol)?;
                    outcome.get_or_insert(Outcome::Vanished);
                }
                Event::Cancel => return Ok(Outcome::Cancelled),
            }
            if let Some(outcome) = outcome.take_if(|_| open_outputs == 0) {
                return Ok(outcome);
            }
        }
    }

    fn next_event(&self, deadline: Option<Instant>) -> Option<Event> {
        let Some(deadline) = deadline else {
            return self.events.recv().ok();
        };
        let left = deadline.checked_duration_since(Instant::now())?;
        self.events.recv_timeout(left).ok()
    }

    /// Turns the guest's messages into events.
    fn listen(&self) {
        let handle = self.handle();
        thread::spawn(move || {
            let result = handle
                .link
                .receive(BufReader::new(&*handle.port), |message| {
                    let _ = handle.events.send(Event::Guest(message));
                });
            let _ = handle.events.send(Event::Hangup(result));
        });
    }

    /// Returns a queue of messages for the guest.
    fn speak(&self) -> SyncSender<Message> {
        let (sender, messages) = mpsc::sync_channel(BACKLOG);
        let link = self.handle.link.clone();
        thread::spawn(move || {
            (messages.iter()).try_for_each(|message| link.send(&Frame::Message(message)))
        });
        sender
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.signals.close();
        self.handle.guest_stopped();
    }
}

fn out_of_turn() -> Error {
    Error::Protocol(io::Error::other("a message came out of turn"))
}

fn catch_signals(events: SyncSender<Event>) -> io::Result<signal_hook::iterator::Handle> {
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGQUIT, SIGWINCH])?;
    // `nohup` keeps its meaning.
    if !sys::is_ignored(SIGHUP) {
        signals.add_signal(SIGHUP)?;
    }
    let handle = signals.handle();
    thread::spawn(move || {
        (signals.forever()).try_for_each(|signal| events.send(Event::Signal(signal)).ok())
    });
    Ok(handle)
}
