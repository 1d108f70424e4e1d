//! Joins overflows with guest samples, names their frames, and writes the recording. It has a thread
//! of its own, since loading a file's symbols takes longer than the rings take to fill.

use std::collections::{HashMap, HashSet, VecDeque};
use std::io;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use vpmu_guest::feed::{Item, TimedSample};
use vpmu_profile::recording::{FrameId, Merger, Sample, Source, SourceId, Switches};
use vpmu_profile::{Layer, State, inert};

use super::cost::Cost;
use super::frames::{Framer, Owner};
use super::guest::{Guest, Scene};
use super::host_kernel::HostKernel;
use super::processes::{self, Processes};
use super::sampler::{Overflow, RingRecord};
use super::{Out, Totals};

/// The most that a recorder which is killed takes with it.
const BETWEEN_FLUSHES: Duration = Duration::from_millis(200);
/// Overflows on one vCPU that wait for a guest sample. A VMM that sends none must not fill our memory.
const MOST_WAITING: usize = 4096;
const GOOD_COVERAGE: f64 = 0.99;

/// Names a VM, the host, or a recording made elsewhere.
pub(super) type Key = usize;

/// A VM's shared folders, and its kernel.
pub(super) type Files = (Vec<PathBuf>, PathBuf);

pub(super) enum Work {
    Open(Key, Source, Option<Files>),
    /// The catches must include every overflow that precedes one of the items.
    Round(Vec<(Key, RingRecord)>, Vec<(Key, Item)>),
    Foreign(Key, Vec<u8>),
    Close(Key),
    Switches(Key, Vec<Switches>),
    Note(String),
    /// Answered by dropping it.
    Sync(Sender<()>),
}

struct Subject {
    source: SourceId,
    label: String,
    guest: Option<Guest>,
    waiting: HashMap<u16, VecDeque<Overflow>>,
    coverage: f64,
    cost: Cost,
}

pub(super) struct Resolver {
    subjects: HashMap<Key, Subject>,
    /// These outlive their subjects.
    sources: HashMap<Key, SourceId>,
    foreign: HashMap<Key, Option<Merger>>,
    scribe: Scribe,
}

/// What all subjects share.
struct Scribe {
    out: Out,
    framer: Framer,
    processes: Processes,
    kernel: Option<HostKernel>,
    told: HashSet<String>,
    on_note: Box<dyn FnMut(&str)>,
}

impl Resolver {
    pub(super) fn new(out: Out, framer: Framer, on_note: Box<dyn FnMut(&str)>) -> Self {
        Self {
            subjects: HashMap::new(),
            sources: HashMap::new(),
            foreign: HashMap::new(),
            scribe: Scribe {
                out,
                framer,
                processes: Processes::default(),
                kernel: None,
                told: HashSet::new(),
                on_note,
            },
        }
    }

    pub(super) fn run(mut self, work: &Receiver<Work>) -> io::Result<Totals> {
        let mut flushed = Instant::now();
        self.scribe.out.flush()?;
        for work in work {
            self.take(work);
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
            Work::Open(key, source, files) => {
                self.scribe.read_host_kernel();
                let subject = Subject {
                    source: self.scribe.out.source(&source),
                    label: source.vm.unwrap_or_else(|| "the host".into()),
                    guest: files.map(|(folders, kernel)| Guest::new(folders, kernel)),
                    waiting: HashMap::new(),
                    coverage: 1.0,
                    cost: Cost::default(),
                };
                self.sources.insert(key, subject.source);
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

    fn round(&mut self, mut catches: Vec<(Key, RingRecord)>, items: Vec<(Key, Item)>) {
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

impl Subject {
    fn catch(&mut self, scribe: &mut Scribe, catch: RingRecord) {
        match catch {
            RingRecord::Overflow(
                overflow @ Overflow {
                    vcpu: Some(vcpu), ..
                },
            ) => {
                let waiting = self.waiting.entry(vcpu).or_default();
                waiting.push_back(overflow);
                if waiting.len() > MOST_WAITING
                    && let Some(oldest) = waiting.pop_front()
                {
                    self.write(scribe, &oldest, None);
                }
            }
            RingRecord::Overflow(overflow) => self.write(scribe, &overflow, None),
            RingRecord::Change(time, change) => scribe.processes.apply(time, change),
            RingRecord::Lost(count) => {
                let why = "the recorder fell behind; lower -F, raise -c, or give it a CPU of its own";
                scribe.out.lost(self.source, count, why);
            }
            RingRecord::Throttled => scribe.note(format!(
                "{}: the host throttled sampling, so samples are missing; lower -F, raise -c, or raise \
                 kernel.perf_event_max_sample_rate",
                self.label
            )),
            RingRecord::Coverage(share) => self.coverage = self.coverage.min(share),
        }
    }

    fn hear(&mut self, scribe: &mut Scribe, item: Item) {
        let Some(guest) = &mut self.guest else { return };
        match item {
            Item::Findings(findings) => {
                if let Some(build_id) = findings.linux {
                    guest.runs_linux(&mut scribe.out, &mut scribe.framer, build_id);
                }
                for lack in findings.lacks {
                    scribe.note(format!("{}: {lack}", self.label));
                }
            }
            Item::Sighting(TimedSample {
                vcpu,
                since,
                until,
                snapshot,
            }) => {
                let Some(waiting) = self.waiting.get_mut(&vcpu) else {
                    return;
                };
                let due = waiting.iter().take_while(|overflow| overflow.time <= until);
                let mut due: Vec<_> = waiting.drain(..due.count()).collect();
                let answered = due.iter().filter(|overflow| overflow.time > since);
                self.cost.add(answered.map(|overflow| overflow.state));
                // With none, another recorder asked for it.
                let is_needed = due.iter().any(|overflow| overflow.time > since);
                let scene =
                    is_needed.then(|| guest.scene(&mut scribe.out, &mut scribe.framer, snapshot));
                if let Some(state) = scene.as_ref().and_then(|scene| scene.followed) {
                    // The follower stops at once for a guest sample, so the last overflow was its own.
                    due.last_mut()
                        .into_iter()
                        .for_each(|overflow| overflow.move_to_guest(state));
                }
                for overflow in &due {
                    self.write(
                        scribe,
                        overflow,
                        scene.as_ref().filter(|_| overflow.time > since),
                    );
                }
            }
        }
    }

    fn write(&self, scribe: &mut Scribe, overflow: &Overflow, scene: Option<&Scene>) {
        let mut frames = scribe.host_frames(overflow);
        let is_guests = matches!(overflow.state, State::GuestUser | State::GuestKernel);
        match scene {
            Some(scene) => scene.add_frames(&mut scribe.out, overflow.state, &mut frames),
            None if is_guests => scribe.note(format!(
                "{}: some samples have no stack, because the VM could not hand it over in \
                 time; lower -F or raise -c",
                self.label
            )),
            None => {}
        }
        frames.reverse();
        let (pid, tid, comm) = match (scene.and_then(|scene| scene.task.as_ref()), &self.guest) {
            (Some(task), _) => (task.pid, task.tid, &*task.name),
            (None, Some(guest)) if is_guests || scene.is_some() => (0, 0, guest.name()),
            _ => (
                overflow.pid,
                overflow.tid,
                &*scribe.processes.get(overflow.pid).name,
            ),
        };
        scribe.out.sample(&Sample {
            source: self.source,
            time: overflow.time,
            vcpu: overflow.vcpu,
            state: overflow.state,
            exit: overflow.exit.as_deref(),
            frames: &frames,
            pid,
            tid,
            comm,
        });
    }

    fn close(mut self, scribe: &mut Scribe) {
        for overflow in std::mem::take(&mut self.waiting).into_values().flatten() {
            self.write(scribe, &overflow, None);
        }
        if let Some(note) = self.cost.note(&self.label) {
            scribe.note(note);
        }
        if self.coverage < GOOD_COVERAGE {
            scribe.note(format!(
                "{}: the host was short of counters, and sampled some states for only {:.0}% of \
                 the time; `-e cpu-clock` needs no counter",
                self.label,
                (100.0 * self.coverage).floor()
            ));
        }
    }
}

impl Scribe {
    fn note(&mut self, text: String) {
        // A guest must not flood the terminal, nor the recording.
        const MOST_NOTES: usize = 256;
        if self.told.len() < MOST_NOTES && !self.told.contains(&text) {
            (self.on_note)(&inert(&text));
            self.out.note(&text);
            self.told.insert(text);
        }
    }

    fn read_host_kernel(&mut self) {
        if self.kernel.is_some() {
            return;
        }
        let kernel = HostKernel::read();
        if kernel.is_none() {
            self.note(
                "the host hides its kernel's addresses, so its functions have no names; \
                 run this as root, or run `sudo sysctl kernel.kptr_restrict=0`"
                    .into(),
            );
        }
        self.kernel = Some(kernel.unwrap_or_default());
    }

    /// Innermost first.
    fn host_frames(&mut self, overflow: &Overflow) -> Vec<FrameId> {
        let mut frames = Vec::new();
        if let Some(kernel) = &mut self.kernel {
            kernel.add_frames(&mut self.out, &overflow.kernel, &mut frames);
        }
        if let Some(stack) = &overflow.user {
            let space = self.processes.get(overflow.pid).space(overflow.pid);
            let owner = Owner {
                layer: Layer::HostUser,
                space: Some(&space),
                places: &|path| processes::places(overflow.pid, path),
            };
            self.framer
                .add_frames(&mut self.out, &owner, stack, &mut frames);
        }
        frames
    }
}
