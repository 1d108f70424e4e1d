//! The guest's serial output: copied where the user wants it, and remembered in case it dies.
//!
//! The serial port hands over a byte at a time, on a vCPU's thread. A thread of our own writes
//! them out in batches. When that falls behind the guest waits, so memory use is bounded.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::time::{Duration, Instant};
use std::{iter, thread};

use crate::logger;
use crate::text::inert;

const BACKLOG: usize = 4096;
/// How long bytes may gather before they are written.
const GATHER: Duration = Duration::from_millis(5);
/// Enough for an oops and the panic that follows it.
const TAIL_LINES: usize = 60;
/// Longer lines are folded.
const LINE_BYTES: usize = 512;
/// How much a watcher is shown of what came before it.
const REPLAYED_BYTES: usize = 8 << 10;
/// A watcher that holds the guest up for longer is dropped.
const TIME_FOR_A_WATCHER: Duration = Duration::from_secs(2);
const PANIC_TO_RESET: Duration = Duration::from_secs(10);
const PANIC: &str = "Kernel panic - not syncing";

/// Where the console goes, beside its [`Tail`].
pub(super) struct Outlets {
    /// Gets every byte as it is.
    pub(super) file: Option<File>,
    /// Called once if that file fails. The console carries on without it.
    pub(super) on_failure: Box<dyn Fn(io::Error) + Send>,
    /// Whether to show each line on stderr, made inert.
    pub(super) echo: bool,
}

/// The last that the guest said, made inert.
#[derive(Clone, Default)]
pub(super) struct Tail {
    pub(super) lines: VecDeque<String>,
    /// The line in which Linux announced a panic, however long ago.
    pub(super) panic: Option<String>,
    panic_seen_at: Option<Instant>,
}

impl Tail {
    /// A guest that runs for long may only have shown an old log.
    pub(super) fn has_just_panicked(&self) -> bool {
        self.panic_seen_at
            .is_some_and(|at| at.elapsed() < PANIC_TO_RESET)
    }
}

enum Message {
    Byte(u8),
    Drain(Sender<Tail>),
    Watch(UnixStream),
}

#[derive(Clone)]
pub(super) struct Console(SyncSender<Message>);

impl Console {
    pub(super) fn start(outlets: Outlets) -> Self {
        let (sender, messages) = mpsc::sync_channel(BACKLOG);
        let pump = Pump {
            outlets,
            line: Vec::new(),
            tail: Tail::default(),
            recent: VecDeque::new(),
            watchers: Vec::new(),
        };
        thread::spawn(move || pump.run(&messages));
        Self(sender)
    }

    /// Shows a `tallyvm console` the latest output, and all from now on.
    pub(super) fn add_watcher(&self, watcher: UnixStream) {
        let _ = watcher.set_write_timeout(Some(TIME_FOR_A_WATCHER));
        let _ = self.0.send(Message::Watch(watcher));
    }

    /// Waits until all that the guest wrote has been written out.
    pub(super) fn drain(&self) -> Tail {
        let (reply, tail) = mpsc::channel();
        let _ = self.0.send(Message::Drain(reply));
        tail.recv().unwrap_or_default()
    }
}

impl Write for Console {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for &byte in bytes {
            self.0
                .send(Message::Byte(byte))
                .or(Err(io::ErrorKind::BrokenPipe))?;
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Pump {
    outlets: Outlets,
    line: Vec<u8>,
    tail: Tail,
    recent: VecDeque<u8>,
    watchers: Vec<UnixStream>,
}

impl Pump {
    fn run(mut self, messages: &Receiver<Message>) {
        while let Ok(first) = messages.recv() {
            if matches!(first, Message::Byte(_)) {
                thread::sleep(GATHER);
            }
            let (mut bytes, mut waiting) = (Vec::new(), Vec::new());
            for message in iter::once(first).chain(messages.try_iter().take(BACKLOG)) {
                match message {
                    Message::Byte(byte) => bytes.push(byte),
                    Message::Drain(reply) => waiting.push(reply),
                    Message::Watch(watcher) => {
                        if show(&watcher, self.recent.make_contiguous()) {
                            self.watchers.push(watcher);
                        }
                    }
                }
            }
            self.deliver(&bytes);
            for reply in waiting {
                self.end_line();
                let _ = reply.send(self.tail.clone());
            }
        }
    }

    fn deliver(&mut self, bytes: &[u8]) {
        if let Some(file) = &mut self.outlets.file
            && let Err(error) = file.write_all(bytes)
        {
            self.outlets.file = None;
            (self.outlets.on_failure)(error);
        }
        self.watchers.retain(|watcher| show(watcher, bytes));
        self.recent.extend(bytes);
        (self.recent).drain(..self.recent.len().saturating_sub(REPLAYED_BYTES));
        for &byte in bytes {
            match byte {
                b'\r' => {}
                b'\n' => self.end_line(),
                _ => self.line.push(byte),
            }
            if self.line.len() == LINE_BYTES {
                self.end_line();
            }
        }
    }

    fn end_line(&mut self) {
        if self.line.is_empty() {
            return;
        }
        let line = inert(&String::from_utf8_lossy(&self.line));
        self.line.clear();
        if self.outlets.echo {
            logger::write_lines(&format!("{line}\n"));
        }
        if let Some(start) = line.find(PANIC) {
            if !self.tail.has_just_panicked() {
                self.tail.panic = Some(line[start..].into());
            }
            self.tail.panic_seen_at = Some(Instant::now());
        }
        if self.tail.lines.len() == TAIL_LINES {
            self.tail.lines.pop_front();
        }
        self.tail.lines.push_back(line);
    }
}

/// Returns whether the watcher is still there. An empty write finds that out too.
fn show(mut watcher: &UnixStream, bytes: &[u8]) -> bool {
    let is_there = (watcher.write(&[])).and_then(|_| watcher.write_all(bytes));
    is_there
        .inspect_err(|_| _ = watcher.shutdown(Shutdown::Both))
        .is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_gets_everything_and_the_tail_stays_small_and_inert() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut console = Console::start(Outlets {
            file: Some(file.reopen().unwrap()),
            on_failure: Box::new(|error| panic!("{error}")),
            echo: false,
        });
        let flood = "x".repeat(100_000);
        let said = format!("[ 1.0] {PANIC}: oh\r\n{flood}\r\n\x1b[2Jbye");
        console.write_all(said.as_bytes()).unwrap();

        let tail = console.drain();
        assert_eq!(std::fs::read_to_string(file.path()).unwrap(), said);
        assert_eq!(tail.panic, Some(format!("{PANIC}: oh")));
        assert_eq!(tail.lines.len(), TAIL_LINES);
        assert!(tail.lines.iter().all(|line| line.len() <= LINE_BYTES));
        assert_eq!(tail.lines.back().unwrap(), r"\u{1b}[2Jbye");
    }
}
