//! The vPMU's checks that are the same on every host with a PMU.

use crate::Guest;
use crate::perf::{Profile, RECORD, assert_near, stat};

/// The known loop has its instructions and branches. For labs only.
pub fn the_loop_is_exact(guest: &mut Guest) {
    assert_eq!(
        stat(guest, "instructions:u,branches:u", "loop"),
        [2_000_004, 1_000_000]
    );
}

/// `perf record` takes one sample in each period, and they fall where the work is.
pub fn samples_follow_the_work(guest: &mut Guest) {
    const ROUNDS: u64 = 20;
    const INSTRUCTIONS_PER_ROUND: u64 = 2 * 4 * 5_000_011;
    const PERIOD: u64 = 2_000_003;
    guest.sh(&format!(
        "{RECORD} -e instructions:u -c {PERIOD} split {ROUNDS}"
    ));
    let profile = Profile::read(guest);
    profile.assert_split(3.0);
    assert_near(profile.total(), ROUNDS * INSTRUCTIONS_PER_ROUND / PERIOD, 2);
}
