//! What the follower costs beside Cachegrind, in the instructions of the host and the guest together,
//! for each instruction of a program. `docs/tracing.md` has the method.
//!
//! `TALLYVM_BENCH` may list the only programs to measure.

#![allow(clippy::unwrap_used)]

use std::process::ExitCode;
use std::{env, fs};

use serde_json::Value;
use tallyvm_tests::perf::{RECORD, host_stat_around};
use tallyvm_tests::profile::Watcher;
use tallyvm_tests::{Guest, Needs, Place, Test, cpu, host, run_suite};

const CACHEGRIND: &str =
    "valgrind -q --tool=cachegrind --cache-sim=no --cachegrind-out-file=/dev/null";
/// Each has `$N` for its size.
const PROGRAMS: [(&str, &str, [u32; 2]); 5] = [
    ("gzip", "gzip -c bytes$N", [100_000, 700_000]),
    ("sort", "sort --parallel=1 -S 16M lines$N", [5_000, 45_000]),
    (
        "sqlite3",
        "sqlite3 :memory: \".parameter set @n $N\" '.read table.sql'",
        [500, 8000],
    ),
    (
        "python3-floats",
        "/usr/bin/python3 -S floats.py $N",
        [10_000, 110_000],
    ),
    (
        "python3-strings",
        "/usr/bin/python3 -S strings.py $N",
        [3000, 33_000],
    ),
];
const FILES: [(&str, &str); 3] = [
    ("table.sql", include_str!("table.sql")),
    (
        "floats.py",
        "import math, sys
total = 0.0
for step in range(1, int(sys.argv[1])):
    total += math.sin(step * 0.001) * math.sqrt(step) / (1.5 + total * total)
print(total)",
    ),
    (
        "strings.py",
        "import sys
seen = {}
for number in range(int(sys.argv[1])):
    words = f'line {number} of {number % 97:x} items'.upper().split()
    key = '-'.join(words[2:]).replace('ITEMS', 'things')
    seen[key] = seen.get(key, 0) + len(words[1])
print(len(seen))",
    ),
];

fn main() -> ExitCode {
    run_suite(Place::Lab("steady"), || {
        vec![
            Test::new("follower", Needs::Counters, compare),
            Test::new("by_function", Needs::Counters, measure_count),
        ]
    })
}

fn boot(vpmu: &str) -> Guest {
    let mut guest = Guest::boot(&format!(
        "--cpus 1 --append norandmaps --vpmu=model=intel,{vpmu}"
    ));
    add_inputs(&mut guest);
    // These fill the guest's caches.
    guest.sh(&format!(
        "{RECORD} -e cpu-clock true; perf stat -e instructions:u true"
    ));
    guest
}

fn add_inputs(guest: &mut Guest) {
    for (name, text) in FILES {
        fs::write(guest.folder().join(name), text).unwrap();
    }
    let sizes = |program: usize| PROGRAMS[program].2.map(|size| size.to_string()).join(" ");
    host::sh(&format!(
        "cd {}; for N in 0 400 {}; do head -c $N /bin/bash > bytes$N; done
         for N in {}; do seq $N | rev > lines$N; done",
        guest.folder().display(),
        sizes(0),
        sizes(1),
    ));
    guest.sh("cp * /tmp");
}

/// All that `work` costs.
fn spent(guest: &mut Guest, work: impl FnOnce(&mut Guest)) -> f64 {
    let Some(before) = cpu::all_retired() else {
        let processes = [vec![guest.pid()], host::children(guest.pid())].concat();
        return host_stat_around("instructions:GH", &processes, || work(guest))[0] as f64;
    };
    work(guest);
    cpu::all_retired().unwrap() - before
}

fn script(tool: &str, command: &str, size: u32) -> String {
    format!("cd /tmp; N={size}; export PYTHONHASHSEED=0 LC_ALL=C; {tool} {command} > /dev/null")
}

/// The program's own instructions, and what it costs to count them.
fn count(guest: &mut Guest, command: &str, size: u32) -> [f64; 2] {
    let mut own = 0;
    let script = script("perf stat -x, -e instructions:u", command, size);
    let cost = spent(guest, |guest| {
        own = guest
            .sh(&script)
            .split(',')
            .next()
            .unwrap()
            .parse::<u64>()
            .unwrap()
    });
    [own as f64, cost]
}

/// The same for `tallyvm count`. It has one total for a whole guest, so each size needs its own.
fn count_by_function(command: &str, size: u32) -> [f64; 2] {
    let mut guest = Guest::boot_by("tallyvm count", "--format json -o report");
    add_inputs(&mut guest);
    let script = script("", command, size);
    let cost = spent(&mut guest, |guest| drop(guest.sh(&script)));
    assert_eq!(guest.finish().status, Some(0));
    let report = fs::read(guest.folder().join("report")).unwrap();
    let report: Value = serde_json::from_slice(&report).unwrap();
    [report["total"]["instructions"].as_f64().unwrap(), cost]
}

/// The cost of each instruction that the larger run has and the smaller has not.
fn slope([small, large]: [[f64; 2]; 2]) -> f64 {
    (large[1] - small[1]) / (large[0] - small[0])
}

/// How many CPUIDs a script runs. KVM carries those out, so the hardware does not count them.
fn cpuids(guest: &mut Guest, script: &str) -> u64 {
    let mut counter = Watcher::start(&format!("stat {} --json -e cpu-clock", guest.name()));
    guest.sh(script);
    let exits = &counter.json()["vms"][0]["vcpus"][0]["exits"];
    exits["cpuid"].as_u64().unwrap_or(0)
}

fn chosen_programs() -> Vec<(&'static str, &'static str, [u32; 2])> {
    let chosen = env::var("TALLYVM_BENCH").unwrap_or_default();
    let is_chosen = |name| chosen.is_empty() || chosen.split(',').any(|word| word == name);
    PROGRAMS.into_iter().filter(|it| is_chosen(it.0)).collect()
}

fn measure_count() {
    println!("\nInstructions that `tallyvm count` spends on each of a program's");
    for (name, command, sizes) in chosen_programs() {
        let runs = sizes.map(|size| count_by_function(command, size));
        let (each, whole) = (slope(runs), runs[0][1] / 1e6);
        println!("{name:16}{each:9.2}{whole:9.0} millions for all of the smaller run");
    }
}

fn compare() {
    let programs = chosen_programs();
    let mut guest = boot("source=hardware");
    let on_hardware = Vec::from_iter(programs.iter().map(|(_, command, sizes)| {
        let cpuids = cpuids(&mut guest, &script("exec", command, sizes[0]));
        (
            sizes.map(|size| count(&mut guest, command, size)[0]),
            cpuids,
        )
    }));
    drop(guest);

    println!(
        "\nInstructions spent on each of a program's; then its own, and how many more than the hardware's"
    );
    println!(
        "{:16}{:>9}{:>9}{:>12}{:>24}{:>14}{:>8}",
        "", "counted", "traced", "Cachegrind", "own", "more", "CPUIDs"
    );
    let mut guest = boot("source=exact");
    let tracer = format!("{RECORD} --snapshot -m ,1024 --per-thread -e intel_bts//u");
    guest.sh(&format!("{CACHEGRIND} true 2> /dev/null"));
    for (&(name, command, sizes), (on_hardware, cpuids)) in programs.iter().zip(on_hardware) {
        guest.sh(&script("", command, sizes[0]));
        let [small, large] = sizes.map(|size| {
            let [own, counted] = count(&mut guest, command, size);
            let [traced, simulated] = [&tracer, CACHEGRIND].map(|tool| {
                spent(&mut guest, |guest| {
                    drop(guest.sh(&script(tool, command, size)))
                })
            });
            [own, counted, traced, simulated]
        });
        let [counted, traced, simulated] =
            [1, 2, 3].map(|cost| slope([small, large].map(|run| [run[0], run[cost]])));
        let more = [small[0] - on_hardware[0], large[0] - on_hardware[1]];
        println!(
            "{name:16}{counted:9.1}{traced:9.1}{simulated:12.1}{:12}{:12}{:7}{:7}{cpuids:8}",
            small[0], large[0], more[0], more[1]
        );
        println!(
            "{:16}{:9.0}{:9.0}{:12.0}  millions for all of the smaller run",
            "",
            small[1] / 1e6,
            small[2] / 1e6,
            small[3] / 1e6
        );
    }
    let runs = [0, 100_000].map(|size| count(&mut guest, "sorter32 bytes$N", size));
    println!("a 32-bit sort, interpreted: {:.0}", slope(runs));
    drop(guest);

    if programs.len() == PROGRAMS.len() {
        let mut guest = boot("source=exact,follow=step");
        let runs = [0, 400].map(|size| count(&mut guest, PROGRAMS[0].1, size));
        println!("gzip in single steps: {:.0}", slope(runs));
    }
}
