//! The paravirtual model, under a guest that follows its ABI and under one that does not.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::time::Instant;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use vpmu_core::paravirt::{GuestRam, Paravirt};
use vpmu_core::{Branch, Fault, Followed, Health, LinearMemory, Rings, Vendor};

use crate::alarms::{Exit, Sampler, Script};
use crate::rig::{Apic, COUNTERS, FakeSource, Host, STEP};

const PAGE: u64 = 4096;
const PAGES: u64 = 3;
const COMMANDS: u64 = 1024;
const RESUME: u64 = 1;
const ALL: u64 = (1 << COUNTERS) - 1;

type Event = [u64; 2];
const IN_USER_MODE: u64 = 2 << 32;
const INSTRUCTIONS: Event = [IN_USER_MODE, 1];
const REF_CYCLES: Event = [IN_USER_MODE, 9];

fn raw(config: u64) -> Event {
    [IN_USER_MODE | 4, config]
}

fn command(kind: u64, body: &[u64]) -> Vec<u64> {
    [&[(8 + 8 * body.len() as u64) | kind << 16], body].concat()
}

fn start(counter: u64, [kind, config]: Event, period: u64, peers: u64) -> Vec<u64> {
    command(2, &[kind, config, period, counter | peers << 32])
}

fn stop(counters: u64) -> Vec<u64> {
    command(3, &[counters])
}

/// It notes what is written, and another vCPU may scribble on whatever has just been read.
#[derive(Clone)]
struct Ram(Rc<RefCell<RamState>>);

struct RamState {
    bytes: Vec<u8>,
    writes: Vec<Range<u64>>,
    scribble: Option<u8>,
}

impl RamState {
    fn at(&mut self, address: u64, length: usize) -> Result<&mut [u8], Fault> {
        let rest = self.bytes.get_mut(address as usize..);
        rest.and_then(|rest| rest.get_mut(..length)).ok_or(Fault)
    }
}

impl GuestRam for Ram {
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), Fault> {
        let ram = &mut *self.0.borrow_mut();
        into.copy_from_slice(ram.at(address, into.len())?);
        if let Some(byte) = ram.scribble {
            ram.at(address, into.len())?.fill(byte);
        }
        Ok(())
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Fault> {
        let ram = &mut *self.0.borrow_mut();
        ram.writes.push(address..address + bytes.len() as u64);
        ram.at(address, bytes.len())?.copy_from_slice(bytes);
        Ok(())
    }
}

/// The trace is in physical memory.
impl LinearMemory for Ram {
    fn is_long_mode(&self) -> bool {
        true
    }

    fn read(&self, _: u64, _: &mut [u8]) -> Option<()> {
        None
    }

    fn write(&self, _: u64, _: &[u8]) -> Option<()> {
        None
    }
}

struct Guest {
    pmu: Paravirt<Ram>,
    ram: Ram,
    host: Rc<RefCell<Host>>,
    nmi: Apic,
    now: Instant,
    deadline: Option<Instant>,
}

impl Guest {
    fn new(free_counters: usize) -> Self {
        let host = Host::new(free_counters);
        let ram = Ram(Rc::new(RefCell::new(RamState {
            bytes: vec![0; (PAGES * PAGE) as usize],
            writes: Vec::new(),
            scribble: None,
        })));
        let source = Box::new(FakeSource(host.clone()));
        Self {
            pmu: Paravirt::new(COUNTERS, Vendor::Amd, source, ram.clone()).with_branch_trace(),
            nmi: Apic::default(),
            now: Instant::now(),
            deadline: None,
            ram,
            host,
        }
    }

    fn enter(&mut self) {
        let Ok(deadline) = self.pmu.before_entry(self.now, &mut self.nmi);
        self.deadline = deadline;
    }

    fn put(&self, address: u64, words: &[u64]) {
        let bytes: Vec<_> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        let ram = &mut *self.ram.0.borrow_mut();
        ram.at(address, bytes.len())
            .unwrap()
            .copy_from_slice(&bytes);
    }

    fn word(&self, offset: u64) -> u64 {
        let ram = &mut *self.ram.0.borrow_mut();
        u64::from_le_bytes(*ram.at(PAGE + offset, 8).unwrap().first_chunk().unwrap())
    }

    /// Gives the commands' statuses.
    fn ring(&mut self, commands: &[Vec<u64>], flags: u64) -> Result<Vec<u64>, Fault> {
        let words = commands.concat();
        self.put(PAGE + COMMANDS, &words);
        self.pmu
            .ring(PAGE | (8 * words.len() as u64) | flags, self.now)?;
        self.enter();
        let mut offset = COMMANDS;
        let status = |command: &Vec<u64>| {
            let head = self.word(offset);
            offset += 8 * command.len() as u64;
            head >> 32
        };
        Ok(commands.iter().map(status).collect())
    }

    fn order(&mut self, commands: &[Vec<u64>]) {
        assert_eq!(self.ring(commands, 0), Ok(vec![0; commands.len()]));
    }

    /// The count, and the microseconds counted and missed.
    fn reading(&self, counter: u64) -> [u64; 3] {
        let [count, counted, missed] = [0, 8, 16].map(|field| self.word(8 + 24 * counter + field));
        [count, counted / 1000, missed / 1000]
    }

    fn branch(&mut self, count: u64, to: Rings) {
        let branches: Vec<_> = (1..=count).map(|from| Branch { from, to: 0 }).collect();
        self.pmu.record(&branches, Rings::USER, to, &self.ram);
        self.enter();
    }

    fn run(&mut self, microseconds: u64) {
        for _ in 0..microseconds {
            self.now += STEP;
            let has_fired = self.host.borrow_mut().step();
            if has_fired || self.deadline.is_some_and(|deadline| deadline <= self.now) {
                self.pmu.poll(self.now);
                self.enter();
            }
        }
    }
}

impl Sampler for Guest {
    fn arm(&mut self, period: u64) {
        self.ring(&[start(0, INSTRUCTIONS, period, 0)], RESUME)
            .unwrap();
    }

    fn step(&mut self) {
        self.run(1);
    }

    fn exit(&mut self, why: Exit) {
        match why {
            Exit::Plain => self.enter(),
            Exit::Credit(instructions) => {
                (0..instructions).for_each(|_| self.pmu.retire(Rings::USER));
                self.enter();
            }
            Exit::Read => self.order(&[]),
            Exit::Other(Some(true)) => self.order(&[start(1, INSTRUCTIONS, 0, 0)]),
            Exit::Other(Some(false)) => self.order(&[start(1, raw(9), 0, 0)]),
            Exit::Other(None) => self.order(&[stop(2)]),
            Exit::Theft => self.host.borrow().afflict(Health::Stolen),
        }
    }

    fn interrupts(&self) -> u32 {
        self.nmi.interrupts
    }

    fn has_lost(&mut self) -> bool {
        self.pmu.poll(self.now);
        self.pmu.take_losses().count() > 0
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn every_overflow_interrupts_on_time(script in Script::any()) {
        script.assert_on_time(&mut Guest::new(2));
    }
}

/// As after a crash, when the next kernel does not know of the interrupt.
#[test]
fn a_pause_without_end_is_missed_time() {
    let mut guest = Guest::new(1);
    guest.order(&[start(0, INSTRUCTIONS, 5000, 0)]);
    guest.run(600_000);
    guest.order(&[start(0, INSTRUCTIONS, 0, 0)]);
    guest.run(10);
    guest.ring(&[], RESUME).unwrap();
    assert_eq!(guest.reading(0), [0, 0, 10]);
    guest.run(7);
    guest.order(&[]);
    assert_eq!(guest.reading(0), [7000, 7, 10]);
}

#[test]
fn a_stall_of_the_hosts_in_a_handler_is_not() {
    let mut guest = Guest::new(1);
    guest.order(&[start(0, INSTRUCTIONS, 5000, 0)]);
    guest.run(5);
    guest.now += 5_000_000 * STEP;
    guest.ring(&[], RESUME).unwrap();
    assert_eq!(guest.reading(0)[2], 0);
}

#[test]
fn a_restart_costs_the_host_no_call() {
    let mut guest = Guest::new(2);
    let mut calls = Vec::new();
    for time in [10, 7] {
        guest.order(&[start(0, INSTRUCTIONS, 0, 0), start(1, raw(9), 0, 0)]);
        guest.run(time);
        guest.order(&[stop(ALL)]);
        guest.run(5);
        guest.order(&[]);
        assert_eq!(guest.reading(0), [1000 * time, time, 0]);
        assert_eq!(guest.reading(1), [9 * time, time, 0]);
        calls.push(guest.host.borrow().calls);
    }
    assert_eq!(calls[0], calls[1]);
}

#[test]
fn each_command_has_its_own_status() {
    let probe = |event: Event| command(1, &event);
    let (commands, statuses): (Vec<_>, Vec<_>) = [
        (probe(INSTRUCTIONS), 0),
        (command(99, &[1, 2]), 1),
        (command(1, &[IN_USER_MODE, 1, u64::MAX]), 0),
        (command(1, &[IN_USER_MODE]), 2),
        (probe([0, 1]), 2),
        (probe(REF_CYCLES), 3),
        // Perf's enable bits are ignored, but AnyThread is not to be had.
        (probe(raw(0x51_00d1)), 0),
        (probe(raw(1 << 21)), 3),
        (start(COUNTERS.into(), INSTRUCTIONS, 0, 0), 2),
        (stop(ALL + 1), 2),
    ]
    .into_iter()
    .unzip();
    // Having no counter free does not make an event unsupported.
    assert_eq!(Guest::new(0).ring(&commands, 0), Ok(statuses));
}

#[test]
fn a_batch_that_does_not_add_up_does_nothing() {
    let mut guest = Guest::new(1);
    for size in [0, 12, 16] {
        let commands = [start(0, INSTRUCTIONS, 0, 0), vec![size]];
        assert_eq!(guest.ring(&commands, 0), Err(Fault));
    }
    assert_eq!(guest.host.borrow().in_use(), 0);
}

#[test]
fn an_interrupt_pauses_all_and_repeats_until_its_cause_is_gone() {
    let mut guest = Guest::new(2);
    guest.order(&[start(0, INSTRUCTIONS, 5000, 0), start(1, raw(1), 0, 0)]);
    guest.run(200_000);
    assert_eq!((guest.nmi.interrupts, guest.word(0)), (1, 1));
    guest.order(&[]);
    assert_eq!([guest.reading(0)[0], guest.reading(1)[0]], [5000, 5]);

    guest.ring(&[], RESUME).unwrap();
    assert_eq!(guest.nmi.interrupts, 2);
    guest
        .ring(&[start(0, INSTRUCTIONS, 5000, 0)], RESUME)
        .unwrap();
    guest.run(4);
    assert_eq!(guest.nmi.interrupts, 2);
    guest.run(1);
    assert_eq!(guest.nmi.interrupts, 3);
}

/// As when perf's frequency cannot be had, and it has brought its period down to nothing.
#[test]
fn a_storm_leaves_the_guest_most_of_its_time() {
    const HANDLER: u64 = 200;
    const DELIVERY: u64 = 2 * HANDLER;
    let mut guest = Guest::new(1);
    let began = guest.now;
    while guest.nmi.interrupts < 300 {
        let before = guest.nmi.interrupts;
        guest.ring(&[start(0, INSTRUCTIONS, 1, 0)], RESUME).unwrap();
        guest.now += STEP * DELIVERY as u32;
        while guest.nmi.interrupts == before {
            guest.run(1);
        }
        guest.run(HANDLER);
    }
    assert!(guest.now - began > STEP * (3 * 300 * (HANDLER + DELIVERY)) as u32);
}

#[test]
fn time_without_a_counter_is_missed_and_nothing_is_made_up() {
    let mut guest = Guest::new(1);
    guest.order(&[
        start(0, raw(2), 0, 0),
        start(1, raw(3), 0, 0),
        start(2, REF_CYCLES, 0, 0),
    ]);
    guest.run(80_000);
    guest.host.borrow().afflict(Health::Stolen);
    guest.host.borrow_mut().free_counters = 0;
    guest.run(20_000);
    guest.order(&[]);
    assert_eq!(guest.reading(0), [80_000, 40_000, 60_000]);
    assert_eq!(guest.reading(1), [120_000, 40_000, 60_000]);
    assert_eq!(guest.reading(2), [0, 0, 100_000]);
}

#[test]
fn peers_count_together_or_not_at_all() {
    let mut guest = Guest::new(1);
    guest.order(&[start(0, raw(2), 9, 0b11), start(1, raw(3), 0, 0b11)]);
    guest.run(50_000);
    guest.order(&[stop(0b10)]);
    assert_eq!([guest.reading(0), guest.reading(1)], [[0, 0, 50_000]; 2]);
    assert_eq!(guest.nmi.interrupts, 0);
    guest.run(5);
    assert_eq!(guest.nmi.interrupts, 1);
}

#[test]
fn a_trace_fills_its_spans_and_then_interrupts() {
    const RECORDED: u64 = 392;
    let mut guest = Guest::new(0);
    guest.order(&[command(4, &[2, 2 * PAGE, 2, 0, 0, 2 * PAGE + 160, 3])]);
    guest.branch(4, Rings::USER);
    guest.branch(1, Rings::KERNEL);
    assert_eq!(
        (
            guest.pmu.headroom(Rings::USER, &guest.ram).records,
            guest.nmi.interrupts
        ),
        (1, 0)
    );
    guest.branch(3, Rings::USER);
    assert_eq!(
        [0, 16, 160, 176, 192].map(|offset| guest.word(PAGE + offset)),
        [1, 2, 3, 4, 1]
    );
    assert_eq!(
        (
            guest.word(RECORDED),
            guest.word(RECORDED + 8),
            guest.nmi.interrupts
        ),
        (5, 2, 1)
    );
}

#[derive(Clone, Debug)]
enum Step {
    /// These commands go in every page.
    Ring(Vec<u64>, u64),
    Scribble(Option<u8>),
    Retire,
    Branch(u64),
    Run(u64),
    HostLeaves(usize),
}

fn any_command() -> impl Strategy<Value = Vec<u64>> {
    let field = |usual: Range<u64>| prop_oneof![12 => usual, 1 => any::<u64>()];
    let event = (field(0..5), 0..5u64, field(0..12));
    let event = event.prop_map(|(kind, rings, config)| [kind | rings << 32, config]);
    prop_oneof![
        8 => (field(0..7), event.clone(), field(0..9000), field(0..8))
            .prop_map(|(counter, event, period, peers)| start(counter, event, period, peers)),
        2 => event.prop_map(|event| command(1, &event)),
        2 => field(0..64).prop_map(stop),
        1 => (0..5u64, prop::collection::vec(field(0..PAGES * PAGE), 0..5))
            .prop_map(|(rings, spans)| command(4, &[&[rings], &spans[..]].concat())),
        2 => (0..5u64, prop::collection::vec(any::<u64>(), 0..6))
            .prop_map(|(kind, body)| command(kind, &body)),
        1 => prop::collection::vec(any::<u64>(), 0..4),
    ]
}

fn step() -> impl Strategy<Value = Step> {
    let ring = prop::collection::vec(any_command(), 0..8).prop_flat_map(|commands| {
        let words = commands.concat();
        let length = 8 * words.len() as u64;
        let doorbell = prop_oneof![
            8 => (0..PAGES + 1, 0..2u64).prop_map(move |(page, flags)| page * PAGE + length + flags),
            2 => 0..(PAGES + 1) * PAGE,
            1 => prop_oneof![any::<u64>(), u64::MAX - PAGE..=u64::MAX],
        ];
        doorbell.prop_map(move |doorbell| Step::Ring(words.clone(), doorbell))
    });
    prop_oneof![
        10 => ring,
        1 => any::<Option<u8>>().prop_map(Step::Scribble),
        1 => Just(Step::Retire),
        2 => (0..40u64).prop_map(Step::Branch),
        3 => prop_oneof![9 => 1..20u64, 1 => Just(9000)].prop_map(Step::Run),
        1 => (0..4usize).prop_map(Step::HostLeaves),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn nothing_is_written_but_the_page_last_rung(steps in prop::collection::vec(step(), 0..80)) {
        let mut guest = Guest::new(2);
        let mut page = 0..0;
        for step in steps {
            match step {
                Step::Ring(words, doorbell) => {
                    (0..PAGES).for_each(|page| guest.put(page * PAGE + COMMANDS, &words));
                    if guest.pmu.ring(doorbell, guest.now).is_ok() {
                        page = doorbell / PAGE * PAGE..(doorbell / PAGE + 1) * PAGE;
                        prop_assert!(page.end <= PAGES * PAGE);
                    }
                }
                Step::Scribble(byte) => guest.ram.0.borrow_mut().scribble = byte,
                Step::Retire => guest.pmu.retire(Rings::USER),
                // Those go where the guest has asked, as far as that is RAM.
                Step::Branch(count) => {
                    guest.branch(count, Rings::USER);
                    guest.ram.0.borrow_mut().writes.clear();
                }
                Step::Run(time) => guest.run(time),
                Step::HostLeaves(free) => {
                    guest.host.borrow().afflict(Health::Stolen);
                    guest.host.borrow_mut().free_counters = free;
                }
            }
            guest.enter();
            for write in guest.ram.0.borrow_mut().writes.drain(..) {
                prop_assert!(page.start <= write.start && write.end <= page.end);
            }
        }

        // Whatever went before, a counter that has the host to itself is exact.
        guest.host.borrow_mut().free_counters = 1;
        guest.ring(&[stop(ALL), command(4, &[0])], RESUME).unwrap();
        guest.run(101_000);
        guest.order(&[start(0, INSTRUCTIONS, 0, 0)]);
        guest.run(10);
        guest.order(&[]);
        prop_assert_eq!(guest.reading(0), [10_000, 10, 0]);
    }
}
