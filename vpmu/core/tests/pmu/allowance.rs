//! Quotas, as the stock drivers meet them.

use std::sync::Arc;
use std::time::Duration;

use vpmu_core::{Allowance, EventKind, InterruptPool, LossKind, Vendor};

use crate::rig::Rig;

const RUN: u64 = 0b11 << 16 | 1 << 22;
const INTERRUPT: u64 = 1 << 20;
const INSTRUCTIONS: u64 = 0xc0;
const CYCLES: u64 = 0x76;

fn rig(allowance: Allowance, selects: &[u64]) -> Rig {
    let mut rig = Rig::new(Vendor::Amd, 4);
    rig.vpmu.set_allowance(allowance);
    for (index, select) in (0..).zip(selects) {
        rig.select(index, RUN | select);
    }
    rig.enable((1 << selects.len()) - 1);
    rig
}

fn moving(rig: &mut Rig, counters: u32) -> Vec<bool> {
    let before = Vec::from_iter((0..counters).map(|index| rig.count(index)));
    rig.run(100);
    Vec::from_iter((0..counters).map(|index| rig.count(index) != before[index as usize]))
}

#[test]
fn no_encoding_of_a_denied_event_counts() {
    let cycles = EventKind::parse("Cycles", Vendor::Amd).unwrap();
    assert_eq!(EventKind::parse("r76", Vendor::Amd), Some(cycles));
    let allowance = Allowance {
        events: Some([cycles].into()),
        ..Default::default()
    };
    let disguised = INSTRUCTIONS | 1 << 24;
    let mut rig = rig(allowance, &[INSTRUCTIONS, CYCLES, disguised]);
    assert_eq!(moving(&mut rig, 3), [false, true, false]);
    assert_eq!(rig.losses(), [LossKind::Denied]);

    rig.enable(0);
    rig.enable(7);
    assert_eq!((rig.losses(), rig.vpmu.consumption().denials), (vec![], 2));
}

#[test]
fn a_cut_stops_counters_and_a_raise_starts_them() {
    let mut rig = rig(Allowance::default(), &[INSTRUCTIONS, CYCLES]);
    for (counters, expected) in [(1, [true, false]), (0, [false; 2]), (2, [true; 2])] {
        rig.vpmu.set_allowance(Allowance {
            counters,
            ..Default::default()
        });
        rig.enter();
        assert_eq!(moving(&mut rig, 2), expected);
        assert_eq!(rig.losses().contains(&LossKind::OverQuota), counters < 2);
    }
    rig.enter();
    assert_eq!(
        rig.vpmu.consumption().counter_time,
        Duration::from_micros(300)
    );
}

#[test]
fn events_past_the_hosts_limit_are_multiplexed() {
    let mut rig = rig(Allowance::default(), &[INSTRUCTIONS, CYCLES]);
    rig.vpmu.set_allowance(Allowance {
        meters: 1,
        ..Default::default()
    });
    rig.run(50_000);
    assert_eq!(rig.host.borrow().in_use(), 1);
    assert_eq!(rig.losses(), [LossKind::Multiplexed]);
}

/// A guest that asks for an interrupt at each instruction, for two seconds.
fn storm(allowance: Allowance) -> Rig {
    let mut rig = rig(allowance, &[INSTRUCTIONS | INTERRUPT]);
    let mut handled = u32::MAX;
    for _ in 0..20_000 {
        if std::mem::replace(&mut handled, rig.apic.interrupts) != handled {
            rig.acknowledge(1);
            rig.preset(0, (1 << 48) - 1);
        }
        rig.run(100);
    }
    rig
}

#[test]
fn a_storm_is_held_to_the_lower_cap() {
    for (own, pooled, expected) in [(100, 1000.0, 210), (1000, 50.0, 105), (0, 50.0, 0)] {
        let pool = Arc::new(InterruptPool::new(std::time::Instant::now()));
        pool.set_rate(pooled);
        let rig = storm(Allowance {
            interrupts_per_second: own,
            pool: Some(pool),
            ..Default::default()
        });
        assert!(
            rig.apic.interrupts.abs_diff(expected) <= expected / 20,
            "{}",
            rig.apic.interrupts
        );
        assert!(rig.vpmu.consumption().held_back > u64::from(expected) / 2);
    }
}

#[test]
fn a_held_interrupt_waits_while_its_counter_is_off() {
    let select = RUN | INSTRUCTIONS | INTERRUPT;
    for (is_reloaded, interrupts) in [(false, 1), (true, 0)] {
        let none = Allowance {
            interrupts_per_second: 0,
            ..Default::default()
        };
        let mut rig = rig(none, &[select]);
        rig.preset(0, (1 << 48) - 1);
        rig.run(10);
        rig.select(0, 0);
        rig.vpmu.set_allowance(Allowance::default());
        rig.enter();
        assert_eq!((rig.apic.interrupts, rig.status()), (0, 0));
        if is_reloaded {
            rig.preset(0, 0);
        }
        rig.select(0, select);
        assert_eq!(rig.apic.interrupts, interrupts);
    }
}
