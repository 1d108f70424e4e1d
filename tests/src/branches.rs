//! The branches that `workloads/branches.S` takes, and traces to hold against them.

use std::fs;

use object::{Object, ObjectSymbol};

use crate::host::WORKLOADS;

/// A source and a target.
pub type Branch = (u64, u64);

/// Whether an address is in the lower half.
pub fn is_users(address: u64) -> bool {
    address >> 63 == 0
}

/// Asserts that the trace is exactly the program's branches within user mode.
#[track_caller]
pub fn assert_are_known(trace: &[Branch]) {
    let bytes = fs::read(format!("{WORKLOADS}/branches")).unwrap();
    let file = object::File::parse(&bytes[..]).unwrap();
    let at = |label| file.symbol_by_name(label).expect(label).address();
    let mut labels = Vec::new();
    for round in (1..=10).rev() {
        for turn in (1..=400).rev() {
            labels.extend([("turn", "leaf"), ("leaf", "back"), ("back", "landing")]);
            labels.extend((turn % 2 == 0).then_some(("if_even", "even")));
            labels.extend((turn > 1).then_some(("next_turn", "turn")));
        }
        labels.push(("handler", "restorer"));
        labels.push(if round > 1 {
            ("next_round", "round")
        } else {
            ("last", "done")
        });
    }
    let known: Vec<_> = labels.iter().map(|(from, to)| (at(from), at(to))).collect();
    assert_same(trace, &known);
}

/// Asserts that two traces agree, and shows where they part if not.
#[track_caller]
pub fn assert_same(first: &[Branch], second: &[Branch]) {
    let same = first
        .iter()
        .zip(second)
        .take_while(|(one, other)| one == other)
        .count();
    let around =
        |trace: &[Branch]| trace[same.saturating_sub(2)..trace.len().min(same + 3)].to_vec();
    assert!(
        first == second && !first.is_empty(),
        "{} and {} branches part at {same}:\n{:x?}\n{:x?}",
        first.len(),
        second.len(),
        around(first),
        around(second)
    );
}

/// Reads lines that have `FROM ... => TO ...`, with the source as their word number `from`.
pub fn parse(text: &str, from: usize) -> Vec<Branch> {
    let word =
        |text: &str, number| u64::from_str_radix(text.split_whitespace().nth(number)?, 16).ok();
    let branch = |line: &str| Some((word(line, from)?, word(line.split_once("=>")?.1, 0)?));
    text.lines().map(|line| branch(line).expect(line)).collect()
}

/// What `perf script` makes of the guest's last recording, bar branches into and out of the kernel.
pub fn of_perf(guest: &mut crate::Guest) -> Vec<Branch> {
    let script = guest.sh("perf script -i /tmp/perf.data --itrace=b -F ip,addr > branches.txt 2> errors.txt; cat errors.txt");
    assert_eq!(script, "");
    let mut trace = parse(
        &fs::read_to_string(guest.folder().join("branches.txt")).unwrap(),
        0,
    );
    trace.retain(|&(from, to)| is_users(from) && is_users(to));
    trace
}
