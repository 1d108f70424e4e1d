//! The broker, alone and in a fleet, with clients that run no guest.

#![allow(clippy::unwrap_used)]

mod alone;
mod etcd;
mod fleet;
mod store;

use std::process::ExitCode;

use tallyvm_tests::{Needs, Place, run_suite, tests};

fn main() -> ExitCode {
    run_suite(Place::Outside, || {
        let mut tests = tests![Needs::Nothing:
            alone::refusals_name_their_limit,
            alone::changes_reach_running_leases,
            alone::a_bad_policy_leaves_the_old,
            alone::a_crash_loses_no_policy_and_doubles_no_usage,
            alone::a_daily_budget_runs_out,
            alone::a_host_has_one_broker,
            alone::usage_is_broken_down_by_vm,
            alone::promtool_accepts_the_metrics,
            fleet::grants_never_pass_the_limit,
            fleet::policy_and_usage_are_shared,
            fleet::tls_needs_a_client_certificate,
            store::damage_is_refused_and_loss_is_told,
        ];
        tests.push(store::a_failing_disk_loses_nothing());
        tests
    })
}
