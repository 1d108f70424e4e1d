//! When a command that watches VMs is to end: at a signal, or after a time.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Context;
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

use crate::process::{ECHO, fatal_signals};

pub(crate) struct Until {
    signalled: Arc<AtomicBool>,
    deadline: Option<Instant>,
}

impl Until {
    /// A second signal ends the process at once.
    pub(crate) fn signalled() -> anyhow::Result<Self> {
        let signalled = Arc::<AtomicBool>::default();
        let mut signals = Signals::new(fatal_signals()).context("cannot catch signals")?;
        let flag = signalled.clone();
        thread::spawn(move || {
            let mut first = None;
            for signal in &mut signals {
                flag.store(true, Ordering::Relaxed);
                if first.get_or_insert_with(Instant::now).elapsed() > ECHO {
                    let _ = emulate_default_handler(signal);
                }
            }
        });
        let deadline = None;
        Ok(Self {
            signalled,
            deadline,
        })
    }

    /// The time starts now.
    pub(crate) fn or_after(&mut self, duration: Option<Duration>) {
        self.deadline = duration.map(|duration| Instant::now() + duration);
    }

    pub(crate) fn is_reached(&self) -> bool {
        self.signalled.load(Ordering::Relaxed)
            || self.deadline.is_some_and(|at| at <= Instant::now())
    }
}
