//! Translated and interpreted code, against the CPU itself taking one step at a time.

use std::{fs, thread};

use tallyvm_tests::Guest;
use tallyvm_tests::branches::{Branch, assert_same};

use crate::ways_in::session_trace;

/// Each leaves its results in `out`. The random ones log their registers, flags and memory there.
const PROGRAMS: [&str; 6] = [
    "random1",
    "random2",
    "hazards vectors rewrites faults watchpoints",
    "busybox sort lines",
    "busybox sha1sum lines",
    "sorter32 lines",
];

/// Each program's trace and results.
fn follow(how: &str, programs: &[&str]) -> Vec<(Vec<Branch>, Vec<u8>)> {
    let mut guest = Guest::boot(&format!(
        "--cpus 1 --vpmu=model=paravirt,source=exact,follow={how}"
    ));
    guest.sh("seq 40 | rev > lines");
    assert_eq!(
        guest.sh("perf stat -o /dev/null -e instructions:u trapflag"),
        "flag 0, signals 5, traps 5"
    );
    let run = |program| {
        let (trace, ..) = session_trace(&mut guest, &format!("{program} > out"));
        guest.sh(&format!("{program} | cmp - out"));
        (trace, fs::read(guest.folder().join("out")).unwrap())
    };
    programs.iter().map(run).collect()
}

pub(crate) fn the_fast_path_agrees_with_steps() {
    // Stepping is slow, so each of the lab's CPUs does a part.
    let (random, real) = PROGRAMS.split_at(3);
    let (fast, stepped) = thread::scope(|scope| {
        let real = scope.spawn(|| follow("step", real));
        let (fast, random) = (follow("fast", &PROGRAMS), follow("step", random));
        (fast, [random, real.join().unwrap()].concat())
    });
    for (program, (fast, stepped)) in PROGRAMS.iter().zip(fast.iter().zip(&stepped)) {
        println!(
            "{program}: {} branches, {} bytes",
            fast.0.len(),
            fast.1.len()
        );
        assert!(fast.1 == stepped.1 && !fast.1.is_empty());
        assert_same(&fast.0, &stepped.0);
    }
}
