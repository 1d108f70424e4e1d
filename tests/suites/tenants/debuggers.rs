//! Debuggers that need the debug registers, or exact counts.

use tallyvm_tests::Guest;

pub(crate) fn gdb_watches(guest: &mut Guest) {
    // RDPMC's hook is in place once the PMU has been used.
    guest.sh("perf stat -e instructions:u true");
    let commands = "-ex start -ex 'hbreak note' -ex continue -ex 'delete' -ex 'watch taken' -ex continue -ex continue";
    let said = guest.sh(&format!(
        "gdb -q -nx -batch -iex 'set auto-solib-add off' {commands} $WORKLOADS/signals"
    ));
    for words in [
        ", note (signal=",
        "Hardware watchpoint 3",
        "Old value = 1\nNew value = 2",
    ] {
        assert!(said.contains(words), "{said}");
    }
}

pub(crate) fn rr_replays(guest: &mut Guest) {
    let recorded = guest.sh("rr record -o /tmp/trace $WORKLOADS/signals");
    assert!(recorded.starts_with("signals at "), "{recorded}");
    assert_eq!(guest.sh("rr replay -a /tmp/trace"), recorded);
}
