//! Branch traces and exact counts. On a host without a PMU, unless a test says otherwise.

#![allow(clippy::unwrap_used)]

mod bare_metal;
mod count;
mod exact;
mod reference;
mod replay;
mod translated;
mod ways_in;

use std::process::ExitCode;

use tallyvm_images::lab::Flavour;
use tallyvm_images::{Cache, kmod};
use tallyvm_tests::{Guest, Needs, Place, Test, for_each_kernel, run_suite, tests};

type Check = (&'static str, fn(&mut Guest));

const INTEL: &[Check] = &[
    ("the_loop_is_exact", exact::the_loop_is_exact),
    ("other_events_are_missing", exact::other_events_are_missing),
    (
        "each_kind_of_branch_is_counted",
        exact::each_kind_of_branch_is_counted,
    ),
    (
        "our_trap_flag_never_shows",
        exact::our_trap_flag_never_shows,
    ),
    (
        "the_kernel_is_counted_too",
        exact::the_kernel_is_counted_too,
    ),
    ("perf_has_each_branch", ways_in::perf_has_each_branch),
    ("log_is_clean", Guest::assert_clean_log),
];
const PARAVIRT: &[Check] = &[
    ("the_loop_is_exact", exact::the_loop_is_exact),
    ("other_events_are_missing", exact::other_events_are_missing),
    (
        "each_kind_of_branch_is_counted",
        exact::each_kind_of_branch_is_counted,
    ),
    (
        "rewritten_code_runs_as_it_is_now",
        translated::rewritten_code_runs_as_it_is_now,
    ),
    (
        "vectors_atomics_and_faults_are_the_cpus",
        translated::vectors_atomics_and_faults_are_the_cpus,
    ),
    (
        "a_watchpoint_traps_after_its_write",
        translated::a_watchpoint_traps_after_its_write,
    ),
    (
        "a_signal_may_come_anywhere",
        translated::a_signal_may_come_anywhere,
    ),
    ("overflows_are_precise", |guest| {
        drop(guest.sh("session overflows_precisely"))
    }),
    (
        "a_session_has_each_branch",
        ways_in::a_session_has_each_branch,
    ),
    ("a_sessions_trace_is_bounded", |guest| {
        drop(guest.sh("session keeps_a_trace_in_bounds"))
    }),
    (
        "the_host_has_each_branch",
        ways_in::the_host_has_each_branch,
    ),
    ("log_is_clean", Guest::assert_clean_log),
];

fn main() -> ExitCode {
    run_suite(Place::Kvm(Flavour::Plain), || {
        let cache = Cache::open().unwrap();
        let mut tests = bare_metal::tests();
        tests.extend(for_each_kernel(|version, kernel| {
            let mut tests = Vec::new();
            // A lab could not fetch the headers.
            kmod::GUEST.build(&cache, kernel).unwrap();
            let elf = kernel.elf(&cache).unwrap();
            for (model, checks, isolation) in
                [("intel", INTEL, "off"), ("paravirt", PARAVIRT, "on")]
            {
                let options = format!(
                    "--cpus 2 --user root --vpmu=model={model},source=exact --kernel '{}' --append pti={isolation}",
                    elf.display()
                );
                let test = |&(name, body): &Check| {
                    Test::in_guest(
                        &format!("{model}::{version}::{name}"),
                        Needs::Nothing,
                        &options,
                        body,
                    )
                };
                tests.extend(checks.iter().map(test));
            }
            tests
        }));
        let alone = |name, body: fn()| Test::new(name, Needs::Nothing, body);
        tests.push(alone(
            "the_fast_path_agrees_with_steps",
            reference::the_fast_path_agrees_with_steps,
        ));
        tests.push(alone(
            "a_panic_shows_its_last_branches",
            ways_in::a_panic_shows_its_last_branches,
        ));
        tests.extend(tests![Needs::Nothing:
            replay::rr_goes_back_to_a_watchpoint,
            count::a_regression_fails_and_is_named,
            count::ten_runs_agree,
            count::the_guests_counters_stay_exact,
            count::other_tools_read_its_files,
        ]);
        tests
    })
}
