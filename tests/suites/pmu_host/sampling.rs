//! `perf record` in a stock guest.

use tallyvm_tests::Guest;
use tallyvm_tests::perf::{Profile, RECORD};
pub(crate) use tallyvm_tests::vpmu::samples_follow_the_work;

/// Returns the name of the event that perf chose.
pub(crate) fn plain_record(guest: &mut Guest) -> String {
    guest.sh(&format!("{RECORD} split 3"));
    let profile = Profile::read(guest);
    assert!(
        profile.of("heavy") > profile.of("light").max(10),
        "{profile:?}"
    );
    guest.sh("perf evlist -i /tmp/perf.data")
}

pub(crate) fn plain_record_finds_the_spin(guest: &mut Guest) {
    assert!(plain_record(guest).starts_with("cycles"));
}

/// There is no precise sampling and no branch stack, and asking must upset nothing.
pub(crate) fn missing_features_fail_cleanly(guest: &mut Guest) {
    for feature in ["-e cycles:pp", "-b"] {
        let (status, text) = guest.try_sh(&format!("perf record -o /tmp/perf.data {feature} true"));
        assert!(
            status == 255 && text.contains("Error:"),
            "{feature}: {status}: {text}"
        );
    }
    guest.assert_clean_log();
}
