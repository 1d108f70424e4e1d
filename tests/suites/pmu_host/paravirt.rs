//! The `paravirt` model and the guest's module: its perf PMU, and its sessions.

use tallyvm_images::{Cache, kmod};
use tallyvm_tests::Needs::{Counters, Lab, Module, NoModule};
use tallyvm_tests::cpu::{self, raw_events, spell};
use tallyvm_tests::host::{self, Agent};
use tallyvm_tests::perf::{RECORD, assert_near, stat};
use tallyvm_tests::{Guest, Test, for_each_kernel, stock_kernel};

use crate::losses::MIX_ROUNDS;
use crate::{Check, EVERYWHERE, LAST, counting, in_one_guest, sampling};

/// A check in `workloads/session`.
macro_rules! session {
    ($needs:ident $name:literal) => {
        (concat!("session::", $name), $needs, |guest| {
            assert_eq!(guest.sh(concat!("session ", $name)), "");
        })
    };
}

const PERF: &[Check] = &[
    (
        "generic_events_count",
        Counters,
        counting::generic_events_count,
    ),
    (
        "samples_follow_the_work",
        Counters,
        sampling::samples_follow_the_work,
    ),
    (
        "plain_record_finds_the_spin",
        Counters,
        sampling::plain_record_finds_the_spin,
    ),
    (
        "missing_features_fail_cleanly",
        Counters,
        sampling::missing_features_fail_cleanly,
    ),
    ("events_of_each_kind_count", Lab, events_of_each_kind_count),
    (
        "samples_have_call_chains",
        Counters,
        samples_have_call_chains,
    ),
    ("a_switch_is_one_exit", Lab, a_switch_is_one_exit),
    ("a_cpu_may_come_and_go", Lab, a_cpu_may_come_and_go),
    (
        "perf_shows_the_hosts_losses",
        NoModule,
        perf_shows_the_hosts_losses,
    ),
    (
        "reserved_counters_lose_nothing",
        Module,
        reserved_counters_lose_nothing,
    ),
    (
        "perf_has_what_sessions_leave",
        Lab,
        perf_has_what_sessions_leave,
    ),
];
const SESSIONS: &[Check] = &[
    ("session::examples_run", Lab, examples_run),
    session!(Lab "counts_itself"),
    session!(Lab "counts_a_migrating_thread"),
    session!(Counters "counts_a_cpu"),
    session!(Lab "sends_overflows"),
    session!(Counters "survives_exec_but_not_setuid"),
    session!(Lab "keeps_to_the_supply"),
    session!(Lab "refuses_bad_arguments"),
    session!(Counters "refuses_to_spy"),
    session!(Lab "survives_a_race"),
    ("session::survives_reloads", Lab, |guest| {
        with_reloads(guest, "survives_reloads")
    }),
    ("session::stays_for_a_sibling", Lab, |guest| {
        with_reloads(guest, "stays_for_a_sibling")
    }),
    ("session::clears_what_was_left", Lab, clears_what_was_left),
];

pub(crate) fn tests() -> Vec<Test> {
    let cache = Cache::open().unwrap();
    let mut tests = vec![Test::new(
        "paravirt::declines_another_hypervisor",
        Lab,
        declines_another_hypervisor,
    )];
    tests.extend(for_each_kernel(|version, kernel| {
        // A lab could not fetch the headers.
        kmod::GUEST.build(&cache, kernel).unwrap();
        let (bzimage, elf) = (kernel.image().display(), kernel.elf(&cache).unwrap());
        let vpmu = "--cpus 2 --user root --vpmu=model=paravirt,source=hardware";
        let fixed = format!("{vpmu} --kernel '{}' --append nokaslr", elf.display());
        let random = format!("{vpmu} --kernel '{bzimage}' --append pti=on");
        let mut tests = in_one_guest(
            &format!("paravirt::{version}::nokaslr"),
            &fixed,
            &[EVERYWHERE, SESSIONS, LAST],
        );
        tests.extend(in_one_guest(
            &format!("paravirt::{version}::kaslr"),
            &random,
            &[EVERYWHERE, PERF, LAST],
        ));
        tests
    }));
    tests
}

fn module_for(release: &str) -> String {
    let kernel = stock_kernel(release);
    let module = kmod::GUEST.build(&Cache::open().unwrap(), kernel).unwrap();
    format!("'{}'", module.display())
}

/// Each event's count or what perf shows instead, and the percentage of the time that it ran.
fn shown(guest: &mut Guest, perf_stat: &str) -> Vec<(String, f64)> {
    let line = |line: &str| {
        let columns: Vec<_> = line.split(',').collect();
        (columns[0].to_owned(), columns[4].parse().expect(line))
    };
    guest.sh(perf_stat).lines().map(line).collect()
}

fn counters(guest: &Guest) -> usize {
    guest.ps()["counters"].as_u64().unwrap() as usize
}

fn events_of_each_kind_count(guest: &mut Guest) {
    let taken = spell(&raw_events()[2..3]);
    let absent = if cpu::is_intel() {
        "stalled-cycles-backend"
    } else {
        "ref-cycles"
    };
    let events =
        format!("branch-loads:u,{taken},cpu/instructions/u,{absent},LLC-prefetch-misses,r2000c0");
    let counts = shown(guest, &format!("perf stat -x, -e {events} loop"));
    let counts: Vec<_> = counts.iter().map(|(count, _)| count).collect();
    assert_eq!(counts[..3], ["1000000", "999999", "2000004"]);
    assert_eq!(counts[3..], ["<not supported>"; 3]);

    let rings = stat(
        guest,
        "{instructions:u,instructions:k,instructions}",
        "loop",
    );
    assert!(
        rings[0] == 2_000_004 && rings[1] > 0 && rings[0] + rings[1] == rings[2],
        "{rings:?}"
    );
    let too_many = vec!["branches"; counters(guest) + 1].join(",");
    let refusal = guest
        .try_sh(&format!("perf stat -e '{{{too_many}}}' true"))
        .1;
    assert!(refusal.contains("<not supported>"), "{refusal}");
}

fn samples_have_call_chains(guest: &mut Guest) {
    let chains = guest.sh(&format!(
        "{RECORD} -g -e instructions -c 2000003 tower32 Uk 40
         perf report -i /tmp/perf.data --stdio --no-children -g folded,0,caller
         {RECORD} -g -e instructions:k -c 1000003 tower k 10000
         perf script -i /tmp/perf.data -F ip,sym | grep -m1 entry_SYSCALL_64"
    ));
    assert!(chains.contains("main;a;b"), "{chains}");
}

fn a_switch_is_one_exit(guest: &mut Guest) {
    /// To open the events, start and end the task, and read them.
    const OTHER_EXITS: u64 = 20;
    let doorbells = "-a -e msr:write_msr --filter 'msr == 0x54564d00'";
    // One counter is left over.
    let fitting = (counters(guest) - 1).min(5);
    let events = spell(&raw_events()[..fitting]);
    let inner = format!("perf stat -x, -e cs,{events} tower H 200");
    // Alone, and beside an event that stays on each CPU.
    for beside in ["", "-e cycles"] {
        let counts = shown(
            guest,
            &format!("perf stat -x, {doorbells} {beside} {inner}"),
        );
        let [switches, exits] = [0, fitting + 1].map(|line| counts[line].0.parse::<u64>().unwrap());
        println!("{exits} exits for {switches} switches out and in");
        assert!(switches > 0 && (2 * switches..=2 * switches + OTHER_EXITS).contains(&exits));
    }
}

fn a_cpu_may_come_and_go(guest: &mut Guest) {
    let online = "/sys/devices/system/cpu/cpu1/online";
    guest.sh(&format!(
        "{RECORD} -a -e instructions -c 5000011 sh -c 'echo 0 > {online} && echo 1 > {online}'"
    ));
    assert_eq!(
        guest.sh("taskset 2 perf stat -x, -e instructions:u loop 2>&1 | cut -d, -f1"),
        "2000004"
    );
}

fn reserved_counters_lose_nothing(guest: &mut Guest) {
    let _agent = Agent::leave(0);
    let events = &raw_events()[..counters(guest).min(6)];
    assert_eq!(stat(guest, &spell(events), "loop"), cpu::in_loop(events));
}

fn perf_shows_the_hosts_losses(guest: &mut Guest) {
    let agent = Agent::leave(0);
    assert_eq!(
        shown(guest, "perf stat -x, -e instructions:u loop"),
        [("<not counted>".into(), 0.0)]
    );
    assert!(
        guest
            .sh("self-monitor")
            .contains("the host missed some instructions")
    );
    assert!(guest.lost("starved"));
    drop(agent);

    let _agent = Agent::leave(2);
    let counts = shown(
        guest,
        &format!("perf stat -x, -e {} mix", spell(&raw_events())),
    );
    println!("{counts:?}");
    for (index, event) in raw_events().into_iter().enumerate() {
        let (count, running) = &counts[index];
        assert_near(count.parse().unwrap(), event.per_round * MIX_ROUNDS, 5);
        assert!((25.0..42.0).contains(running));
    }
    let group = shown(
        guest,
        &format!(
            "perf stat -x, -e '{{{}}}' split 1",
            spell(&raw_events()[..3])
        ),
    );
    assert_eq!(group, vec![("<not counted>".into(), 0.0); 3]);
}

fn perf_has_what_sessions_leave(guest: &mut Guest) {
    let all = counters(guest);
    let mut with_left = |left: usize, events: usize| {
        let (held, events) = (all - left, spell(&raw_events()[..events]));
        shown(
            guest,
            &format!("session hold {held} perf stat -x, -e {events} split 2"),
        )
    };
    assert_eq!(with_left(0, 1)[0].0, "<not counted>");
    assert!(with_left(2, 2).iter().all(|(_, running)| *running == 100.0));
    assert!(
        with_left(1, 2)
            .iter()
            .all(|(_, running)| (1.0..99.0).contains(running))
    );
}

fn examples_run(guest: &mut Guest) {
    let instructions = |said: &str| {
        let count = said
            .lines()
            .find_map(|line| line.strip_suffix(" instructions"));
        count.and_then(|count| count.parse::<u64>().ok())
    };
    let in_c = guest.sh("self-monitor");
    let in_rust = guest.sh(env!("CARGO_BIN_EXE_self-monitor"));
    assert!(
        instructions(&in_c).min(instructions(&in_rust)) > Some(2_000_000),
        "{in_c}\n{in_rust}"
    );
    assert!(in_rust.contains("overflow at 100"), "{in_rust}");
}

fn clears_what_was_left(guest: &mut Guest) {
    guest.assert_clean_log();
    counting::load_msr_driver(guest);
    with_reloads(guest, "clears_what_was_left");
    // It may have logged the NMI that nothing handled.
    guest.sh("dmesg --clear");
}

fn with_reloads(guest: &mut Guest, check: &str) {
    let module = module_for(&guest.sh("uname -r"));
    guest.sh(&format!("session {check} {module}"));
}

/// The lab's own kernel has no paravirtual PMU.
fn declines_another_hypervisor() {
    let module = module_for(&host::sh("uname -r"));
    let (status, said) = host::try_sh(&format!("/sbin/insmod {module}"));
    assert!(status == 1 && said.contains("No such device"), "{said}");
    assert_eq!(
        host::sh("dmesg | grep -v taint | grep vpmu; grep -w vpmu /proc/modules; true"),
        ""
    );
}
