//! Keeps a sampler on every thread that works for a VM, and passes what they catch to the resolver.

use std::collections::{HashMap, HashSet};
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::unistd::Pid;
use vpmu_guest::feed::Decoder;
use vpmu_profile::recording::{Source, Switches};
use vpmu_profile::symbols::Store;

use super::frames::Framer;
use super::plan::Plan;
use super::resolver::{Files, Key, Resolver, Work};
use super::sampler::{RingRecord, Sampler};
use super::stream::{self, Stream};
use super::{Options, Out, Subject, Target, Totals};
use crate::Error;
use crate::exits::Tracepoint;
use crate::threads::{self, OWN_THREADS};

const ROUND: Duration = Duration::from_millis(20);
const BETWEEN_THREAD_SCANS: Duration = Duration::from_secs(1);
/// Rounds that may wait for the resolver. Past that the rings fill, and count what they lose.
const BACKLOG: usize = 512;
/// How long VMs may take to say the last of what they have.
const TIME_TO_END: Duration = Duration::from_secs(20);

const NO_EXITS: &str = "exit reasons are missing, since this user may not trace KVM; run this as \
    root, with tracefs mounted on /sys/kernel/tracing";

/// A VM that is being recorded, here or elsewhere.
struct Vm {
    key: Key,
    stream: Stream,
    unread: Vec<u8>,
    /// `None` if it sends a recording of its own.
    local: Option<Local>,
}

struct Local {
    vmm: Pid,
    plan: Plan,
    decoder: Decoder,
    samplers: HashMap<Pid, Sampler>,
}

/// Writes one recording. Dropping it detaches from everything.
pub struct Recorder {
    options: Options,
    plan: Option<Plan>,
    tracepoint: Option<Arc<Tracepoint>>,
    vms: Vec<Vm>,
    host: Option<(Key, Vec<Sampler>)>,
    keys: std::ops::RangeFrom<Key>,
    /// `None` once sampling has stopped.
    next_scan: Option<Instant>,
    work: SyncSender<Work>,
    resolver: JoinHandle<io::Result<Totals>>,
}

impl Recorder {
    /// A recorder that has nothing to record yet. `on_note` hears of each caveat, once.
    pub fn new(
        options: Options,
        out: impl Write + Send + 'static,
        on_note: impl FnMut(&str) + Send + 'static,
    ) -> Result<Self, Error> {
        let store = Store::new(options.symbols.as_deref())?;
        let (work, inbox) = mpsc::sync_channel(BACKLOG);
        let resolve = move || {
            Resolver::new(
                Out::new(Box::new(out)),
                Framer::new(store),
                Box::new(on_note),
            )
            .run(&inbox)
        };
        Ok(Self {
            resolver: thread::Builder::new()
                .name(OWN_THREADS.into())
                .spawn(resolve)?,
            tracepoint: Tracepoint::find(),
            plan: None,
            vms: Vec::new(),
            host: None,
            keys: 0..,
            next_scan: Some(Instant::now()),
            options,
            work,
        })
    }

    /// Starts to sample a VM of this host.
    pub fn attach(&mut self, target: Target) -> Result<Subject, Error> {
        let threads = threads::of_vm(target.vmm);
        let vcpus = threads.iter().filter(|thread| thread.vcpu.is_some());
        let vcpus: Vec<_> = vcpus.map(|thread| thread.tid).collect();
        let plan = self.plan(&vcpus)?;
        let mut samplers = HashMap::new();
        for thread in threads {
            match Sampler::on_thread(plan, thread, self.tracepoint.as_ref()) {
                Err(Error::Gone) => {}
                sampler => drop(samplers.insert(thread.tid, sampler?)),
            }
        }
        let stream = Stream::new(target.feed)?;

        let key = self.open(
            plan,
            Some(target.name),
            Some((target.folders, target.kernel)),
        );
        if (vcpus.iter().filter_map(|vcpu| samplers.get(vcpu)))
            .any(|sampler| !sampler.knows_exits())
        {
            self.note(NO_EXITS.into());
        }
        samplers
            .values()
            .try_for_each(|sampler| sampler.set_enabled(true))?;
        let local = Local {
            vmm: target.vmm,
            decoder: Decoder::default(),
            plan,
            samplers,
        };
        self.add(key, stream, Some(local));
        Ok(Subject(key))
    }

    /// Adds the running totals of a VM's vCPUs, in place of the last.
    pub fn switches(&self, Subject(key): Subject, vcpus: Vec<Switches>) {
        self.send(Work::Switches(key, vcpus));
    }

    /// Starts to sample all that the host does beside the VMs that are attached.
    pub fn attach_host(&mut self) -> Result<(), Error> {
        let plan = self.plan(&[])?;
        let samplers = threads::cpus().map(|cpu| Sampler::on_cpu(plan, cpu));
        let samplers = samplers.filter(|sampler| !matches!(sampler, Err(Error::Gone)));
        let samplers = samplers.collect::<Result<Vec<_>, _>>()?;
        let key = self.open(plan, None, None);
        samplers
            .iter()
            .try_for_each(|sampler| sampler.set_enabled(true))?;
        self.host = Some((key, samplers));
        Ok(())
    }

    /// Takes in a recording that is being made elsewhere, which ends when our side is shut down.
    pub fn merge(&mut self, recording: UnixStream) -> Result<(), Error> {
        let key = self.keys.next().unwrap_or_default();
        self.add(key, Stream::new(recording)?, None);
        Ok(())
    }

    /// Adds a caveat to the recording.
    pub fn note(&self, text: String) {
        self.send(Work::Note(text));
    }

    /// Whether any of its VMs is still there.
    pub fn has_vms(&self) -> bool {
        !self.vms.is_empty()
    }

    /// Whether the recording cannot be written. [`finish`](Self::finish) says why.
    pub fn has_failed(&self) -> bool {
        self.resolver.is_finished()
    }

    /// Records for a few hundredths of a second. Call it again at once.
    pub fn round(&mut self) {
        let end = Instant::now() + ROUND;
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            let streams = self.vms.iter().map(|vm| &vm.stream);
            stream::wait(
                streams.filter(|stream| !stream.has_ended()),
                left + Duration::from_millis(1),
            );
            self.vms
                .iter_mut()
                .for_each(|vm| vm.stream.read(&mut vm.unread));
        }
        self.collect();
    }

    /// Detaches from everything, and ends the recording.
    pub fn finish(mut self) -> Result<Totals, Error> {
        self.next_scan = None;
        let locals = self.vms.iter().filter_map(|vm| vm.local.as_ref());
        let samplers = locals.flat_map(|local| local.samplers.values());
        for sampler in samplers.chain(self.host.iter().flat_map(|(_, samplers)| samplers)) {
            sampler.set_enabled(false)?;
        }
        self.collect();
        if let Some((key, samplers)) = self.host.take() {
            self.close(key, samplers);
        }

        self.vms.iter().for_each(|vm| vm.stream.ask_to_end());
        let deadline = Instant::now() + TIME_TO_END;
        while self.has_vms() && !self.has_failed() {
            if Instant::now() > deadline {
                self.vms.iter_mut().for_each(|vm| vm.stream.abandon());
            }
            self.round();
        }
        drop(self.work);
        let outcome = self.resolver.join();
        (outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))).map_err(Error::Write)
    }

    fn plan(&mut self, vcpus: &[Pid]) -> Result<Plan, Error> {
        match self.plan {
            Some(plan) => Ok(plan),
            None => Ok(*self
                .plan
                .insert(Plan::new(self.options.event, self.options.rate, vcpus)?)),
        }
    }

    fn open(&mut self, plan: Plan, vm: Option<String>, files: Option<Files>) -> Key {
        let key = self.keys.next().unwrap_or_default();
        let source = Source {
            vm,
            event: plan.event.to_string(),
            period: plan.period,
            emulated: self.options.emulated,
        };
        let (done, wait) = mpsc::channel();
        self.send(Work::Open(key, source, files));
        // The first reads the host's symbols, which should not be part of the profile.
        if self.host.is_none() && self.vms.is_empty() {
            self.send(Work::Sync(done));
            let _ = wait.recv();
        }
        key
    }

    fn add(&mut self, key: Key, stream: Stream, local: Option<Local>) {
        let unread = Vec::new();
        self.vms.push(Vm {
            key,
            stream,
            unread,
            local,
        });
    }

    fn send(&self, work: Work) {
        // If the resolver has ended, `finish` says why.
        let _ = self.work.send(work);
    }

    /// The feeds have been read before the rings, so no guest sample overtakes its overflow.
    fn collect(&mut self) {
        let (mut catches, mut items) = (Vec::new(), Vec::new());
        let scan = self.next_scan.is_some_and(|at| at <= Instant::now());
        if scan {
            self.next_scan = Some(Instant::now() + BETWEEN_THREAD_SCANS);
        }
        let mut covered = HashSet::new();
        for vm in &mut self.vms {
            let Some(local) = &mut vm.local else {
                let bytes = std::mem::take(&mut vm.unread);
                let _ = self.work.send(Work::Foreign(vm.key, bytes));
                continue;
            };
            match local.decoder.decode(&vm.unread) {
                Ok(decoded) => items.extend(decoded.into_iter().map(|item| (vm.key, item))),
                Err(_) => vm.stream.abandon(),
            }
            // Its room stays, so that the next batch takes fewer reads.
            vm.unread.clear();
            covered.extend(
                local
                    .samplers
                    .keys()
                    .filter(|_| self.host.is_some())
                    .copied(),
            );
            catches.extend(local.drain(scan).into_iter().map(|catch| (vm.key, catch)));
        }
        if let Some((key, samplers)) = &mut self.host {
            let mut caught = Vec::new();
            samplers
                .iter_mut()
                .for_each(|sampler| sampler.drain(|tid| covered.contains(&tid), &mut caught));
            catches.extend(caught.into_iter().map(|catch| (*key, catch)));
        }
        self.send(Work::Round(catches, items));

        let ended: Vec<_> = self
            .vms
            .extract_if(.., |vm| vm.stream.has_ended())
            .collect();
        for Vm { key, local, .. } in ended {
            self.close(
                key,
                local
                    .into_iter()
                    .flat_map(|local| local.samplers.into_values()),
            );
        }
    }

    fn close(&self, key: Key, samplers: impl IntoIterator<Item = Sampler>) {
        let mut catches = Vec::new();
        samplers
            .into_iter()
            .for_each(|sampler| sampler.close(&mut catches));
        let catches = catches.into_iter().map(|catch| (key, catch)).collect();
        self.send(Work::Round(catches, Vec::new()));
        self.send(Work::Close(key));
    }
}

impl Local {
    /// With `scan`, it also follows the threads that have started or ended.
    fn drain(&mut self, scan: bool) -> Vec<RingRecord> {
        let mut catches = Vec::new();
        let threads = scan.then(|| threads::of_vm(self.vmm));
        (self.samplers.values_mut()).for_each(|sampler| sampler.drain(|_| false, &mut catches));
        let Some(threads) = threads else {
            return catches;
        };
        let has_ended = |tid: &Pid, _: &mut _| threads.iter().all(|thread| thread.tid != *tid);
        (self.samplers.extract_if(has_ended)).for_each(|(_, sampler)| sampler.close(&mut catches));
        for thread in threads {
            if !self.samplers.contains_key(&thread.tid)
                && let Ok(sampler) = Sampler::on_thread(self.plan, thread, None)
                && sampler.set_enabled(true).is_ok()
            {
                self.samplers.insert(thread.tid, sampler);
            }
        }
        catches
    }
}
