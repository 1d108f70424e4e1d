//! Takes keys from the terminal as they are typed.

use std::io;

use nix::sys::termios::{self, LocalFlags, SetArg, SpecialCharacterIndices, Termios};
use nix::unistd::{getpgrp, tcgetpgrp};

/// While this lives, keys can be read as they are typed, and are not echoed.
pub(crate) struct Keyboard(Termios);

impl Keyboard {
    /// Returns nothing unless stdin is a terminal that we may read without being suspended.
    ///
    /// Unlike raw mode it leaves Ctrl-C alone, which is the only way out of a guest that `run` shows.
    pub(crate) fn grab() -> Option<Self> {
        let line_editing = LocalFlags::ICANON | LocalFlags::ECHO | LocalFlags::IEXTEN;
        Self::with_mode(|mode| mode.local_flags.remove(line_editing))
    }

    /// The same with Ctrl-C and every other key.
    pub(crate) fn grab_all() -> Option<Self> {
        Self::with_mode(termios::cfmakeraw)
    }

    fn with_mode(change: impl FnOnce(&mut Termios)) -> Option<Self> {
        if !is_foreground() {
            return None;
        }
        let saved = termios::tcgetattr(io::stdin()).ok()?;
        let mut mode = saved.clone();
        change(&mut mode);
        mode.control_chars[SpecialCharacterIndices::VMIN as usize] = 1;
        mode.control_chars[SpecialCharacterIndices::VTIME as usize] = 0;
        termios::tcsetattr(io::stdin(), SetArg::TCSANOW, &mode).ok()?;
        Some(Self(saved))
    }
}

impl Drop for Keyboard {
    fn drop(&mut self) {
        if is_foreground() {
            let _ = termios::tcsetattr(io::stdin(), SetArg::TCSANOW, &self.0);
        }
    }
}

pub(crate) fn is_foreground() -> bool {
    tcgetpgrp(io::stdin()) == Ok(getpgrp())
}
