//! A host that is short of counters. Every count must be right, or its loss stated.

use tallyvm_tests::host::{self, Agent, Setting};
use tallyvm_tests::perf::{Profile, RECORD, assert_near, stat};
use tallyvm_tests::{Guest, Needs, Test, Vm};

/// Instructions, branches, taken and conditional ones, multiplies, and locked instructions.
pub(crate) const MIX_EVENTS: &str = "rc0:u,rc2:u,rc4:u,rd1:u,re1:u,r25:u";
pub(crate) const MIX_PER_ROUND: [u64; 6] = [20, 7, 6, 2, 4, 1];
pub(crate) const MIX_ROUNDS: u64 = 60_000_000;

pub(crate) fn tests() -> Vec<Test> {
    let alone = |name, body| Test::new(&format!("losses::{name}"), Needs::Lab, body);
    vec![
        alone(
            "six_events_on_two_counters",
            six_events_on_two_counters as fn(),
        ),
        alone(
            "a_starved_or_throttled_guest_is_told",
            a_starved_or_throttled_guest_is_told,
        ),
        alone("a_stolen_counter_is_told", a_stolen_counter_is_told),
        alone("the_watchdog_leaves_five", the_watchdog_leaves_five),
        alone("on_loss_fail_fails", on_loss_fail_fails),
    ]
}

fn cap_sample_rate() -> impl Sized {
    // The rate can be changed only while the kernel would adjust it too. Dropped first to last.
    let adjusting = Setting::sysctl("perf_cpu_time_max_percent", 99);
    (
        Setting::sysctl("perf_event_max_sample_rate", 100),
        adjusting,
    )
}

fn six_events_on_two_counters() {
    let _agent = Agent::pin(4);
    let mut guest = Guest::boot("--vpmu=model=amd,counters=6");
    let counts = stat(&mut guest, MIX_EVENTS, "mix");
    assert_eq!(counts.len(), 6);
    for (count, per_round) in counts.into_iter().zip(MIX_PER_ROUND) {
        assert_near(count, per_round * MIX_ROUNDS, 5);
    }
    assert_eq!(guest.ps()["estimated"], true);
    assert!(host::sh("tallyvm ps").contains("estimated; loss: multiplexed"));

    let ended = guest.finish();
    assert!(ended.summary["estimated"] == true && ended.lost("multiplexed"));
    assert!(!ended.lost("stolen"), "{}", ended.stderr);
    assert_eq!(
        ended.stderr.matches("is an estimate").count(),
        6,
        "{}",
        ended.stderr
    );
}

fn a_starved_or_throttled_guest_is_told() {
    let mut guest = Guest::boot("--vpmu");
    let agent = Agent::pin(6);
    if host::has_module() {
        assert_eq!(stat(&mut guest, "instructions:u", "loop"), [2_000_004]);
        let _cap = cap_sample_rate();
        guest.sh(&format!("{RECORD} -e instructions:u -c 2000003 split 5"));
        assert_near(Profile::read(&mut guest).total(), 100, 2);
        return assert_eq!(guest.finish().summary["losses"], serde_json::json!([]));
    }
    assert_eq!(stat(&mut guest, "instructions:u", "loop"), [0]);
    assert!(guest.lost("starved"));
    assert!(
        guest
            .stderr()
            .contains("instructions:u is not being counted")
    );
    drop(agent);
    assert_eq!(stat(&mut guest, "instructions:u", "loop"), [2_000_004]);

    let _cap = cap_sample_rate();
    guest.sh(&format!("{RECORD} -e instructions:u -c 2000003 split 1"));
    assert!(guest.lost("throttled"));
    let ended = guest.finish();
    assert!(
        ended.stderr.contains("perf_event_max_sample_rate"),
        "{ended:?}"
    );
    assert!(ended.status == Some(0) && ended.lost("starved") && ended.lost("throttled"));
}

fn a_stolen_counter_is_told() {
    let _unreserved = Setting::no_reservation();
    let mut vm = Vm::bare("--vpmu --append spin");
    vm.read_to("counters");
    let _agent = Agent::pin(6);
    host::wait_for("the theft to show", || vm.lost("stolen"));
    assert!(vm.stderr().contains("the host took its counter"));
}

fn the_watchdog_leaves_five() {
    let _watchdog = Setting::sysctl("nmi_watchdog", 1);
    let mut guest = Guest::boot("--vpmu=model=amd");
    assert_eq!(guest.ps()["counters"], 5);
    let counts = stat(&mut guest, "{rc0:u,rc2:u,rc3:u,rc4:u,rc6:u}", "loop");
    assert_eq!(counts, [2_000_004, 1_000_000, 1, 999_999, 1]);
    let summary = guest.finish().summary;
    assert!(summary["estimated"] == false && summary["losses"] == serde_json::json!([]));
}

fn on_loss_fail_fails() {
    let _unreserved = Setting::no_reservation();
    let assert_fails = |kind| {
        let ended = Vm::bare("--vpmu=on-loss=fail").finish();
        assert!(ended.status == Some(125) && ended.lost(kind), "{ended:?}");
        assert_eq!(ended.summary["exit"]["reason"], "counter-loss");
        ended.stderr
    };
    let agent = Agent::pin(6);
    assert!(assert_fails("starved").contains("no general counter to spare"));
    drop(agent);
    let _cap = cap_sample_rate();
    assert_fails("throttled");
}
