//! The sampling events on one thread or CPU, and what comes out of them.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use nix::unistd::Pid;
use vpmu_guest::Stack;
use vpmu_perf::{Scope, abi};
use vpmu_profile::State;

use super::exits::Exits;
use super::plan::Plan;
use super::processes::Change;
use crate::event::Part;
use crate::exits::Tracepoint;
use crate::probe::{Entry, Fields, Probe, Stamp, sample_every};
use crate::threads::{Schedule, Thread};
use crate::{Count, Error, SAMPLE_SIGNAL};

/// How much of a host thread's stack a sample copies.
const STACK_BYTES: u32 = 16 << 10;
/// By perf's numbers for them: AX, BX, CX, DX, SI, DI, BP, SP, IP, and R8 to R15.
const REGISTERS: u64 = 0xff_01ff;

/// Pages for samples with stacks: on a vCPU or CPU, and on any other thread.
const BUSY_RING: usize = 256;
const QUIET_RING: usize = 64;
const STACKLESS_RING: usize = 8;

/// A sample, before the guest's part has been added.
pub(super) struct Overflow {
    pub(super) time: u64,
    pub(super) pid: u32,
    pub(super) tid: u32,
    pub(super) vcpu: Option<u16>,
    pub(super) state: State,
    pub(super) exit: Option<Arc<str>>,
    pub(super) period: u64,
    /// How many periods it stands for, by the [duty cycle](super::duty).
    pub(super) weight: u64,
    /// The host's stacks. The kernel's is innermost first.
    pub(super) kernel: Vec<u64>,
    pub(super) user: Option<UserStack>,
}

/// With its registers, in DWARF's order.
type UserStack = Box<(Stack, [u64; 16])>;

impl Overflow {
    /// It came while the VMM was running the guest's code.
    pub(super) fn move_to_guest(&mut self, state: State) {
        (self.state, self.exit, self.user) = (state, None, None);
        self.kernel.clear();
    }
}

pub(super) enum RingRecord {
    Overflow(Overflow),
    Change(u64, Change),
    Lost(u64),
    Throttled,
    /// A vCPU exits all the time, mostly for this reason.
    Storm(Arc<str>),
    /// An event had a counter for only this share of the time.
    Coverage(f64),
}

struct SamplingEvent {
    part: Part,
    probe: Probe,
    lost: u64,
}

pub(super) struct Sampler {
    events: Vec<SamplingEvent>,
    /// `None` on a CPU.
    thread: Option<Thread>,
    pub(super) exits: Option<Exits>,
    /// A vCPU's.
    pub(super) schedule: Option<Schedule>,
    period: u64,
}

impl Sampler {
    pub(super) fn on_thread(
        plan: Plan,
        thread: Thread,
        exits: Option<&Arc<Tracepoint>>,
    ) -> Result<Self, Error> {
        let is_vcpu = thread.vcpu.is_some();
        let exits = exits
            .filter(|_| is_vcpu)
            .and_then(|exits| Exits::open(exits, thread.tid));
        let open = |&part| {
            let pages = if is_vcpu { BUSY_RING } else { QUIET_RING };
            SamplingEvent::open(plan, part, Scope::Thread(thread.tid), pages)
        };
        let parts = plan.event.parts(is_vcpu).iter().map(open);
        let events = Vec::from_iter(parts.collect::<Result<Vec<_>, _>>()?.into_iter().flatten());
        for sampler in events.iter().filter(|_| is_vcpu) {
            sampler.probe.event.signal(thread.tid, SAMPLE_SIGNAL)?;
        }
        Ok(Self {
            events,
            thread: Some(thread),
            exits,
            schedule: is_vcpu.then(|| Schedule::open(thread)).flatten(),
            period: plan.period,
        })
    }

    pub(super) fn on_cpu(plan: Plan, cpu: usize) -> Result<Self, Error> {
        let part = plan.event.parts(false)[0];
        Ok(Self {
            events: SamplingEvent::open(plan, part, Scope::Cpu(cpu), BUSY_RING)?,
            thread: None,
            exits: None,
            schedule: None,
            period: plan.period,
        })
    }

    pub(super) fn knows_exits(&self) -> bool {
        self.exits.is_some()
    }

    pub(super) fn set_enabled(&self, enabled: bool) -> Result<(), Error> {
        let mut events = self.events.iter().map(|sampler| &sampler.probe.event);
        Ok(events.try_for_each(|event| event.set_enabled(enabled))?)
    }

    /// Starts or ends a gap in a vCPU's samples. Other threads have one event each, and go on.
    pub(super) fn set_on_duty(&mut self, is_on: bool) {
        if self.thread.is_some_and(|thread| thread.vcpu.is_some()) {
            let _ = self.set_enabled(is_on);
        }
    }

    /// Call it right after a drain.
    pub(super) fn set_period(&mut self, period: u64) {
        let mut events = self.events.iter().map(|sampler| &sampler.probe.event);
        if events.all(|event| event.set_period(period).is_ok()) {
            self.period = period;
        }
    }

    /// A vCPU's events in all states, and its nanoseconds on a CPU.
    pub(super) fn work(&self) -> Option<(u64, u64)> {
        self.thread?.vcpu?;
        let sums = |(events, _), count: Count| (events + count.value().unwrap_or(0), count.time());
        Some(self.counts().fold((0, 0), sums))
    }

    /// One for each part.
    fn counts(&self) -> impl Iterator<Item = Count> {
        let parts = self.events.chunk_by(|one, other| one.part == other.part);
        parts.map(|events| Count::read(events.iter().map(|sampler| &sampler.probe.event)))
    }

    /// Those that can fill quickly.
    pub(super) fn rings(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let samplers = self
            .events
            .iter()
            .filter(|sampler| sampler.part.has_stacks());
        let exits = (self.exits.iter()).filter_map(|exits| Some(&exits.trace.as_ref()?.probe));
        (samplers.map(|sampler| &sampler.probe).chain(exits)).map(|probe| probe.event.as_fd())
    }

    /// `is_covered` says which threads have taps of their own, and are to be left out on a CPU.
    pub(super) fn drain(
        &mut self,
        is_covered: impl Fn(Pid) -> bool,
        exits_per_sample: Option<u64>,
        catches: &mut Vec<RingRecord>,
    ) {
        let first = catches.len();
        for SamplingEvent { part, probe, lost } in &mut self.events {
            probe.drain(|entry| {
                catches.extend(match entry {
                    Entry::Sample(stamp, fields) => {
                        let is_twice =
                            self.thread.is_none() && is_covered(Pid::from_raw(stamp.tid as i32));
                        (!is_twice).then(|| {
                            RingRecord::Overflow(overflow(
                                *part,
                                self.thread,
                                self.period,
                                stamp,
                                fields,
                            ))
                        })
                    }
                    Entry::Lost(count) => {
                        *lost += count;
                        Some(RingRecord::Lost(count))
                    }
                    Entry::Throttled => Some(RingRecord::Throttled),
                    Entry::Other(header, body) => Change::parse(header, body)
                        .map(|(time, change)| RingRecord::Change(time, change)),
                });
            });
        }
        if let Some(exits) = &mut self.exits {
            let storm = exits.explain(&mut catches[first..], exits_per_sample);
            catches.extend(storm.map(RingRecord::Storm));
        }
    }

    /// Says what was missed without a word in the rings. Must follow the last drain.
    pub(super) fn close(self, catches: &mut Vec<RingRecord>) {
        for SamplingEvent { probe, lost, .. } in &self.events {
            // A ring tells of a loss only with its next record.
            let [_, _, _, all_lost] = probe.event.read().unwrap_or_default();
            catches.extend((all_lost > *lost).then(|| RingRecord::Lost(all_lost - lost)));
        }
        catches.extend(
            self.counts()
                .map(|count| RingRecord::Coverage(count.coverage())),
        );
    }
}

impl SamplingEvent {
    /// One for each kind of core.
    fn open(plan: Plan, part: Part, scope: Scope, pages: usize) -> Result<Vec<Self>, Error> {
        let has_stacks = part.has_stacks();
        let open = |read_format: u32| {
            plan.event.open(part, scope, |attr| {
                sample_every(attr, plan.period);
                attr.read_format |= u64::from(read_format);
                if has_stacks {
                    let stacks = abi::PERF_SAMPLE_CALLCHAIN
                        | abi::PERF_SAMPLE_REGS_USER
                        | abi::PERF_SAMPLE_STACK_USER;
                    attr.sample_type |= u64::from(stacks);
                    attr.sample_regs_user = REGISTERS;
                    attr.sample_stack_user = STACK_BYTES;
                    attr.set_exclude_callchain_user(1);
                }
                if matches!(scope, Scope::Cpu(_)) {
                    Change::ask_for(attr);
                }
            })
        };
        // Linux counts an event's lost records since 6.0.
        let events = open(abi::PERF_FORMAT_LOST).or_else(|_| open(0))?;
        let sampler = |event| {
            Ok(Self {
                part,
                probe: Probe::new(event, if has_stacks { pages } else { STACKLESS_RING })?,
                lost: 0,
            })
        };
        events.into_iter().map(sampler).collect()
    }
}

fn overflow(
    part: Part,
    thread: Option<Thread>,
    period: u64,
    stamp: Stamp,
    fields: Fields,
) -> Overflow {
    let state = thread.map_or(State::Host, |_| part.state(stamp.misc));
    let is_outside = matches!(state, State::Hypervisor | State::Host);
    let (kernel, user) = is_outside
        .then(|| stacks(fields))
        .flatten()
        .unwrap_or_default();
    Overflow {
        time: stamp.time,
        pid: stamp.pid,
        tid: stamp.tid,
        vcpu: thread.and_then(|thread| thread.vcpu),
        exit: None,
        weight: 1,
        period,
        state,
        kernel,
        user,
    }
}

fn stacks(mut fields: Fields) -> Option<(Vec<u64>, Option<UserStack>)> {
    let depth = fields.u64()?;
    let chain = (0..depth).map_while(|_| fields.u64());
    let kernel = chain.filter(|&ip| ip < abi::PERF_CONTEXT_MAX).collect();
    let mut user = || {
        let kind = fields
            .u64()
            .filter(|&kind| kind != u64::from(abi::PERF_SAMPLE_REGS_ABI_NONE))?;
        let [ax, bx, cx, dx, si, di, bp, sp, ip] = [(); 9].map(|()| fields.u64().unwrap_or(0));
        let mut registers = [ax, dx, cx, bx, si, di, bp, sp, 0, 0, 0, 0, 0, 0, 0, 0];
        registers[8..].fill_with(|| fields.u64().unwrap_or(0));
        let room = fields.u64()?;
        let bytes = fields.bytes(room as usize)?;
        let stack = Stack {
            is_64_bit: kind == u64::from(abi::PERF_SAMPLE_REGS_ABI_64),
            bytes: bytes.get(..fields.u64().unwrap_or(0) as usize)?.to_vec(),
            start: sp,
            ip,
            sp,
            bp,
        };
        Some(Box::new((stack, registers)))
    };
    Some((kernel, user()))
}
