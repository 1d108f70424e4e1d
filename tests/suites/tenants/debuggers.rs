//! Debuggers that need the debug registers, or exact counts.

use std::collections::HashSet;

use tallyvm_tests::{Guest, host};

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

/// rr links each mapped file into its trace, and perf has linked some into its cache before.
pub(crate) fn a_linked_file_keeps_its_inode(guest: &mut Guest) {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path().display();
    host::sh(&format!("cd {folder}; echo old > file; ln file cached"));
    let inodes = guest.sh(&format!(
        "cd {folder}; stat -c %d:%i file; ln file traced; stat -c %d:%i file traced cached"
    ));
    assert_eq!(
        HashSet::<&str>::from_iter(inodes.lines()).len(),
        1,
        "{inodes}"
    );
    assert_eq!(
        guest.sh(&format!("cd {folder}; echo new > traced; cat cached")),
        "new"
    );
    assert_eq!(host::sh(&format!("cat {folder}/*")), "old\nold\n");
}
