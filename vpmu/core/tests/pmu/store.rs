//! The branch trace store.

use std::cell::RefCell;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use vpmu_core::{Branch, BranchTrace, Fault, Followed, LinearMemory, Rings, Vendor, Vpmu};

use crate::rig::{FakeSource, Rig};

const DEBUGCTL: u32 = 0x1d9;
const DS_AREA: u32 = 0x600;
const CIRCULAR: u64 = 0b11 << 6;
const INTERRUPTING: u64 = CIRCULAR | 1 << 8;
const NOT_IN_KERNEL: u64 = 1 << 9;
const MAPPED: u64 = 512;
const BASE: u64 = 64;

/// The area is at 0, in long mode.
struct Memory(RefCell<Vec<u8>>);

impl Memory {
    fn with(fields: [u64; 4]) -> Self {
        let mut bytes = fields.map(u64::to_le_bytes).concat();
        bytes.resize(MAPPED as usize, 0);
        Self(RefCell::new(bytes))
    }

    fn word(&self, address: u64) -> u64 {
        u64::from_le_bytes(*self.0.borrow()[address as usize..].first_chunk().unwrap())
    }
}

impl LinearMemory for Memory {
    fn is_long_mode(&self) -> bool {
        true
    }

    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        into.copy_from_slice(self.0.borrow().get(address as usize..)?.get(..into.len())?);
        Some(())
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Option<()> {
        let mut all = self.0.borrow_mut();
        all.get_mut(address as usize..)?
            .get_mut(..bytes.len())?
            .copy_from_slice(bytes);
        Some(())
    }
}

fn tracing(control: u64) -> Rig {
    let mut rig = Rig::new(Vendor::Intel, 1);
    let layout = rig.layout.with_branch_trace(BranchTrace::Wide);
    rig.vpmu = Vpmu::new(layout, Box::new(FakeSource(rig.host.clone())));
    rig.write(DEBUGCTL, control);
    rig
}

fn take(rig: &mut Rig, memory: &Memory, count: u64) {
    let branches: Vec<_> = (1..=count).map(|from| Branch { from, to: !from }).collect();
    rig.vpmu.record(&branches, Rings::USER, Rings::USER, memory);
    rig.enter();
}

#[test]
fn it_is_absent_unless_offered() {
    let mut rig = Rig::new(Vendor::Intel, 1);
    assert_eq!(rig.vpmu.write_msr(DEBUGCTL, CIRCULAR), Err(Fault));
    assert_eq!(rig.vpmu.read_msr(DS_AREA), Err(Fault));
}

#[test]
fn it_takes_both_bits_and_keeps_the_block_step_bit() {
    assert!(tracing(1 << 7).vpmu.traced_rings().is_empty());
    let mut rig = tracing(CIRCULAR | NOT_IN_KERNEL | 2);
    assert_eq!(rig.vpmu.traced_rings(), Rings::USER);
    assert_eq!(
        rig.vpmu.read_msr(DEBUGCTL),
        Ok(CIRCULAR | NOT_IN_KERNEL | 2)
    );
}

#[test]
fn the_record_that_reaches_or_passes_the_threshold_interrupts_once() {
    for threshold in [BASE + 3 * 24, BASE + 2 * 24 + 1] {
        let (mut rig, memory) = (
            tracing(INTERRUPTING),
            Memory::with([BASE, BASE, BASE + 5 * 24 + 1, threshold]),
        );
        assert_eq!(rig.vpmu.headroom(Rings::USER, &memory).records, 3);
        let interrupts = [2, 1, 9].map(|count| {
            take(&mut rig, &memory, count);
            rig.apic.interrupts
        });
        assert_eq!(interrupts, [0, 1, 1]);
        assert_eq!(
            (memory.word(8), rig.vpmu.take_dropped()),
            (BASE + 5 * 24, 7)
        );
    }
}

#[test]
fn a_circular_buffer_keeps_the_latest() {
    let (mut rig, memory) = (
        tracing(CIRCULAR),
        Memory::with([BASE, BASE, BASE + 3 * 24, u64::MAX]),
    );
    take(&mut rig, &memory, 7);
    assert_eq!(
        [0, 8, 24, 48].map(|offset| memory.word(BASE + offset)),
        [7, !7, 5, 6]
    );
    assert_eq!(
        (memory.word(8), rig.vpmu.take_dropped(), rig.apic.interrupts),
        (BASE + 24, 0, 0)
    );
}

#[test]
fn records_for_unmapped_memory_are_counted() {
    let (mut rig, memory) = (
        tracing(CIRCULAR),
        Memory::with([BASE, MAPPED - 3 * 24 - 1, 2 * MAPPED, 0]),
    );
    take(&mut rig, &memory, 7);
    rig.write(DS_AREA, MAPPED);
    take(&mut rig, &memory, 5);
    assert_eq!(rig.vpmu.take_dropped(), 9);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

    #[test]
    fn no_area_breaks_the_store(
        fields in prop::array::uniform4(prop_oneof![4 => 0..MAPPED + 50, 1 => u64::MAX - 50..=u64::MAX, 1 => any::<u64>()]),
        area in prop_oneof![Just(0), 0..MAPPED, u64::MAX - 40..=u64::MAX],
        control in prop::sample::select(&[CIRCULAR, INTERRUPTING][..]),
        counts in prop::collection::vec(0..60u64, 4),
    ) {
        let (mut rig, memory) = (tracing(control), Memory::with(fields));
        rig.write(DS_AREA, area);
        for count in counts {
            prop_assert!(rig.vpmu.headroom(Rings::USER, &memory).records > 0);
            take(&mut rig, &memory, count);
            prop_assert!(rig.vpmu.take_dropped() <= count);
        }
    }
}
