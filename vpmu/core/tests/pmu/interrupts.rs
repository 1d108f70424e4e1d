//! Overflows, and the interrupts that they raise.

use std::time::Duration;

use vpmu_core::{LossKind, MAX_INTERRUPTS_PER_SECOND, Vendor};

use crate::rig::*;

fn sampling(vendor: Vendor, period: u64) -> Rig {
    let mut rig = Rig::new(vendor, 6);
    rig.preset(0, RANGE - period);
    rig.select(0, INSTRUCTIONS | INTERRUPT);
    rig
}

/// Runs a guest whose handler works as Linux's does. Returns the microseconds outside it.
fn sample(rig: &mut Rig, period: u64, handler: u64, time: Duration) -> u64 {
    let (end, mut handled, mut worked) = (rig.now + time, 0, 0);
    while rig.now < end {
        if handled < rig.apic.interrupts {
            handled += 1;
            rig.enable(0);
            rig.acknowledge(1);
            rig.run(handler);
            rig.preset(0, RANGE - period);
            rig.enable(1);
        }
        rig.run(1);
        worked += 1;
    }
    worked
}

#[test]
fn an_overflow_interrupts_once_and_on_time() {
    for vendor in VENDORS {
        let mut rig = sampling(vendor, 10_000);
        rig.run(9);
        assert_eq!((rig.apic.interrupts, rig.status()), (0, 0));
        rig.run(1);
        assert_eq!((rig.apic.interrupts, rig.status()), (1, 1));
        rig.run(200_000);
        assert_eq!((rig.apic.interrupts, rig.count(0)), (1, 200_000_000));
    }
}

#[test]
fn an_overflow_without_its_interrupt_bit_only_sets_the_status() {
    let mut rig = sampling(Vendor::Intel, 10_000);
    rig.select(0, INSTRUCTIONS);
    rig.run(20);
    assert_eq!((rig.status(), rig.apic.interrupts), (1, 0));
}

#[test]
fn a_masked_interrupt_is_not_kept_for_later() {
    let mut rig = sampling(Vendor::Amd, 10_000);
    rig.apic.masked = true;
    rig.run(20);
    rig.apic.masked = false;
    rig.run(200_000);
    assert_eq!((rig.status(), rig.apic.interrupts), (1, 0));
}

#[test]
fn an_overflow_that_the_handler_saw_raises_no_second_interrupt() {
    for (acknowledged, interrupts) in [(0b11, 1), (0b01, 2)] {
        let mut rig = sampling(Vendor::Intel, 10_000);
        rig.preset(1, RANGE - 11_000);
        rig.select(1, INSTRUCTIONS | INTERRUPT);
        rig.run(12);
        rig.enable(0);
        rig.acknowledge(acknowledged);
        assert_eq!(rig.apic.interrupts, 1);
        rig.enable(0b11);
        assert_eq!(rig.apic.interrupts, interrupts);
    }
}

#[test]
fn intel_can_freeze_its_counters_on_the_interrupt() {
    let mut rig = sampling(Vendor::Intel, 10_000);
    rig.write(0x1d9, 1 << 12);
    rig.run(20);
    assert_eq!((rig.count(0), rig.vpmu.read_msr(0x38f)), (0, Ok(0)));
}

#[test]
fn sampling_under_the_cap_loses_nothing() {
    let mut rig = sampling(Vendor::Amd, 100_000);
    let worked = sample(&mut rig, 100_000, 20, Duration::from_millis(300));
    assert_eq!(u64::from(rig.apic.interrupts), worked / 100);
    assert_eq!(rig.losses(), []);
}

#[test]
fn a_storm_is_held_to_the_cap_and_reported() {
    let mut rig = sampling(Vendor::Intel, 1);
    sample(&mut rig, 1, 1, Duration::from_secs(1));
    let allowed = MAX_INTERRUPTS_PER_SECOND..=MAX_INTERRUPTS_PER_SECOND * 111 / 100;
    assert!(
        allowed.contains(&rig.apic.interrupts),
        "{}",
        rig.apic.interrupts
    );
    assert_eq!(rig.losses(), [LossKind::RateCapped]);
}

#[test]
fn slow_handlers_leave_the_guest_time_to_work() {
    let mut rig = sampling(Vendor::Intel, 1);
    let worked = sample(&mut rig, 1, 2000, Duration::from_secs(2));
    assert!(worked > 1_300_000, "{worked}");
}

#[test]
fn a_held_interrupt_does_not_outlive_its_counter() {
    for vendor in VENDORS {
        // The second overflow has to wait for the first one's handler.
        let mut rig = sampling(vendor, 10_000);
        rig.preset(1, RANGE - 11_000);
        rig.select(1, INSTRUCTIONS | INTERRUPT);
        rig.run(12);
        rig.select(1, 0);
        rig.enable(0b11);
        rig.run(200_000);
        assert_eq!(rig.apic.interrupts, 1, "{vendor:?}");
    }
}
