//! perf, a session and the host, each tracing the same program.

use std::fs;

use tallyvm_tests::Guest;
use tallyvm_tests::branches::{self, Branch, assert_are_known};
use tallyvm_tests::perf::RECORD;
use tallyvm_tests::profile::Watcher;

/// Another process takes the same branches meanwhile.
const BESIDE: &str = "branches </dev/null &";

/// The buffer holds a seventh of them. Perf shares a CPU with the program, and always comes first.
pub(crate) fn perf_has_each_branch(guest: &mut Guest) {
    guest.sh(&format!(
        "{BESIDE} taskset 1 {RECORD} --realtime 1 --per-thread -m ,16 -e intel_bts//u branches; wait"
    ));
    assert_are_known(&branches::of_perf(guest));
    assert!(!guest.lost("branches-dropped"));
}

/// The branches that a session has of `command`, what that printed, and how often it arrived.
pub(crate) fn session_trace(guest: &mut Guest, command: &str) -> (Vec<Branch>, String, usize) {
    let said = guest.sh(&format!("setarch -R session trace records {command}"));
    let bytes = fs::read(guest.folder().join("records")).unwrap();
    let words: Vec<_> = bytes
        .as_chunks()
        .0
        .iter()
        .map(|word| u64::from_le_bytes(*word))
        .collect();
    let (mut trace, mut marks) = (Vec::new(), Vec::new());
    for &[from, to] in words.as_chunks().0 {
        match from >> 32 {
            kind @ (0x8000_0001 | 0x8000_0002) => {
                assert_eq!(
                    kind & 3,
                    1 + marks.len() as u64 % 2,
                    "arrivals and departures alternate"
                );
                marks.push(to);
            }
            _ => {
                assert_eq!(marks.len() % 2, 1, "a branch lies between the two");
                trace.push((from, to));
            }
        }
    }
    assert!(marks.is_sorted() && marks.len().is_multiple_of(2));
    (trace, said, marks.len() / 2)
}

pub(crate) fn a_session_has_each_branch(guest: &mut Guest) {
    let (trace, said, arrivals) = session_trace(guest, &format!("branches & {BESIDE} wait"));
    assert_are_known(&trace);
    assert!(
        arrivals > 1 && said != "woken 0 times",
        "{arrivals} arrivals, {said}"
    );
}

pub(crate) fn the_host_has_each_branch(guest: &mut Guest) {
    let pid = guest.sh(
        "mkfifo /tmp/gate; branches <>/tmp/gate >/dev/null 2>&1 & echo $!
        until grep -q '^0 0x0 ' /proc/$!/syscall; do :; done",
    );
    let mut tracer = Watcher::start(&format!(
        "trace {} --pid {pid} --duration 10m",
        guest.name()
    ));
    guest.sh(&format!(
        "{BESIDE} echo > /tmp/gate; wait; while [ -e /proc/{pid}/exe ]; do sleep 1; done"
    ));
    let text = tracer.text();
    assert_are_known(&branches::parse(&text, 2));
    let call = text.lines().next().unwrap();
    assert!(
        call.contains(&format!(" branches/{pid} "))
            && call.contains(" _start => ")
            && call.ends_with(" leaf"),
        "{call}"
    );
}

/// With no vPMU at all.
pub(crate) fn a_panic_shows_its_last_branches() {
    let mut guest = Guest::boot("--cpus 2 --user root");
    let some = tallyvm_tests::host::sh(&format!(
        "tallyvm trace {} --branches 100 --duration 10m 2>/dev/null",
        guest.name()
    ));
    assert_eq!(branches::parse(&some, 2).len(), 100);

    let mut tracer = Watcher::start(&format!("trace {} --duration 10m", guest.name()));
    guest.write("echo c > /proc/sysrq-trigger\n");
    let ended = guest.finish();
    let leads_into_panic =
        |line: &str| line.contains(" sysrq_handle_crash => ") && line.ends_with(" panic");
    assert!(
        ended.stderr.lines().any(leads_into_panic),
        "{}",
        ended.stderr
    );
    assert_eq!(ended.summary["exit"]["reason"], "panic");

    assert!(tracer.text().lines().any(leads_into_panic));
}
