//! Joins this process's standard streams to the command's.
//!
//! The terminal goes raw only when it is both stdin and stdout and we are in the foreground.
//! Otherwise other programs are using it too, so it stays cooked and raises signals itself.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::thread;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd;

use super::frame::{StreamId, Wiring};
use super::host::Event;
use super::link::{Link, pump};
use super::terminal::{RawMode, Terminal, WindowSize};
use crate::sys;

pub(super) struct Stdio {
    stdin: Blocking,
    stdout: Blocking,
    stderr: Blocking,
    /// Whichever of the three shows what the guest writes to its terminal.
    screen: Option<Blocking>,
    wiring: Wiring,
    raw: bool,
}

impl Stdio {
    pub(super) fn new() -> io::Result<Self> {
        let stdin = Blocking::new(io::stdin())?;
        let stdout = Blocking::new(io::stdout())?;
        let stderr = Blocking::new(io::stderr())?;
        let streams = [&stdout, &stderr, &stdin];
        let screen = streams.into_iter().find(|it| it.0.is_terminal()).cloned();
        let terminal_stdin = stdin.0.is_terminal();
        let raw = terminal_stdin && stdout.0.is_terminal() && is_foreground(&stdin.0);

        let terminal = match &screen {
            Some(_) if raw => Some(Terminal::of(&stdin.0)?),
            Some(screen) => Some(Terminal::of(&screen.0)?.behind_cooked()),
            None => None,
        };
        let carrier = |file: &Blocking| match &screen {
            Some(screen) if file.is(screen) => StreamId::TERMINAL,
            _ if file.is(&stdout) => StreamId::STDOUT,
            _ => StreamId::STDERR,
        };
        let wiring = Wiring {
            terminal,
            terminal_stdin,
            stdout: carrier(&stdout),
            stderr: carrier(&stderr),
        };
        Ok(Self {
            stdin,
            stdout,
            stderr,
            screen,
            wiring,
            raw,
        })
    }

    pub(super) fn wiring(&self) -> Wiring {
        self.wiring.clone()
    }

    pub(super) fn window_size(&self) -> Option<WindowSize> {
        sys::window_size(&self.screen.as_ref()?.0).ok()
    }

    pub(super) fn enter_raw_mode(&self) -> io::Result<Option<RawMode>> {
        let enter = || RawMode::enter(self.stdin.0.try_clone()?);
        self.raw.then(enter).transpose()
    }

    /// Starts to deliver output, and returns how many [`Event::Drained`] will follow.
    pub(super) fn receive_output(&self, link: &Arc<Link>, events: &SyncSender<Event>) -> usize {
        let outputs = self.wiring.outputs();
        for &stream in &outputs {
            let file = match (stream, &self.screen) {
                (StreamId::TERMINAL, Some(screen)) => screen.clone(),
                (StreamId::STDOUT, _) => self.stdout.clone(),
                _ => self.stderr.clone(),
            };
            let (reader, events) = (link.reader(stream), events.clone());
            thread::spawn(move || {
                // A closed pipe or terminal is the command's to notice, through SIGPIPE or SIGHUP.
                let result = pump(reader, file).or_else(|error| match error.kind() {
                    io::ErrorKind::BrokenPipe => Ok(()),
                    _ if stream == StreamId::TERMINAL => Ok(()),
                    _ => Err(error),
                });
                let _ = events.send(Event::Drained(result));
            });
        }
        outputs.len()
    }

    pub(super) fn send_input(&self, link: &Arc<Link>, events: &SyncSender<Event>) {
        let (stdin, writer) = (self.stdin.clone(), link.writer(StreamId::STDIN));
        match &self.wiring.terminal {
            Some(terminal) if self.wiring.terminal_stdin => {
                let keyboard = Keyboard {
                    stdin,
                    raw: self.raw,
                    terminal: terminal.clone(),
                    events: events.clone(),
                };
                thread::spawn(|| pump(keyboard, writer))
            }
            _ => thread::spawn(|| pump(stdin, writer)),
        };
    }
}

/// Stdin, when it is a terminal.
struct Keyboard {
    stdin: Blocking,
    raw: bool,
    terminal: Terminal,
    events: SyncSender<Event>,
}

impl Read for Keyboard {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // Reading from the background would stop us, though the command may never want input.
        self.stdin.wait(PollFlags::POLLIN)?;
        while !is_foreground(&self.stdin.0) {
            thread::sleep(Duration::from_millis(200));
            self.stdin.wait(PollFlags::POLLIN)?;
        }
        let count = self.stdin.read(buffer)?;
        if self.raw && buffer[..count].contains(&self.terminal.key(libc::VINTR)) {
            let _ = self.events.send(Event::InterruptKey);
        }
        // A cooked terminal has consumed the Ctrl-D. One that has hung up is no terminal any more.
        if count == 0 && !self.raw && self.stdin.0.is_terminal() {
            return [self.terminal.key(libc::VEOF)].as_slice().read(buffer);
        }
        Ok(count)
    }
}

/// Job control applies only to the controlling terminal; of any other, `tcgetpgrp` fails.
fn is_foreground(terminal: &File) -> bool {
    unistd::tcgetpgrp(terminal).map_or(true, |group| group == unistd::getpgrp())
}

/// A standard stream, unbuffered, that blocks even if whoever shares it has set `O_NONBLOCK`.
#[derive(Clone)]
struct Blocking(Arc<File>);

impl Blocking {
    fn new(stream: impl AsFd) -> io::Result<Self> {
        Ok(Self(Arc::new(stream.as_fd().try_clone_to_owned()?.into())))
    }

    fn is(&self, other: &Self) -> bool {
        let identity = |it: &Self| it.0.metadata().ok().map(|file| (file.dev(), file.ino()));
        identity(self) == identity(other)
    }

    fn wait(&self, ready: PollFlags) -> io::Result<()> {
        poll(&mut [PollFd::new(self.0.as_fd(), ready)], PollTimeout::NONE)?;
        Ok(())
    }

    fn retry(
        &self,
        ready: PollFlags,
        mut transfer: impl FnMut(&File) -> io::Result<usize>,
    ) -> io::Result<usize> {
        loop {
            match transfer(&self.0) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.wait(ready)?,
                result => return result,
            }
        }
    }
}

impl Read for Blocking {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.retry(PollFlags::POLLIN, |mut file| file.read(buffer))
    }
}

impl Write for Blocking {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.retry(PollFlags::POLLOUT, |mut file| file.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
