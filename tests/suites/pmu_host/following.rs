//! The follower, beside hardware counters.

use std::fs;

use tallyvm_tests::branches::{self, assert_are_known};
use tallyvm_tests::perf::{RECORD, stat};
use tallyvm_tests::profile::Watcher;
use tallyvm_tests::{Guest, Needs, Test, Vm, host};

use crate::{LAST, in_one_guest};

pub(crate) fn tests() -> Vec<Test> {
    let mut tests = in_one_guest(
        "following",
        "--cpus 2 --vpmu=bts=on --append pti=off",
        &[
            &[
                ("traced_code_is_counted", Needs::Lab, traced_code_is_counted),
                (
                    "traced_code_is_the_guests",
                    Needs::SpareCounters,
                    traced_code_is_the_guests,
                ),
                (
                    "the_kernel_is_traced_too",
                    Needs::Counters,
                    the_kernel_is_traced_too,
                ),
                ("gdb_goes_backwards", Needs::Counters, gdb_goes_backwards),
            ],
            LAST,
        ],
    );
    tests.push(Test::new(
        "following::exact_agrees_with_hardware",
        Needs::Lab,
        exact_agrees_with_hardware,
    ));
    tests.push(Test::new(
        "following::isolation_without_bts_is_told",
        Needs::Nothing,
        isolation_without_bts_is_told,
    ));
    tests
}

fn isolation_without_bts_is_told() {
    let vm = Vm::start("--vpmu=bts=on --append pti=on -- sleep inf");
    host::wait_for("the warning", || vm.stderr().contains("no intel_bts"));
}

fn traced_code_is_counted(guest: &mut Guest) {
    let traced = format!("{RECORD} --per-thread -e intel_bts//u");
    guest.sh(&format!("{traced} branches"));
    assert_are_known(&branches::of_perf(guest));

    const EVENTS: &str = "instructions:u,branches:u";
    let untraced = stat(guest, EVENTS, "branches");
    let pid = guest.sh(&format!(
        "mkfifo /tmp/gate
         perf stat -x, -e {EVENTS},cycles:u branches <>/tmp/gate >/tmp/counts 2>&1 &
         until set -- $(cat /proc/$!/task/$!/children); grep -qs '^0 0x0 ' /proc/$1/syscall; do :; done
         echo $1"
    ));
    let mut tracer = Watcher::start(&format!(
        "trace {} --duration 10m --pid {pid}",
        guest.name()
    ));
    let counts = guest.sh(
        "echo > /tmp/gate; until grep -q cycles /tmp/counts; do sleep 1; done
         head -2 /tmp/counts | cut -d, -f1",
    );
    assert_are_known(&branches::parse(&tracer.text(), 2));
    assert_eq!(counts, format!("{}\n{}", untraced[0], untraced[1]));
    assert!(guest.lost("followed"));
}

fn traced_code_is_the_guests(guest: &mut Guest) {
    let mut recorder = Watcher::record(&format!("{} -e instructions -c 2000003", guest.name()));
    guest.sh(&format!(
        "{RECORD} -S --per-thread -e intel_bts//u tower U 15 traced"
    ));
    let stacks = recorder.stacks().with(";traced;");
    stacks.assert_most_have(";guest-user;", 75.0);
    stacks
        .with(";guest-user;")
        .assert_most_have(";main;a;b;", 95.0);
}

fn the_kernel_is_traced_too(guest: &mut Guest) {
    let functions = guest.sh(&format!(
        "{RECORD} --per-thread -m ,1024 -e intel_bts//k sh -c 'kill -0 1'
         perf script -i /tmp/perf.data --itrace=b -F ip,sym 2>/dev/null | grep -m1 __x64_sys_kill"
    ));
    assert!(functions.contains("__x64_sys_kill"), "{functions}");
}

fn gdb_goes_backwards(guest: &mut Guest) {
    let commands = [
        "break main",
        "break finish",
        "run",
        "record btrace bts",
        "continue",
        "record function-call-history",
        "reverse-stepi 3",
        "info symbol $pc",
        "reverse-stepi 4",
        "info symbol $pc",
    ];
    let commands = commands.map(|command| format!("-ex '{command}'")).join(" ");
    let said = guest.sh(&format!("gdb -nx -batch {commands} $(command -v calls)"));
    let history = said.lines().filter_map(|line| {
        line.split_once('\t')
            .filter(|(number, _)| number.parse::<u8>().is_ok())
    });
    let history: Vec<_> = history.map(|(_, function)| function).collect();
    assert_eq!(
        history[..5],
        ["main", "outer", "inner", "outer", "main"],
        "{said}"
    );
    let places: Vec<_> = said
        .lines()
        .filter(|line| line.contains(" in section "))
        .collect();
    assert!(
        places[0].starts_with("outer") && places[1].starts_with("inner"),
        "{said}"
    );
}

/// The hardware misses the CPUIDs that KVM runs for the program, and nothing else.
fn exact_agrees_with_hardware() {
    const GZIP: &str = "busybox gzip -c lines > /dev/null";
    let [hardware, exact] = ["hardware", "exact"].map(|source| {
        // The C library's start depends on the CPU's model, which `exact` may otherwise change.
        let vpmu = format!("model=paravirt,source={source},cpu=host");
        let mut guest = Guest::boot(&format!("--cpus 1 --vpmu={vpmu}"));
        fs::write(guest.folder().join("lines"), include_str!("following.rs")).unwrap();
        let same_start = "setarch -R env -i PATH=/usr/bin:/bin";
        let counts = guest.sh(&format!(
            "{same_start} perf stat -x, -e instructions:u,branches:u {GZIP}"
        ));
        let mut counter = Watcher::start(&format!("stat {} --json -e cpu-clock", guest.name()));
        guest.sh(GZIP);
        let cpuids = counter.json()["vms"][0]["vcpus"][0]["exits"]["cpuid"]
            .as_u64()
            .unwrap();
        let counts = counts
            .lines()
            .map(|line| line.split(',').next().unwrap().parse::<u64>().unwrap());
        (counts.collect::<Vec<_>>(), cpuids)
    });
    println!("hardware {hardware:?}, exact {exact:?}");
    assert_eq!(exact.0, [hardware.0[0] + hardware.1, hardware.0[1]]);
}
