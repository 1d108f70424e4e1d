//! The host's module, on a lab of each kernel.

#![allow(clippy::unwrap_used)]

mod lifetime;
mod sharing;
mod timing;

use std::process::ExitCode;

use tallyvm_tests::{Needs, Place, Test, host, run_suite, tests};

/// The checks in `workloads/host-session.c`.
const SESSION: [&str; 6] = [
    "counts_by_state",
    "overflows_are_tagged",
    "a_full_ring_says_so",
    "keeps_to_its_process",
    "refuses_bad_arguments",
    "bounds_locked_memory",
];

fn main() -> ExitCode {
    run_suite(Place::Lab("kmod"), || {
        let session = SESSION.map(|check| {
            Test::new(&format!("session::{check}"), Needs::Module, move || {
                let _debians = host::Setting::sysctl("perf_event_paranoid", 3);
                assert_eq!(host::sh(&format!("host-session {check}")), "")
            })
        });
        let others = tests![Needs::Module:
            sharing::three_vms_share_two_counters,
            sharing::a_reservation_outranks_later_events,
            sharing::kvms_own_vpmu_is_ousted,
            sharing::earlier_events_keep_theirs,
            timing::totals_agree_with_the_kernels,
            timing::stat_and_record_show_steal_and_exits,
            timing::stat_says_when_it_has_no_switches,
            lifetime::sigkill_frees_everything,
            lifetime::a_cpu_may_come_and_go,
            lifetime::unloads_only_when_unused,
            lifetime::log_is_clean,
        ];
        session.into_iter().chain(others).collect()
    })
}
