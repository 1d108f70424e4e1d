//! When a command that watches VMs is to end: at a signal, or after a time.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Context;
use signal_hook::flag;

use crate::process::fatal_signals;

pub(crate) struct Until {
    signalled: Arc<AtomicBool>,
    deadline: Option<Instant>,
}

impl Until {
    /// A second signal ends the process at once.
    pub(crate) fn signalled() -> anyhow::Result<Self> {
        let signalled = Arc::<AtomicBool>::default();
        for signal in fatal_signals() {
            flag::register_conditional_default(signal, signalled.clone())
                .and_then(|_| flag::register(signal, signalled.clone()))
                .context("cannot catch signals")?;
        }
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
