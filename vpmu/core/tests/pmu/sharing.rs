//! How virtual counters share the host's, and what is said when those run short.

use vpmu_core::{Health, LossKind, Vendor};

use crate::rig::*;

fn raw(code: u64) -> u64 {
    code | USER | ENABLE
}

#[test]
fn counters_of_one_event_share_a_host_counter() {
    let mut rig = Rig::new(Vendor::Amd, 1);
    for index in 0..3 {
        rig.select(index, INSTRUCTIONS);
        rig.run(1);
    }
    assert_eq!([0, 1, 2].map(|index| rig.count(index)), [3000, 2000, 1000]);
    assert_eq!(rig.losses(), []);
}

#[test]
fn a_context_switch_makes_no_system_call() {
    let mut rig = Rig::new(Vendor::Intel, 6);
    rig.preset(0, 1 << 47);
    rig.select(0, INSTRUCTIONS | INTERRUPT);
    let calls = rig.host.borrow().calls;
    for _ in 0..100 {
        rig.enable(0);
        rig.run(1);
        rig.enable(1);
        rig.run(1);
    }
    assert_eq!(rig.host.borrow().calls, calls);
    assert_eq!(rig.count(0), (1 << 47) + 100_000);
}

#[test]
fn idle_events_are_evicted_before_any_is_multiplexed() {
    let mut rig = Rig::new(Vendor::Amd, 2);
    for code in 1..=40 {
        rig.select(code as u32 % 2, raw(code));
        rig.preset(code as u32 % 2, 0);
        rig.run(10);
        assert_eq!(rig.count(code as u32 % 2), 10 * code);
    }
    assert_eq!(rig.losses(), []);
}

#[test]
fn a_stopped_pmu_gives_its_counters_back() {
    let mut rig = Rig::new(Vendor::Amd, 6);
    rig.select(0, INSTRUCTIONS);
    rig.enable(0);
    assert_eq!(rig.host.borrow().in_use(), 1);
    rig.run(700_000);
    assert_eq!(rig.host.borrow().in_use(), 0);
}

#[test]
fn six_events_on_two_counters_are_estimated() {
    assert_six_are_estimated(Rig::new(Vendor::Amd, 2), 100_000);
}

#[test]
fn our_events_do_not_unseat_one_another() {
    let rig = Rig::new(Vendor::Amd, 2);
    rig.host.borrow_mut().seniority = Some(Vec::new());
    assert_six_are_estimated(rig, 350_000);
}

fn assert_six_are_estimated(mut rig: Rig, microseconds: u64) {
    let rates = [3, 5, 7, 11, 13, 17];
    for (index, rate) in (0..).zip(rates) {
        rig.select(index, raw(rate));
    }
    rig.run(microseconds);
    for (index, rate) in (0..).zip(rates) {
        assert!(rig.count(index).abs_diff(rate * microseconds) <= 1);
    }
    assert_eq!(rig.losses(), [LossKind::Multiplexed]);
}

#[test]
fn a_stolen_counter_stands_still_until_one_comes_free() {
    let mut rig = Rig::new(Vendor::Amd, 1);
    rig.select(0, INSTRUCTIONS);
    rig.run(10);
    rig.host.borrow_mut().free_counters = 0;
    rig.host.borrow().afflict(Health::Stolen);
    rig.run(250_000);
    assert_eq!(rig.losses(), [LossKind::Stolen, LossKind::Starved]);
    assert_eq!(rig.count(0), 10_000);

    rig.host.borrow_mut().free_counters = 1;
    rig.run(200_000);
    assert!(rig.count(0) > 100_000_000);
}

#[test]
fn losing_an_idle_counter_is_no_loss() {
    let mut rig = Rig::new(Vendor::Amd, 1);
    rig.select(0, INSTRUCTIONS);
    rig.enable(0);
    rig.host.borrow().afflict(Health::Stolen);
    rig.enable(1);
    rig.run(10);
    assert_eq!((rig.count(0), rig.losses()), (10_000, vec![]));
}

#[test]
fn throttling_is_a_loss() {
    let mut rig = Rig::new(Vendor::Amd, 1);
    rig.select(0, INSTRUCTIONS);
    rig.host.borrow().afflict(Health::Throttled);
    rig.count(0);
    assert_eq!(rig.losses(), [LossKind::Throttled]);
}

#[test]
fn an_unsupported_event_reads_zero_and_is_reported() {
    let mut rig = Rig::new(Vendor::Intel, 6);
    rig.select(0, raw(0x01d1));
    rig.run(10);
    assert_eq!(
        (rig.count(0), rig.losses()),
        (0, vec![LossKind::Unsupported])
    );
}
