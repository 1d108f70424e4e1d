//! A VM's side of `tallyvm count`: counts its command, and says how far that has got.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use anyhow::Context;
use tallyvm_machine::{Counter, Handle};
use vpmu_lease::protocol::NoticeKind;

const BETWEEN_REPORTS: Duration = Duration::from_secs(30);

pub(super) struct Counting {
    counter: Arc<Counter>,
    file: File,
    /// Dropping it ends the reports.
    _reporting: Sender<()>,
}

impl Counting {
    pub(super) fn start(machine: &Handle, file: File, with_paths: bool) -> anyhow::Result<Self> {
        let counter = Arc::new(
            machine
                .count(with_paths)
                .context("cannot count the command")?,
        );
        machine.audit(NoticeKind::Traced, "counted by its owner".into());
        let (reporting, done) = mpsc::channel();
        let watched = counter.clone();
        thread::spawn(move || {
            while done.recv_timeout(BETWEEN_REPORTS) == Err(RecvTimeoutError::Timeout) {
                log::info!(
                    "{} million instructions so far",
                    watched.instructions() / 1_000_000
                );
            }
        });
        Ok(Self {
            _reporting: reporting,
            counter,
            file,
        })
    }

    pub(super) fn finish(self, machine: &Handle) -> anyhow::Result<()> {
        // The quota may have changed meanwhile.
        machine.may_trace()?;
        let mut file = BufWriter::new(self.file);
        serde_json::to_writer(&mut file, &self.counter.take())?;
        file.flush().context("cannot pass the counts on")
    }
}
