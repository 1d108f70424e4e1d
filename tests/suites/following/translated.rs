//! Translated code, where it could differ from the program's own.

use std::fs;

use tallyvm_tests::Guest;
use tallyvm_tests::perf::stat;

/// What `hazards` prints while it is counted, which must be what it prints otherwise.
fn hazards(guest: &mut Guest, checks: &str) -> String {
    let followed = guest.sh(&format!(
        "perf stat -o /dev/null -e instructions:u hazards {checks}"
    ));
    assert_eq!(followed, guest.sh(&format!("hazards {checks}")));
    followed
}

pub(crate) fn rewritten_code_runs_as_it_is_now(guest: &mut Guest) {
    assert_eq!(
        hazards(guest, "rewrites thread"),
        "alias 11 22, later alias 11 22 33, kernel 11 22, new page 11 22, ahead 22\nthread 11 33"
    );
}

pub(crate) fn vectors_atomics_and_faults_are_the_cpus(guest: &mut Guest) {
    let said = hazards(guest, "vectors atomics faults wild");
    println!("{said}");
    assert!(said.contains("atomics 1200000\nfaults 1111111 x87 1\n"));
}

pub(crate) fn a_watchpoint_traps_after_its_write(guest: &mut Guest) {
    assert_eq!(hazards(guest, "watchpoints"), "watchpoints 20 of 20");
}

pub(crate) fn a_signal_may_come_anywhere(guest: &mut Guest) {
    const FOR_EACH_SIGNAL: u64 = 16;
    let mut run = |arguments| {
        let count = stat(
            guest,
            "instructions:u",
            &format!("interrupted {arguments} > words"),
        )[0];
        let bytes = fs::read(guest.folder().join("words")).unwrap();
        let [checksum, strays, signals] =
            [0, 1, 2].map(|word| u64::from_le_bytes(bytes.as_chunks().0[word]));
        (
            (checksum, strays, count - FOR_EACH_SIGNAL * signals),
            signals,
        )
    };
    let (undisturbed, _) = run("quietly");
    assert_eq!(undisturbed.1, 0);
    for _ in 0..3 {
        let (results, signals) = run("");
        assert!(
            results == undisturbed && signals > 0,
            "{results:?} with {signals} signals, not {undisturbed:?}"
        );
    }
}
