//! The models, under a guest and a host that both do as the input says.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::rc::Rc;
use std::time::{Duration, Instant};

use arbitrary::{Result, Unstructured};
use vpmu_core::paravirt::{GuestRam, Paravirt};
use vpmu_core::{
    Branch, BranchTrace, Delivery, Event, Fault, Followed, Health, InterruptSink, Layout,
    LinearMemory, Meter, Reading, Refusal, Retired, Rings, Source, Vendor, Vpmu,
};

const RAM: usize = 2 << 12;

/// All its counters count alike.
#[derive(Clone, Default)]
struct Host {
    events: Rc<Cell<u64>>,
    /// One for each meter, and one more.
    meters: Rc<()>,
    trouble: Rc<Cell<u8>>,
}

struct Counter(Host, u64);

impl Source for Host {
    fn open(&mut self, _: Event) -> std::result::Result<Box<dyn Meter>, Refusal> {
        match Rc::strong_count(&self.meters) {
            ..5 => Ok(Box::new(Counter(self.clone(), self.events.get()))),
            _ => Err(Refusal::Busy),
        }
    }

    fn run_time(&mut self) -> Duration {
        Duration::from_nanos(self.events.get())
    }
}

impl Meter for Counter {
    fn read(&mut self) -> Reading {
        let health = match self.0.trouble.take() {
            1 => Health::Throttled,
            2 => Health::Stolen,
            _ => Health::Counting,
        };
        let count = self.0.events.get() - self.1;
        Reading { count, health }
    }

    fn set_alarm(&mut self, _: u64) {}
}

impl Host {
    fn run(&self, now: &mut Instant, input: &mut Unstructured) -> Result<()> {
        let events = u64::from(input.arbitrary::<u16>()?) << input.int_in_range(0..=12)?;
        self.events.update(|total| total + events);
        self.trouble.set(input.arbitrary()?);
        *now += Duration::from_nanos(events);
        Ok(())
    }
}

struct Apic;

impl InterruptSink for Apic {
    type Error = Infallible;

    fn raise(&mut self) -> std::result::Result<Delivery, Infallible> {
        Ok(Delivery::Delivered)
    }
}

/// It is at the start of the address space, and again at its very end.
#[derive(Clone)]
struct Ram(Rc<RefCell<Vec<u8>>>, bool);

impl Ram {
    fn new(is_long_mode: bool) -> Self {
        Self(Rc::new(RefCell::new(vec![0; RAM])), is_long_mode)
    }

    fn with(&self, address: u64, length: usize, access: impl FnOnce(&mut [u8])) -> Option<()> {
        let address = address
            .checked_sub((RAM as u64).wrapping_neg())
            .unwrap_or(address);
        let mut bytes = self.0.borrow_mut();
        bytes
            .get_mut(address as usize..)?
            .get_mut(..length)
            .map(access)
    }
}

impl LinearMemory for Ram {
    fn is_long_mode(&self) -> bool {
        self.1
    }

    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        self.with(address, into.len(), |ram| into.copy_from_slice(ram))
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Option<()> {
        self.with(address, bytes.len(), |ram| ram.copy_from_slice(bytes))
    }
}

impl GuestRam for Ram {
    fn read(&self, address: u64, into: &mut [u8]) -> std::result::Result<(), Fault> {
        LinearMemory::read(self, address, into).ok_or(Fault)
    }

    fn write(&self, address: u64, bytes: &[u8]) -> std::result::Result<(), Fault> {
        LinearMemory::write(self, address, bytes).ok_or(Fault)
    }
}

/// Mostly near the edges that matter.
fn word(input: &mut Unstructured) -> Result<u64> {
    let small = u64::from(input.arbitrary::<u16>()?);
    Ok(match input.int_in_range(0..=5)? {
        0 => small % RAM as u64,
        1 => (small % RAM as u64).wrapping_neg(),
        2 => (1 << 48) - small,
        3 => (small & 0xff) | 0x53_0000,
        4 => (small & 0xff) | (small >> 8) << 32,
        _ => input.arbitrary()?,
    })
}

fn follow(pmu: &mut dyn Followed, ram: &Ram, input: &mut Unstructured) -> Result<()> {
    let ring = Rings::of(input.int_in_range(0..=1)?);
    let headroom = pmu.headroom(ring, ram);
    assert!(headroom.instructions > 0 && headroom.records > 0);
    let count = input.arbitrary::<u8>()?;
    let (instructions, branches) = (u64::from(count), u64::from(count));
    pmu.credit(
        ring,
        Retired {
            instructions,
            branches,
        },
    );
    let branch = Branch {
        from: word(input)?,
        to: 0,
    };
    pmu.record(&vec![branch; count.into()], ring, ring, ram);
    assert!(pmu.take_dropped() <= count.into());
    if let Some(stack) = pmu.branch_stack().filter(|stack| stack.filter().is_some()) {
        stack.extend(std::iter::repeat_n(branch, count.into()));
        stack.complete();
    }
    Ok(())
}

fn drive(layout: Layout, msrs: &[u32], input: &mut Unstructured) -> Result<()> {
    let (host, mut now, ram) = (
        Host::default(),
        Instant::now(),
        Ram::new(input.arbitrary()?),
    );
    let mut pmu = Vpmu::new(layout, Box::new(host.clone()));
    while !input.is_empty() {
        let msr = *input.choose(msrs)?;
        match input.int_in_range(0..=8)? {
            0..=2 => {
                let before = pmu.save();
                if pmu.write_msr(msr, word(input)?).is_err() {
                    assert_eq!(pmu.save(), before);
                }
            }
            3 => assert!(pmu.rdpmc(word(input)? as u32).unwrap_or(0) < 1 << 48),
            4 => host.run(&mut now, input).map(|()| pmu.poll())?,
            5 => {
                _ = LinearMemory::write(
                    &ram,
                    input.int_in_range(0..=7)? * 4,
                    &word(input)?.to_le_bytes(),
                )
            }
            6 | 7 => follow(&mut pmu, &ram, input)?,
            _ => {
                let saved = pmu.save();
                pmu = Vpmu::new(layout, Box::new(host.clone()));
                pmu.restore(&saved, now).unwrap();
            }
        }
        let Ok(_) = pmu.before_entry(now, &mut Apic);
        pmu.take_losses().for_each(drop);
    }
    Ok(())
}

pub(crate) fn registers(input: &[u8]) {
    let Some((&shape, input)) = input.split_first() else {
        return;
    };
    let vendor = [Vendor::Intel, Vendor::Amd][usize::from(shape & 1)];
    let layout = Layout::new(vendor, (shape >> 1) % 9, |_| true);
    let layout = if shape >> 7 == 1 {
        layout.with_lbr()
    } else {
        layout
    };
    let ranges = layout.msr_ranges().iter().chain(layout.lbr_msr_ranges());
    let msrs = Vec::from_iter(ranges.cloned().flatten());
    let _ = drive(layout, &msrs, &mut Unstructured::new(input));
}

pub(crate) fn debug_store(input: &[u8]) {
    const DEBUGCTL_AND_DS_AREA: [u32; 2] = [0x1d9, 0x600];
    for format in [BranchTrace::Wide, BranchTrace::ByMode] {
        let layout = Layout::new(Vendor::Intel, 2, |_| true).with_branch_trace(format);
        let _ = drive(layout, &DEBUGCTL_AND_DS_AREA, &mut Unstructured::new(input));
    }
}

pub(crate) fn paravirt(input: &[u8]) {
    let _ = drive_paravirt(&mut Unstructured::new(input));
}

fn drive_paravirt(input: &mut Unstructured) -> Result<()> {
    const COMMANDS: u64 = 1024;
    let (host, mut now, ram) = (Host::default(), Instant::now(), Ram::new(true));
    let (counters, vendor) = (
        input.int_in_range(1..=16)?,
        *input.choose(&[Vendor::Intel, Vendor::Amd])?,
    );
    let new = || {
        Paravirt::new(counters, vendor, Box::new(host.clone()), ram.clone())
            .with_branch_trace()
            .with_branch_stacks()
    };
    let (mut pmu, mut batch) = (new(), Vec::new());
    while !input.is_empty() {
        match input.int_in_range(0..=8)? {
            0..=2 => {
                let (kind, words) = (input.int_in_range(0..=5u64)?, input.int_in_range(0..=7u64)?);
                batch.extend(((8 + 8 * words) | kind << 16).to_le_bytes());
                (0..words)
                    .try_for_each(|_| word(input).map(|word| batch.extend(word.to_le_bytes())))?;
            }
            3 | 4 => {
                LinearMemory::write(&ram, COMMANDS, &batch);
                let _ = pmu.ring(batch.len() as u64 | input.int_in_range(0..=1)?, now);
                batch.clear();
            }
            5 => _ = pmu.ring(word(input)?, now),
            6 => host.run(&mut now, input).map(|()| pmu.poll(now))?,
            7 => follow(&mut pmu, &ram, input)?,
            _ => {
                let saved = pmu.save(now);
                pmu = new();
                pmu.restore(&saved, now).unwrap();
                assert_eq!(pmu.save(now), saved);
            }
        }
        let Ok(_) = pmu.before_entry(now, &mut Apic);
        pmu.take_losses().for_each(drop);
    }
    Ok(())
}
