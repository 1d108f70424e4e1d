//! Keeps a sampler on every thread that works for a VM, and passes what they catch to the resolver.

use std::collections::HashSet;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::mpsc::{self, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::unistd::Pid;
use vpmu_profile::recording::{Source, Switches};
use vpmu_profile::symbols::{LinesOf, Store};

use super::budget::Budget;
use super::duty::DutyCycle;
use super::frames::Framer;
use super::guest::Origin;
use super::local::Local;
use super::plan::{Plan, Rate};
use super::resolver::{Key, Resolver, Work};
use super::sampler::Sampler;
use super::stream::{self, Stream};
use super::{Options, Out, Subject, Target, Totals};
use crate::Error;
use crate::exits::Tracepoint;
use crate::threads::{self, OWN_THREADS};

const SHORTEST_ROUND: Duration = Duration::from_millis(20);
const LONGEST_ROUND: Duration = Duration::from_millis(250);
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

/// Writes one recording. Dropping it detaches from everything.
pub struct Recorder {
    options: Options,
    has_budget: bool,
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
        let mut store = Store::new(options.symbols.as_deref())?;
        store.set_lines(LinesOf::OwnFiles);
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
            has_budget: false,
            plan: None,
            vms: Vec::new(),
            host: None,
            keys: 0..,
            next_scan: Some(Instant::now()),
            options,
            work,
        })
    }

    /// Lets each VM's period adapt, so that its samples add less than 5% to its instructions.
    /// [`Rate::Frequency`] is then the most that it samples at. Call it before attaching anything.
    pub fn keep_to_budget(&mut self) {
        self.has_budget = true;
    }

    /// Starts to sample a VM of this host.
    pub fn attach(&mut self, target: Target) -> Result<Subject, Error> {
        self.attach_with_files(target, None)
    }

    /// The same, with a socket on which the VMM answers [queries](vpmu_guest::files) for the files
    /// that only the guest has.
    pub fn attach_with_files(
        &mut self,
        target: Target,
        files: Option<UnixStream>,
    ) -> Result<Subject, Error> {
        let threads = threads::of_vm(target.vmm);
        let vcpus = threads.iter().filter(|thread| thread.vcpu.is_some());
        let vcpus: Vec<_> = vcpus.map(|thread| thread.tid).collect();
        let plan = self.plan(&vcpus)?;
        let local = Local::open(
            target.vmm,
            threads,
            plan,
            self.budget(plan),
            self.tracepoint.as_ref(),
        )?;
        let stream = Stream::new(target.feed)?;

        let origin = Origin {
            folders: target.folders,
            kernel: target.kernel,
            vmm: target.vmm,
            files,
        };
        let floor = local.budget.as_ref().map(Budget::floor);
        let key = self.open(local.plan, Some((target.name, origin)), floor);
        if (vcpus.iter().filter_map(|vcpu| local.samplers.get(vcpu)))
            .any(|sampler| !sampler.knows_exits())
        {
            self.note(NO_EXITS.into());
        }
        (local.samplers.values()).try_for_each(|sampler| sampler.set_enabled(true))?;
        self.add(key, stream, Some(local));
        Ok(Subject(key))
    }

    /// Adds the running totals of a VM's vCPUs, in place of the last.
    pub fn switches(&self, Subject(key): Subject, vcpus: Vec<Switches>) {
        self.send(Work::Switches(key, vcpus));
    }

    /// Starts to sample all that the host does beside the VMs that are attached.
    pub fn attach_host(&mut self) -> Result<(), Error> {
        let mut plan = self.plan(&[])?;
        // The host's period does not change, but its samples must weigh as the VMs' do.
        let budget = self.budget(plan);
        plan.period = budget
            .as_ref()
            .map_or(plan.period, |it| it.period_near(plan.period));
        let samplers = threads::cpus().map(|cpu| Sampler::on_cpu(plan, cpu));
        let samplers = samplers.filter(|sampler| !matches!(sampler, Err(Error::Gone)));
        let samplers = samplers.collect::<Result<Vec<_>, _>>()?;
        let key = self.open(plan, None, budget.as_ref().map(Budget::floor));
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

    /// Records for up to a quarter of a second. Call it again at once.
    pub fn round(&mut self) {
        let start = Instant::now();
        let longest = self
            .time_to_switch()
            .map_or(LONGEST_ROUND, |it| it.min(LONGEST_ROUND));
        // The wait is in whole milliseconds, and must not end just short.
        let rounded = |left| left + Duration::from_micros(999);
        // Rounds in which nothing happens would be most of the cost of recording a quiet VM.
        let rings = self.samplers().flat_map(Sampler::rings);
        stream::wait(self.streams().chain(rings), rounded(longest));
        self.read_streams();
        while let Some(left) = SHORTEST_ROUND.min(longest).checked_sub(start.elapsed()) {
            stream::wait(self.streams(), rounded(left));
            self.read_streams();
        }
        self.collect();
    }

    /// Until a duty cycle next needs a round.
    fn time_to_switch(&self) -> Option<Duration> {
        let cycles = self
            .vms
            .iter()
            .filter_map(|vm| vm.local.as_ref()?.duty.as_ref());
        let deadline = self
            .next_scan
            .and(cycles.filter_map(DutyCycle::deadline).min())?;
        Some(Duration::from_nanos(
            deadline.saturating_sub(vpmu_base::now()),
        ))
    }

    fn streams(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let streams = self.vms.iter().map(|vm| &vm.stream);
        streams
            .filter(|stream| !stream.has_ended())
            .map(AsFd::as_fd)
    }

    fn read_streams(&mut self) {
        (self.vms.iter_mut()).for_each(|vm| vm.stream.read(&mut vm.unread));
    }

    fn samplers(&self) -> impl Iterator<Item = &Sampler> {
        let locals = self.vms.iter().filter_map(|vm| vm.local.as_ref());
        let samplers = locals.flat_map(|local| local.samplers.values());
        samplers.chain(self.host.iter().flat_map(|(_, samplers)| samplers))
    }

    /// Detaches from everything, and ends the recording.
    pub fn finish(mut self) -> Result<Totals, Error> {
        self.next_scan = None;
        (self.samplers()).try_for_each(|sampler| sampler.set_enabled(false))?;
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

    fn budget(&self, plan: Plan) -> Option<Budget> {
        match self.options.rate {
            Rate::Frequency(frequency) if self.has_budget => {
                Some(Budget::new(plan, frequency.max(1)))
            }
            _ => None,
        }
    }

    fn open(
        &mut self,
        plan: Plan,
        vm: Option<(String, Origin)>,
        floor: Option<Arc<AtomicU64>>,
    ) -> Key {
        let (vm, origin) = vm.unzip();
        let key = self.keys.next().unwrap_or_default();
        let source = Source {
            vm,
            event: plan.event.to_string(),
            period: plan.period,
            emulated: self.options.emulated,
        };
        let (done, wait) = mpsc::channel();
        self.send(Work::Open(key, source, origin, floor));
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
            match local.decoder.decode_entries(&vm.unread) {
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
            if self.next_scan.is_some() {
                local.keep_duty_cycle();
            }
        }
        if let Some((key, samplers)) = &mut self.host {
            let mut caught = Vec::new();
            samplers
                .iter_mut()
                .for_each(|sampler| sampler.drain(|tid| covered.contains(&tid), None, &mut caught));
            catches.extend(caught.into_iter().map(|catch| (*key, catch)));
        }
        if !catches.is_empty() || !items.is_empty() {
            self.send(Work::Round(catches, items));
        }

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
