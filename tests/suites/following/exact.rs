//! The `exact` source.

use tallyvm_tests::perf::{stat, try_stat};
use tallyvm_tests::{Guest, cpu};

pub(crate) fn the_loop_is_exact(guest: &mut Guest) {
    for _ in 0..3 {
        assert_eq!(
            stat(guest, "instructions:u,branches:u", "loop"),
            [2_000_004, 1_000_000]
        );
    }
    let status = guest.ps();
    assert!(
        status["source"] == "exact" && status["estimated"] == false,
        "{status}"
    );
}

/// Cycles open, since many tools give up otherwise, but have no count.
pub(crate) fn other_events_are_missing(guest: &mut Guest) {
    let counts = try_stat(guest, "cycles:u,branch-misses:u,branches:u", "loop");
    assert!(
        matches!(counts[..], [None | Some(0), None, Some(1_000_000)]),
        "{counts:?}"
    );
    assert!(
        guest.stderr().contains("cycles:u reads zero"),
        "{}",
        guest.stderr()
    );
}

/// `interrupted` has 400,000 turns, each with four conditional branches, two calls and two returns.
pub(crate) fn each_kind_of_branch_is_counted(guest: &mut Guest) {
    let is_intel = guest.ps()["model"] == "intel" || cpu::is_intel();
    let (events, expected): (_, &[u64]) = match is_intel {
        true => ("r11c4:u,r8c4:u,r2c4:u", &[1_600_000, 800_000, 800_000]),
        false => ("rd1:u,rc8:u", &[1_600_000, 800_000]),
    };
    assert_eq!(
        stat(guest, events, "interrupted quietly > /dev/null"),
        expected
    );
    let taken = if is_intel { "r20c4:u" } else { "rc4:u" };
    assert_eq!(stat(guest, taken, "loop"), [999_999]);
}

/// It is counted with its child, and so both are followed.
pub(crate) fn our_trap_flag_never_shows(guest: &mut Guest) {
    const ALL_IS_WELL: &str = "flag 0, signals 5, traps 5";
    assert_eq!(
        guest.sh("perf stat -o /dev/null -e instructions:u trapflag"),
        ALL_IS_WELL
    );
    assert_eq!(guest.sh("trapflag"), ALL_IS_WELL);
}

pub(crate) fn the_kernel_is_counted_too(guest: &mut Guest) {
    let counts = stat(
        guest,
        "{instructions:u,instructions:k,instructions}",
        "loop",
    );
    assert!(counts[0] == 2_000_004 && counts[1] > 1000, "{counts:?}");
    assert_eq!(counts[0] + counts[1], counts[2]);
}
