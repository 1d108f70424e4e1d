//! Writes tallyvm's own messages to stderr. `log::set_max_level` turns debugging ones on.

use std::io::{self, Write};

use log::{LevelFilter, Log, Metadata, Record};
use nix::sys::termios::{self, OutputFlags};

struct Stderr;

pub(crate) fn install() {
    if log::set_logger(&Stderr).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
}

impl Log for Stderr {
    /// Other crates log each malformed request, which would let a guest flood the terminal.
    fn enabled(&self, metadata: &Metadata) -> bool {
        let target = metadata.target();
        target.starts_with("tallyvm") || target.starts_with("vpmu")
    }

    fn log(&self, record: &Record) {
        if self.enabled(record.metadata()) {
            write_lines(&format!("tallyvm: {}\n", record.args()));
        }
    }

    fn flush(&self) {}
}

/// Writes to stderr in one piece, with the carriage returns that a raw terminal would not add.
pub(crate) fn write_lines(text: &str) {
    let is_raw = termios::tcgetattr(io::stderr())
        .is_ok_and(|terminal| !terminal.output_flags.contains(OutputFlags::OPOST));
    // With stderr gone there is nobody to tell.
    let _ = if is_raw {
        io::stderr().write_all(text.replace('\n', "\r\n").as_bytes())
    } else {
        io::stderr().write_all(text.as_bytes())
    };
}
