//! Terminal settings: copying the host's to the guest, and raw mode.

use std::fs::File;
use std::sync::Arc;
use std::{io, panic};

use nix::sys::termios::{self, InputFlags, LocalFlags, OutputFlags, SetArg};
use serde::{Deserialize, Serialize};

use crate::sys;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct WindowSize {
    pub(crate) rows: u16,
    pub(crate) columns: u16,
}

/// The settings of the guest's pseudo-terminal.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Terminal {
    size: WindowSize,
    input_flags: u32,
    output_flags: u32,
    local_flags: u32,
    control_chars: [u8; termios::NCCS],
}

impl Terminal {
    /// The settings of `terminal`, for a guest that takes over its line discipline.
    pub(super) fn of(terminal: &File) -> io::Result<Self> {
        let settings = termios::tcgetattr(terminal)?;
        Ok(Self {
            size: sys::window_size(terminal)?,
            input_flags: settings.input_flags.bits(),
            output_flags: settings.output_flags.bits(),
            local_flags: settings.local_flags.bits(),
            control_chars: settings.control_chars,
        })
    }

    /// Leaves echo and output processing to a host terminal that stays cooked.
    pub(super) fn behind_cooked(mut self) -> Self {
        self.local_flags &= !(libc::ECHO | libc::ECHONL);
        self.output_flags &= !libc::OPOST;
        self
    }

    pub(super) fn key(&self, function: usize) -> u8 {
        self.control_chars[function]
    }

    pub(crate) fn apply(&self, terminal: &File) -> io::Result<()> {
        let mut settings = termios::tcgetattr(terminal)?;
        settings.input_flags = InputFlags::from_bits_retain(self.input_flags);
        settings.output_flags = OutputFlags::from_bits_retain(self.output_flags);
        settings.local_flags = LocalFlags::from_bits_retain(self.local_flags);
        settings.control_chars = self.control_chars;
        termios::tcsetattr(terminal, SetArg::TCSANOW, &settings)?;
        sys::set_window_size(terminal, self.size)
    }
}

/// Keeps a terminal raw until it is dropped, or any thread panics.
pub(super) struct RawMode(Arc<Saved>);

struct Saved {
    terminal: File,
    settings: libc::termios,
}

impl RawMode {
    pub(super) fn enter(terminal: File) -> io::Result<Self> {
        let mut settings = termios::tcgetattr(&terminal)?;
        let saved = Arc::new(Saved {
            terminal,
            settings: settings.clone().into(),
        });
        // Release builds abort on a panic, without running destructors.
        let (on_panic, report) = (Arc::downgrade(&saved), panic::take_hook());
        panic::set_hook(Box::new(move |info| {
            on_panic.upgrade().inspect(|saved| saved.restore());
            report(info);
        }));
        termios::cfmakeraw(&mut settings);
        termios::tcsetattr(&saved.terminal, SetArg::TCSANOW, &settings)?;
        Ok(Self(saved))
    }
}

impl Saved {
    fn restore(&self) {
        let _ = termios::tcsetattr(&self.terminal, SetArg::TCSANOW, &self.settings.into());
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        self.0.restore();
    }
}
