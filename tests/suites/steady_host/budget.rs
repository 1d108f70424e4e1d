//! What `record` leaves out at its defaults, to keep to its budget.

use tallyvm_tests::perf::assert_near;
use tallyvm_tests::profile::Watcher;
use tallyvm_tests::{Guest, Needs, Test};

pub(crate) fn tests() -> Vec<Test> {
    let test =
        |name, body| Test::in_guest(&format!("budget::{name}"), Needs::Lab, "--cpus 1", body);
    vec![
        test(
            "gaps_are_made_up_for",
            gaps_are_made_up_for as fn(&mut Guest),
        ),
        test("a_storm_is_traced_in_part", a_storm_is_traced_in_part),
    ]
}

/// The same loop runs for as long in one piece, and between thousands of sleeps.
fn gaps_are_made_up_for(guest: &mut Guest) {
    const NOTE: &str = "sampled for part of each quarter second";
    guest.sh("cp $WORKLOADS/bursts /tmp/whole");
    let mut recorder = Watcher::record(guest.name());
    guest.sh("/tmp/whole 1 600000000 0");
    assert!(!recorder.report("").contains(NOTE));
    guest.sh("bursts 6000 100000 900");
    let stacks = recorder.stacks();
    assert!(recorder.report("").contains(NOTE));
    let [whole, waking] =
        ["whole", "bursts"].map(|name| stacks.with(&format!(";guest-user;{name};")).total());
    assert_near(waking, whole, 20);
}

fn a_storm_is_traced_in_part(guest: &mut Guest) {
    let mut recorder = Watcher::record(guest.name());
    // The last one's halts are so short that KVM polls, and show that tracing has come back.
    guest.sh("tower x 1200000 exiter; tower U 300; bursts 3000 50000 50");
    let stacks = recorder.stacks();
    let storm = stacks.with(";hypervisor;exiter;");
    storm.assert_most_have(";[exit:untraced];", 90.0);
    let report = recorder.report("");
    assert!(
        report.contains("storm of exits, mostly `cpuid`"),
        "{report}"
    );
    assert!(stacks.with(";[exit:hlt];").total() > 0, "{stacks:?}");
}
