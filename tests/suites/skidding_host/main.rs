//! A host whose overflow interrupts arrive late, as they do on silicon.

use std::process::ExitCode;

use tallyvm_tests::stacks::assert_shares_follow_counts;
use tallyvm_tests::{Guest, Needs, Place, Test, run_suite, vpmu};

fn main() -> ExitCode {
    run_suite(Place::Lab("skid"), || {
        let checks = [
            (
                "shares_follow_counts",
                shares_follow_counts as fn(&mut Guest),
            ),
            ("vpmu::the_loop_is_exact", vpmu::the_loop_is_exact),
            (
                "vpmu::samples_follow_the_work",
                vpmu::samples_follow_the_work,
            ),
            ("vpmu::log_is_clean", Guest::assert_clean_log),
        ];
        let test =
            |(name, body)| Test::in_guest(name, Needs::Lab, "--cpus 1 --vpmu=counters=2", body);
        checks.map(test).into()
    })
}

/// The guest never runs for more than a few times the skid before it exits or changes rings.
fn shares_follow_counts(guest: &mut Guest) {
    let stacks = assert_shares_follow_counts(guest, 300_007, "tower sxsxsk 60000");
    stacks
        .with(";guest-user;tower;")
        .assert_most_have(";main;a", 90.0);
}
