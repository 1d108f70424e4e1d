//! A host whose overflow interrupts arrive late, as they do on silicon.

use std::process::ExitCode;

use tallyvm_tests::stacks::assert_shares_follow_counts;
use tallyvm_tests::{Guest, Needs, Place, Test, run_suite};

fn main() -> ExitCode {
    run_suite(Place::Skidding(200), || {
        vec![Test::in_guest(
            "shares_follow_counts",
            Needs::Lab,
            "--cpus 1",
            shares_follow_counts,
        )]
    })
}

/// The guest never runs for more than a few times the skid before it exits or changes rings.
fn shares_follow_counts(guest: &mut Guest) {
    let stacks = assert_shares_follow_counts(guest, 300_007, "tower sxsxsk 60000");
    stacks
        .with(";guest-user;tower;")
        .assert_most_have(";main;a", 90.0);
}
