//! One VM of a recording, or the host: joins its overflows with its guest samples, and writes them.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use vpmu_guest::feed::{Entry, TimedSample};
use vpmu_guest::{Details, Wait, WaitScanner};
use vpmu_profile::recording::{Sample, SourceId, Thread};
use vpmu_profile::{Layer, State};

use super::budget::Cost;
use super::exits::UNTRACED;
use super::frames::marker;
use super::guest::{Guest, Scene};
use super::sampler::{Overflow, RingRecord};
use super::scribe::Scribe;

/// Overflows on one vCPU that wait for a guest sample. A VMM that sends none must not fill our memory.
const MOST_WAITING: usize = 4096;
const GOOD_COVERAGE: f64 = 0.99;
/// The leaf of a thread that could run.
const RUNNABLE: &str = "[waiting for a CPU]";

pub(super) struct Subject {
    source: SourceId,
    label: String,
    guest: Option<Guest>,
    waiting: HashMap<u16, VecDeque<Overflow>>,
    /// Where each thread that is off the CPU waits.
    sleepers: HashMap<u32, Scene>,
    coverage: f64,
    /// `None` once the user has been told that it is too high.
    cost: Option<Cost>,
    /// The shortest period that the budget may choose. `None` if the period is fixed.
    floor: Option<Arc<AtomicU64>>,
}

impl Subject {
    pub(super) fn new(
        source: SourceId,
        vm: Option<String>,
        guest: Option<Guest>,
        floor: Option<Arc<AtomicU64>>,
    ) -> Self {
        Self {
            label: vm.unwrap_or_else(|| "the host".into()),
            waiting: HashMap::new(),
            sleepers: HashMap::new(),
            coverage: 1.0,
            cost: Some(Cost::default()),
            source,
            guest,
            floor,
        }
    }

    pub(super) fn catch(&mut self, scribe: &mut Scribe, catch: RingRecord) {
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
            RingRecord::Storm(reason) => scribe.note(format!(
                "{}: it had a storm of exits, mostly `{reason}`",
                self.label
            )),
            RingRecord::Coverage(share) => self.coverage = self.coverage.min(share),
        }
    }

    pub(super) fn hear(&mut self, scribe: &mut Scribe, entry: Entry) {
        let Some(guest) = &mut self.guest else { return };
        let mut lacks = Vec::new();
        match entry {
            Entry::Findings(findings) => {
                if let Some(build_id) = findings.linux {
                    guest.runs_linux(&mut scribe.out, &mut scribe.framer, build_id);
                }
                lacks = findings.lacks;
            }
            Entry::Sample(sample, details) => _ = self.answer(scribe, sample, details),
            Entry::Wait(wait) => _ = self.wait(scribe, wait),
            _ => {}
        }
        for lack in lacks
            .into_iter()
            .chain(self.guest.as_ref().and_then(Guest::take_lack))
        {
            scribe.note(format!("{}: {lack}", self.label));
        }
    }

    fn answer(&mut self, scribe: &mut Scribe, sample: TimedSample, details: Details) -> Option<()> {
        let TimedSample {
            vcpu,
            since,
            until,
            snapshot,
        } = sample;
        let waiting = self.waiting.get_mut(&vcpu)?;
        let due = waiting.iter().take_while(|overflow| overflow.time <= until);
        let mut due: Vec<_> = waiting.drain(..due.count()).collect();
        let answered = &due[due.partition_point(|overflow| overflow.time <= since)..];
        self.watch_cost(scribe, answered);
        // With none, another recorder asked for it.
        let guest = self.guest.as_mut().filter(|_| !answered.is_empty());
        let scene = guest.map(|it| {
            it.scene(
                &mut scribe.out,
                &mut scribe.framer,
                until,
                snapshot,
                details,
            )
        });
        // The follower stops at once for a guest sample, so the last overflow was its own.
        if let (Some(state), Some(last)) =
            (scene.as_ref().and_then(|it| it.followed), due.last_mut())
        {
            last.move_to_guest(state);
        }
        for overflow in &due {
            self.write(
                scribe,
                overflow,
                scene.as_ref().filter(|_| overflow.time > since),
            );
        }
        Some(())
    }

    fn watch_cost(&mut self, scribe: &mut Scribe, answered: &[Overflow]) -> Option<()> {
        let period = answered.first()?.period;
        let percent = (self.cost.as_mut()?).add(period, answered.iter().map(|it| it.state))?;
        match &self.floor {
            Some(floor) => _ = floor.fetch_max(period + 1, Ordering::Relaxed),
            None => {
                self.cost = None;
                scribe.note(format!(
                    "{}: at least {percent}% of the vCPUs' samples are of sampling's own work, which \
                     slows the guest and swells the hypervisor's share; lower -F, raise -c, or give \
                     neither",
                    self.label
                ));
            }
        }
        Some(())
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
        if overflow.weight > 1 {
            scribe.note(format!(
                "{}: it wakes so often that sampling all the time would slow it, so it is sampled \
                 for part of each quarter second; with -F or -c there are no gaps",
                self.label
            ));
        }
        if overflow.exit.as_deref() == Some(UNTRACED) {
            scribe.note(format!(
                "{}: it exits so often that tracing every exit would slow it, so some have the \
                 reason `{UNTRACED}`; with -F or -c all are traced",
                self.label
            ));
        }
        frames.reverse();
        let of_guest = |name| Thread {
            name,
            is_host: false,
        };
        let (pid, tid, comm, thread) = match (scene, &self.guest) {
            (
                Some(Scene {
                    task: Some(task),
                    thread,
                    ..
                }),
                _,
            ) => (task.pid, task.tid, &*task.name, of_guest(thread.as_deref())),
            (_, Some(guest)) if is_guests || scene.is_some() => {
                (0, 0, guest.name(), of_guest(None))
            }
            _ => {
                let (process, name) = scribe.processes.names(overflow.pid, overflow.tid);
                (
                    overflow.pid,
                    overflow.tid,
                    process,
                    Thread {
                        name,
                        is_host: true,
                    },
                )
            }
        };
        let sample = Sample {
            source: self.source,
            time: overflow.time,
            vcpu: overflow.vcpu,
            state: overflow.state,
            exit: overflow.exit.as_deref(),
            frames: &frames,
            pid,
            tid,
            comm,
        };
        let period = self
            .floor
            .is_some()
            .then_some(overflow.period * overflow.weight);
        scribe.out.thread_sample(&sample, thread, period);
    }

    fn wait(&mut self, scribe: &mut Scribe, wait: Wait) -> Option<()> {
        let (guest, out) = (self.guest.as_mut()?, &mut scribe.out);
        // One look can end as many waits as it starts.
        let has_room = self.sleepers.len() < 2 * WaitScanner::MOST_THREADS;
        if let Some((sample, details)) = wait.place.filter(|_| has_room) {
            let scene = guest.scene(out, &mut scribe.framer, wait.since, sample, details);
            self.sleepers.insert(wait.tid, scene);
        }
        let scene = self.sleepers.get(&wait.tid)?;
        if let (Some(task), length @ 1..) = (&scene.task, wait.until.saturating_sub(wait.since)) {
            let leaf = wait
                .is_runnable
                .then(|| marker(out, Layer::GuestKernel, Some(RUNNABLE)));
            let mut frames = Vec::from_iter(leaf);
            scene.add_frames(out, State::GuestKernel, &mut frames);
            frames.reverse();
            let at = Sample {
                source: self.source,
                time: wait.since,
                vcpu: None,
                state: State::GuestKernel,
                pid: task.pid,
                tid: task.tid,
                comm: &task.name,
                exit: None,
                frames: &frames,
            };
            let name = scene.thread.as_deref();
            out.wait(
                &at,
                Thread {
                    name,
                    is_host: false,
                },
                length,
            );
        }
        if !wait.goes_on {
            self.sleepers.remove(&wait.tid);
        }
        Some(())
    }

    pub(super) fn close(mut self, scribe: &mut Scribe) {
        for overflow in std::mem::take(&mut self.waiting).into_values().flatten() {
            self.write(scribe, &overflow, None);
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
