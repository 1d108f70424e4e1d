//! A vPMU on a simulated host, whose counters, clock and APIC the tests control.

use std::cell::RefCell;
use std::convert::Infallible;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use vpmu_core::{
    Architectural, Delivery, Event, EventKind, Health, InterruptSink, Layout, LossKind, Meter,
    NO_ALARM, Reading, Refusal, Rings, Source, Vendor, Vpmu,
};

pub(crate) const USER: u64 = 1 << 16;
pub(crate) const KERNEL: u64 = 1 << 17;
pub(crate) const INTERRUPT: u64 = 1 << 20;
pub(crate) const ENABLE: u64 = 1 << 22;
/// Both vendors' encoding of retired instructions, counted in user mode.
pub(crate) const INSTRUCTIONS: u64 = 0xc0 | USER | ENABLE;
pub(crate) const RANGE: u64 = 1 << 48;
pub(crate) const VENDORS: [Vendor; 2] = [Vendor::Intel, Vendor::Amd];
pub(crate) const STEP: Duration = Duration::from_micros(1);
pub(crate) const COUNTERS: u8 = 6;

/// The guest runs in user mode, and this often per microsecond each event happens.
pub(crate) fn rate(kind: EventKind) -> u64 {
    match kind {
        EventKind::Architectural(Architectural::Instructions) => 1000,
        EventKind::Raw { config, .. } => config & 0xff,
        _ => 300,
    }
}

struct Physical {
    event: Event,
    reading: Reading,
    alarm: u64,
}

#[derive(Default)]
pub(crate) struct Host {
    pub(crate) free_counters: usize,
    /// Calls that would be system calls: opening meters and setting alarms.
    pub(crate) calls: usize,
    /// Each event that has been asked for, oldest first, if the older unseat the younger.
    pub(crate) seniority: Option<Vec<Event>>,
    run_time: Duration,
    counters: Vec<Weak<RefCell<Physical>>>,
}

impl Host {
    pub(crate) fn new(free_counters: usize) -> Rc<RefCell<Self>> {
        Rc::new(RefCell::new(Self {
            free_counters,
            ..Self::default()
        }))
    }
    fn live(&self) -> impl Iterator<Item = Rc<RefCell<Physical>>> {
        let open = self.counters.iter().filter_map(Weak::upgrade);
        open.filter(|counter| counter.borrow().reading.health != Health::Stolen)
    }

    pub(crate) fn in_use(&self) -> usize {
        self.live().count()
    }

    /// Lets the guest run for a microsecond, and says whether an alarm has gone off.
    pub(crate) fn step(&mut self) -> bool {
        self.run_time += STEP;
        self.live().fold(false, |has_fired, counter| {
            let mut counter = counter.borrow_mut();
            if counter.event.rings.contains(Rings::USER) {
                counter.reading.count += rate(counter.event.kind);
            }
            has_fired || counter.reading.count >= counter.alarm
        })
    }

    /// Returns whether that has made room for `event`.
    fn unseat_a_younger(&self, event: Event) -> bool {
        let Some(order) = &self.seniority else {
            return false;
        };
        let place = |event| order.iter().position(|known| *known == event);
        let youngest = self.live().max_by_key(|it| place(it.borrow().event));
        youngest
            .filter(|it| place(it.borrow().event) > place(event))
            .map(|it| it.borrow_mut().reading.health = Health::Stolen)
            .is_some()
    }

    pub(crate) fn afflict(&self, health: Health) {
        self.live()
            .for_each(|counter| counter.borrow_mut().reading.health = health);
    }
}

/// The host is AMD's: it has no ref-cycles, and cannot count Intel's raw events.
fn is_countable(kind: EventKind) -> bool {
    use Architectural::{BranchMisses, Branches, Cycles, Instructions};
    match kind {
        EventKind::Architectural(event) => {
            [Cycles, Instructions, Branches, BranchMisses].contains(&event)
        }
        EventKind::Raw { vendor, .. } => vendor == Vendor::Amd,
        EventKind::Generic(_) | EventKind::Cache(_) => false,
    }
}

pub(crate) struct FakeSource(pub(crate) Rc<RefCell<Host>>);

impl Source for FakeSource {
    fn open(&mut self, event: Event) -> Result<Box<dyn Meter>, Refusal> {
        let mut host = self.0.borrow_mut();
        host.calls += 1;
        if !is_countable(event.kind) {
            return Err(Refusal::Unsupported);
        }
        host.seniority.iter_mut().for_each(|all| all.push(event));
        if host.in_use() >= host.free_counters && !host.unseat_a_younger(event) {
            return Err(Refusal::Busy);
        }
        let reading = Reading {
            count: 0,
            health: Health::Counting,
        };
        let counter = Rc::new(RefCell::new(Physical {
            event,
            reading,
            alarm: NO_ALARM,
        }));
        host.counters.retain(|counter| counter.strong_count() > 0);
        host.counters.push(Rc::downgrade(&counter));
        Ok(Box::new(FakeMeter(counter, self.0.clone())))
    }

    fn run_time(&mut self) -> Duration {
        self.0.borrow().run_time
    }
}

struct FakeMeter(Rc<RefCell<Physical>>, Rc<RefCell<Host>>);

impl Meter for FakeMeter {
    fn read(&mut self) -> Reading {
        self.0.borrow().reading
    }

    fn set_alarm(&mut self, events: u64) {
        self.1.borrow_mut().calls += 1;
        let mut counter = self.0.borrow_mut();
        counter.alarm = counter.reading.count + events;
    }
}

#[derive(Default)]
pub(crate) struct Apic {
    pub(crate) masked: bool,
    pub(crate) interrupts: u32,
}

impl InterruptSink for Apic {
    type Error = Infallible;

    fn raise(&mut self) -> Result<Delivery, Infallible> {
        self.interrupts += u32::from(!self.masked);
        Ok(if self.masked {
            Delivery::Masked
        } else {
            Delivery::Delivered
        })
    }
}

pub(crate) struct Rig {
    pub(crate) vpmu: Vpmu,
    pub(crate) layout: Layout,
    pub(crate) host: Rc<RefCell<Host>>,
    pub(crate) apic: Apic,
    pub(crate) now: Instant,
    deadline: Option<Instant>,
}

impl Rig {
    pub(crate) fn new(vendor: Vendor, free_counters: usize) -> Self {
        let host = Host::new(free_counters);
        let source = FakeSource(host.clone());
        let layout = Layout::new(vendor, COUNTERS, is_countable);
        Self {
            vpmu: Vpmu::new(layout, Box::new(source)),
            layout,
            host,
            apic: Apic::default(),
            now: Instant::now(),
            deadline: None,
        }
    }

    fn by_vendor(&self, intel: u32, amd: u32) -> u32 {
        match self.layout.vendor() {
            Vendor::Intel => intel,
            Vendor::Amd => amd,
        }
    }

    pub(crate) fn enter(&mut self) {
        let Ok(deadline) = self.vpmu.before_entry(self.now, &mut self.apic);
        self.deadline = deadline;
    }

    pub(crate) fn write(&mut self, msr: u32, value: u64) {
        self.vpmu.write_msr(msr, value).unwrap();
        self.enter();
    }

    pub(crate) fn select(&mut self, index: u32, value: u64) {
        self.write(
            self.by_vendor(0x186 + index, 0xc001_0200 + 2 * index),
            value,
        );
    }

    pub(crate) fn preset(&mut self, index: u32, value: u64) {
        self.write(
            self.by_vendor(0x4c1 + index, 0xc001_0201 + 2 * index),
            value,
        );
    }

    pub(crate) fn enable(&mut self, counters: u64) {
        self.write(self.by_vendor(0x38f, 0xc000_0301), counters);
    }

    pub(crate) fn acknowledge(&mut self, counters: u64) {
        self.write(self.by_vendor(0x390, 0xc000_0302), counters);
    }

    pub(crate) fn status(&mut self) -> u64 {
        self.vpmu
            .read_msr(self.by_vendor(0x38e, 0xc000_0300))
            .unwrap()
    }

    pub(crate) fn count(&mut self, index: u32) -> u64 {
        self.vpmu.rdpmc(index).unwrap()
    }

    pub(crate) fn losses(&mut self) -> Vec<LossKind> {
        let mut kinds: Vec<_> = self.vpmu.take_losses().map(|loss| loss.kind).collect();
        kinds.dedup();
        kinds
    }

    /// Runs the guest. It exits only when an alarm or the vPMU's deadline says so.
    pub(crate) fn run(&mut self, microseconds: u64) {
        for _ in 0..microseconds {
            self.now += STEP;
            let has_fired = self.host.borrow_mut().step();
            if has_fired || self.deadline.is_some_and(|deadline| deadline <= self.now) {
                self.vpmu.poll();
                self.enter();
            }
        }
    }
}
