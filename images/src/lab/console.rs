//! The lab's serial console, on which the emulator's own complaints also arrive.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::thread::{self, JoinHandle};

const KEPT_BYTES: usize = 16 << 10;
/// Enough for an oops and the panic that follows it.
const SHOWN_LINES: usize = 60;

pub(super) struct Console(JoinHandle<Tail>);

impl Console {
    /// Reads `output` to its end, copying it to stderr if `verbose`.
    pub(super) fn watch(mut output: impl Read + Send + 'static, verbose: bool) -> Self {
        Self(thread::spawn(move || {
            let bytes = VecDeque::new();
            let mut tail = Tail { bytes, verbose };
            let _ = io::copy(&mut output, &mut tail);
            tail
        }))
    }

    /// Waits for the end, and returns the last lines unless they have been shown already.
    pub(super) fn last_lines(self) -> Vec<String> {
        let tail = self.0.join().ok().filter(|tail| !tail.verbose);
        let bytes = tail.map(|tail| Vec::from(tail.bytes)).unwrap_or_default();
        let mut lines: Vec<String> = (String::from_utf8_lossy(&bytes).lines())
            .map(|line| line.replace(char::is_control, ""))
            .filter(|line| !line.is_empty())
            .collect();
        lines.split_off(lines.len().saturating_sub(SHOWN_LINES))
    }
}

struct Tail {
    bytes: VecDeque<u8>,
    verbose: bool,
}

impl Write for Tail {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.verbose {
            let _ = io::stderr().write_all(bytes);
        }
        self.bytes.extend(bytes);
        let excess = self.bytes.len().saturating_sub(KEPT_BYTES);
        self.bytes.drain(..excess);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
