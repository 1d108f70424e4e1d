//! The host's module, on a lab of each kernel.

#![allow(clippy::unwrap_used)]

mod fast_path;
mod lifetime;
mod sharing;
mod timing;

use std::process::ExitCode;

use tallyvm_images::{Cache, Kernel, kmod};
use tallyvm_tests::{Needs, Place, Test, cpu, host, run_suite, tests};

/// The checks in `workloads/host-session.c`.
const SESSION: [&str; 7] = [
    "counts_by_state",
    "overflows_are_tagged",
    "a_full_ring_says_so",
    "keeps_to_its_process",
    "refuses_bad_arguments",
    "bounds_locked_memory",
    "survives_a_hostile_plan",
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
            fast_path::can_be_switched_off,
            fast_path::leaves_kvm_free_to_reload,
            lifetime::sigkill_frees_everything,
            lifetime::a_cpu_may_come_and_go,
            lifetime::unloads_only_when_unused,
            lifetime::log_is_clean,
        ];
        // A lab could not fetch the headers.
        let cache = Cache::open().unwrap();
        (kmod::GUEST.build(&cache, &Kernel::find_default(&cache).unwrap())).unwrap();
        let steady = [cpu::own_model(), "paravirt"]
            .into_iter()
            .zip(["stock", "paravirt"]);
        let steady = steady.map(|(model, driver)| {
            Test::in_guest(
                &format!("fast_path::{driver}::the_steady_state_stays_in_the_kernel"),
                Needs::Module,
                &format!("--cpus 1 --vpmu=model={model}"),
                fast_path::the_steady_state_stays_in_the_kernel,
            )
        });
        session.into_iter().chain(steady).chain(others).collect()
    })
}
