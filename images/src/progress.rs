//! Showing on stderr that something slow is under way.

use std::io::{self, IsTerminal};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

/// One step of work: a line that vanishes when dropped on a terminal, and plain lines elsewhere.
pub(crate) struct Progress {
    what: String,
    bar: Option<ProgressBar>,
    tenths: u64,
}

impl Progress {
    pub(crate) fn start(what: impl Into<String>) -> Self {
        let what = what.into();
        let bar = io::stderr().is_terminal().then(ProgressBar::new_spinner);
        // indicatif draws nothing on a dumb terminal.
        let bar = bar.filter(|bar| !bar.is_hidden());
        match &bar {
            Some(bar) => {
                set_template(bar, "tallyvm: {msg} {spinner} {elapsed}");
                bar.set_message(what.clone());
                bar.enable_steady_tick(Duration::from_millis(100));
            }
            None => log::info!("{what}"),
        }
        Self {
            what,
            bar,
            tenths: 0,
        }
    }

    pub(crate) fn set(&mut self, done: u64, total: u64) {
        let tenths = (10 * done).checked_div(total).unwrap_or(0);
        match &self.bar {
            Some(bar) => {
                if bar.length().is_none() {
                    set_template(bar, "tallyvm: {msg} {wide_bar} {percent}% {elapsed}");
                }
                bar.set_length(total);
                bar.set_position(done);
            }
            None if tenths > self.tenths => log::info!("{}: {tenths}0%", self.what),
            None => {}
        }
        self.tenths = tenths;
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some(bar) = &self.bar {
            bar.finish_and_clear();
        }
    }
}

fn set_template(bar: &ProgressBar, template: &str) {
    if let Ok(style) = ProgressStyle::with_template(template) {
        bar.set_style(style);
    }
}
