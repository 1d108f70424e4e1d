//! Joins overflows with guest samples, names their frames, and writes the recording. It has a thread
//! of its own, since loading a file's symbols takes longer than the rings take to fill.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use vpmu_guest::feed::Entry;
use vpmu_profile::recording::{Merger, Source, SourceId, Switches};

use super::frames::Framer;
use super::guest::{Guest, Origin};
use super::sampler::{Overflow, RingRecord};
use super::scribe::Scribe;
use super::subject::Subject;
use super::{Out, Totals};

/// The most that a recorder which is killed takes with it.
const BETWEEN_FLUSHES: Duration = Duration::from_millis(200);

/// Names a VM, the host, or a recording made elsewhere.
pub(super) type Key = usize;

pub(super) enum Work {
    /// If the period adapts, with the [floor](super::budget::Budget::floor) for that.
    Open(Key, Source, Option<Origin>, Option<Arc<AtomicU64>>),
    /// The catches must include every overflow that precedes one of the items.
    Round(Vec<(Key, RingRecord)>, Vec<(Key, Entry)>),
    Foreign(Key, Vec<u8>),
    Close(Key),
    Switches(Key, Vec<Switches>),
    Note(String),
    /// Answered by dropping it.
    Sync(Sender<()>),
}

pub(super) struct Resolver {
    subjects: HashMap<Key, Subject>,
    /// These outlive their subjects.
    sources: HashMap<Key, SourceId>,
    foreign: HashMap<Key, Option<Merger>>,
    scribe: Scribe,
}

impl Resolver {
    pub(super) fn new(out: Out, framer: Framer, on_note: Box<dyn FnMut(&str)>) -> Self {
        Self {
            subjects: HashMap::new(),
            sources: HashMap::new(),
            foreign: HashMap::new(),
            scribe: Scribe::new(out, framer, on_note),
        }
    }

    pub(super) fn run(mut self, work: &Receiver<Work>) -> io::Result<Totals> {
        let mut flushed = Instant::now();
        self.scribe.out.flush()?;
        loop {
            let has_to_flush = self.scribe.out.pending() > 0;
            match work.recv_timeout(if has_to_flush {
                2 * BETWEEN_FLUSHES
            } else {
                Duration::MAX
            }) {
                Ok(work) => self.take(work),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
            if flushed.elapsed() >= BETWEEN_FLUSHES {
                self.scribe.out.flush()?;
                flushed = Instant::now();
            }
        }
        let mismatches = self.scribe.framer.store.mismatches();
        let had_wrong_symbols = !mismatches.is_empty();
        mismatches
            .into_iter()
            .for_each(|note| self.scribe.note(note));
        let out = self.scribe.out;
        let totals = Totals {
            samples: out.samples(),
            lost: out.lost_samples(),
            had_wrong_symbols,
        };
        out.finish().map(|_| totals)
    }

    fn take(&mut self, work: Work) {
        match work {
            Work::Open(key, source, origin, floor) => {
                self.scribe.read_host_kernel();
                let id = self.scribe.out.source(&source);
                let subject = Subject::new(id, source.vm, origin.map(Guest::new), floor);
                self.sources.insert(key, id);
                self.subjects.insert(key, subject);
            }
            Work::Switches(key, vcpus) => {
                for (vcpu, totals) in (0..).zip(vcpus) {
                    self.scribe.out.switches(self.sources[&key], vcpu, totals);
                }
            }
            Work::Round(catches, items) => self.round(catches, items),
            Work::Foreign(key, bytes) => self.merge(key, &bytes),
            Work::Close(key) => {
                self.foreign.remove(&key);
                if let Some(subject) = self.subjects.remove(&key) {
                    subject.close(&mut self.scribe);
                }
            }
            Work::Note(text) => self.scribe.note(text),
            Work::Sync(done) => drop(done),
        }
    }

    fn round(&mut self, mut catches: Vec<(Key, RingRecord)>, items: Vec<(Key, Entry)>) {
        // A process may map a file on one CPU and run it on another.
        catches.sort_by_key(|(_, catch)| match catch {
            RingRecord::Overflow(Overflow { time, .. }) | RingRecord::Change(time, _) => *time,
            _ => u64::MAX,
        });
        for (key, catch) in catches {
            if let Some(subject) = self.subjects.get_mut(&key) {
                subject.catch(&mut self.scribe, catch);
            }
        }
        for (key, item) in items {
            if let Some(subject) = self.subjects.get_mut(&key) {
                subject.hear(&mut self.scribe, item);
            }
        }
        for note in std::mem::take(&mut self.scribe.framer.notes) {
            self.scribe.note(note);
        }
    }

    fn merge(&mut self, key: Key, bytes: &[u8]) {
        let slot = self
            .foreign
            .entry(key)
            .or_insert_with(|| Some(Merger::default()));
        let notes = match slot
            .as_mut()
            .map(|merger| merger.feed(bytes, &mut self.scribe.out))
        {
            Some(Ok(notes)) => notes,
            Some(Err(error)) => {
                *slot = None;
                vec![format!("the rest of a lab's recording is lost: {error}")]
            }
            None => Vec::new(),
        };
        notes.into_iter().for_each(|note| self.scribe.note(note));
    }
}
