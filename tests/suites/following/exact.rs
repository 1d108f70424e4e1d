//! The `exact` source.

use tallyvm_tests::Guest;
use tallyvm_tests::perf::{stat, try_stat};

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

pub(crate) fn other_events_are_hidden(guest: &mut Guest) {
    let counts = try_stat(guest, "cycles:u,branch-misses:u,branches:u", "loop");
    assert_eq!(counts, [None, None, Some(1_000_000)]);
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
