//! A host that is short of counters. Every count must be right, or its loss stated.

use tallyvm_tests::cpu::{self, raw_events, spell};
use tallyvm_tests::host::{self, Agent, Setting};
use tallyvm_tests::perf::{Profile, RECORD, assert_near, stat};
use tallyvm_tests::{Guest, Needs, Test, Vm};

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
        )
        .needing(Needs::NoModule),
        alone(
            "reserved_counters_are_never_starved_or_throttled",
            reserved_counters_are_never_starved_or_throttled,
        )
        .needing(Needs::Module),
        alone("a_stolen_counter_is_told", a_stolen_counter_is_told),
        alone(
            "the_watchdog_takes_one_counter",
            the_watchdog_takes_one_counter,
        ),
        alone("a_refused_start_is_told", a_refused_start_is_told),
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
    let _agent = Agent::leave(2);
    let mut guest = Guest::boot("--vpmu=counters=6");
    let counts = stat(&mut guest, &spell(&raw_events()), "mix");
    assert_eq!(counts.len(), 6);
    for (count, event) in counts.into_iter().zip(raw_events()) {
        assert_near(count, event.per_round * MIX_ROUNDS, 5);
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
    let agent = Agent::leave(0);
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

fn reserved_counters_are_never_starved_or_throttled() {
    let mut guest = Guest::boot("--vpmu");
    let _agent = Agent::leave(0);
    assert_eq!(stat(&mut guest, "instructions:u", "loop"), [2_000_004]);
    let _cap = cap_sample_rate();
    guest.sh(&format!("{RECORD} -e instructions:u -c 2000003 split 5"));
    assert_near(Profile::read(&mut guest).total(), 100, 2);
    assert_eq!(guest.finish().summary["losses"], serde_json::json!([]));
}

fn a_stolen_counter_is_told() {
    let _unreserved = Setting::no_reservation();
    let mut vm = Vm::bare("--vpmu --append spin");
    vm.read_to("counters");
    let _agent = Agent::leave(0);
    host::wait_for("the theft to show", || vm.lost("stolen"));
    assert!(vm.stderr().contains("the host took its counter"));
}

/// By default a guest has as many counters as can run at once.
fn the_watchdog_takes_one_counter() {
    let _watchdog = Setting::sysctl("nmi_watchdog", 1);
    let mut guest = Guest::boot("--vpmu");
    let general = guest.ps()["counters"].as_u64().unwrap() as usize;
    let mut events = Vec::from_iter(raw_events().into_iter().skip(1).take(general));
    // On Intel the module's counters stand in for the fixed ones too.
    if !(cpu::is_intel() && host::has_module()) {
        assert_eq!(general, cpu::general_counters() - 1);
    }
    let mut group = spell(&events);
    if cpu::is_intel() {
        // Distinct events, so that each takes a counter of the host's.
        let fill = ["rc5:u", "r8c4:u"].into_iter().take(general - events.len());
        let fixed = ["cycles:u", "ref-cycles:u"].into_iter();
        let others = fill.chain(fixed.filter(|_| !host::has_module()));
        group = format!(
            "{group},{}",
            Vec::from_iter(["instructions:u"].into_iter().chain(others)).join(",")
        );
        events.extend(raw_events().into_iter().take(1));
    }
    let counts = stat(&mut guest, &format!("{{{group}}}"), "loop");
    assert_eq!(counts[..events.len()], cpu::in_loop(&events));
    let summary = guest.finish().summary;
    assert!(summary["estimated"] == false && summary["losses"] == serde_json::json!([]));
}

fn a_refused_start_is_told() {
    for model in ["intel", "amd"] {
        let options = format!("--vpmu=model={model},counters=2,on-loss=fail --append overreach");
        let ended = Vm::bare(&options).finish();
        assert!(
            ended.status == Some(125) && ended.lost("refused"),
            "{ended:?}"
        );
    }
}

fn on_loss_fail_fails() {
    let _unreserved = Setting::no_reservation();
    let assert_fails = |kind| {
        let ended = Vm::bare("--vpmu=on-loss=fail").finish();
        assert!(ended.status == Some(125) && ended.lost(kind), "{ended:?}");
        assert_eq!(ended.summary["exit"]["reason"], "counter-loss");
        ended.stderr
    };
    let agent = Agent::leave(0);
    assert!(assert_fails("starved").contains("no general counter to spare"));
    drop(agent);
    let _cap = cap_sample_rate();
    assert_fails("throttled");
}
