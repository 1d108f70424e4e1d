//! Reaps every process that ends, and tells whoever is waiting for one.

use std::collections::HashMap;
use std::io;
use std::process::{Command, ExitStatus};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Mutex, MutexGuard, PoisonError};

use nix::unistd::Pid;

use crate::sys;

#[derive(Default)]
pub(super) struct Children(Mutex<HashMap<Pid, Sender<ExitStatus>>>);

impl Children {
    /// Nothing is reaped meanwhile: `Command` itself waits for a child that fails to execute.
    fn awaited(&self) -> MutexGuard<'_, HashMap<Pid, Sender<ExitStatus>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The status comes only while some thread is in [`Self::reap_until`].
    pub(super) fn spawn(&self, command: &mut Command) -> io::Result<(Pid, Receiver<ExitStatus>)> {
        let (mut awaited, (sender, status)) = (self.awaited(), mpsc::channel());
        let pid = Pid::from_raw(command.spawn()?.id().cast_signed());
        awaited.insert(pid, sender);
        Ok((pid, status))
    }

    pub(super) fn reap_until(&self, last: Pid) -> io::Result<()> {
        while self.awaited().contains_key(&last) {
            sys::await_child()?;
            let mut awaited = self.awaited();
            if let Some((pid, status)) = sys::reap()
                && let Some(waiter) = awaited.remove(&pid)
            {
                let _ = waiter.send(status);
            }
        }
        Ok(())
    }
}
