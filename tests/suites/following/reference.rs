//! The interpreter, against the CPU itself taking one step at a time.

use std::fs;

use tallyvm_tests::Guest;
use tallyvm_tests::branches::assert_same;

use crate::ways_in::session_trace;

/// Each leaves its results in `out`. The random ones log their registers, flags and memory there.
const PROGRAMS: [&str; 5] = [
    "random1",
    "random2",
    "busybox sort lines",
    "busybox sha1sum lines",
    "sorter32 lines",
];

pub(crate) fn the_fast_path_agrees_with_steps() {
    let [fast, stepped] = ["fast", "step"].map(|how| {
        let mut guest = Guest::boot(&format!(
            "--cpus 1 --vpmu=model=paravirt,source=exact,follow={how}"
        ));
        guest.sh("seq 40 | rev > lines");
        let runs = PROGRAMS.map(|program| {
            let (trace, ..) = session_trace(&mut guest, &format!("{program} > out"));
            guest.sh(&format!("{program} | cmp - out"));
            (trace, fs::read(guest.folder().join("out")).unwrap())
        });
        assert_eq!(
            guest.sh("perf stat -o /dev/null -e instructions:u trapflag"),
            "flag 0, signals 5, traps 5"
        );
        runs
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
