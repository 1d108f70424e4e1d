//! Random guests, on a host that takes its counters away at random.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use vpmu_core::{Health, Rings, Vendor};

use crate::rig::*;

#[derive(Clone, Debug)]
enum Step {
    Write(u32, u64),
    Read(u32),
    Rdpmc(u32),
    Retire,
    Run(u64),
    HostLeaves(usize),
}

fn step(vendor: Vendor) -> impl Strategy<Value = Step> {
    let ranges = Rig::new(vendor, 0).layout.msr_ranges();
    let trapped: Vec<u32> = ranges.iter().cloned().flatten().collect();
    let msr = prop_oneof![20 => prop::sample::select(trapped), 1 => any::<u32>()];
    let value = prop_oneof![
        any::<u64>(),
        (0..64u64, 0..4u64).prop_map(|(low, high)| low | high << 32),
        (0..256u64, 0..4u64).prop_map(|(code, rings)| code | rings << 16 | INTERRUPT | ENABLE),
        Just(INSTRUCTIONS | INTERRUPT),
        (1..5000u64).prop_map(|left| RANGE - left),
    ];
    prop_oneof![
        10 => (msr.clone(), value).prop_map(|(msr, value)| Step::Write(msr, value)),
        2 => msr.prop_map(Step::Read),
        1 => prop_oneof![0..9u32, 1u32 << 30..(1 << 30) + 4, any::<u32>()].prop_map(Step::Rdpmc),
        1 => Just(Step::Retire),
        2 => prop_oneof![9 => 1..20u64, 1 => Just(9000)].prop_map(Step::Run),
        1 => (0..4usize).prop_map(Step::HostLeaves),
    ]
}

fn guest() -> impl Strategy<Value = (Vendor, Vec<Step>)> {
    let steps = |vendor| (Just(vendor), prop::collection::vec(step(vendor), 0..200));
    prop::sample::select(&VENDORS[..]).prop_flat_map(steps)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn no_sequence_breaks_the_pmu((vendor, steps) in guest()) {
        let mut rig = Rig::new(vendor, 2);
        for step in steps {
            match step {
                Step::Write(msr, value) => {
                    let before = rig.vpmu.read_msr(msr);
                    if rig.vpmu.write_msr(msr, value).is_err() {
                        prop_assert_eq!(rig.vpmu.read_msr(msr), before);
                    }
                }
                Step::Read(msr) => {
                    let is_trapped = rig.layout.msr_ranges().iter().any(|msrs| msrs.contains(&msr));
                    prop_assert!(rig.vpmu.read_msr(msr).is_err() || is_trapped);
                }
                Step::Rdpmc(index) => prop_assert!(rig.vpmu.rdpmc(index).unwrap_or(0) < RANGE),
                Step::Retire => rig.vpmu.retire(Rings::USER),
                Step::Run(time) => rig.run(time),
                Step::HostLeaves(free) => {
                    rig.host.borrow().afflict(Health::Stolen);
                    rig.host.borrow_mut().free_counters = free;
                }
            }
            rig.enter();
        }

        // Whatever went before, a counter that has the host to itself is exact.
        rig.host.borrow_mut().free_counters = 1;
        rig.enable(0);
        rig.run(101_000);
        rig.select(0, INSTRUCTIONS);
        rig.preset(0, 0);
        let overflowed = rig.status();
        rig.acknowledge(overflowed);
        rig.enable(1);
        rig.run(10);
        prop_assert_eq!(rig.count(0), 10_000);
    }
}
