//! The host's profiler on real programs: their lines, threads and waits, and code that is hard to name.

#![allow(clippy::unwrap_used)]

mod code;
mod service;

use std::process::ExitCode;

use tallyvm_images::lab::Flavour;
use tallyvm_tests::{Guest, Needs, Place, Test, for_each_kernel, run_suite};

type Check = (&'static str, fn(&mut Guest));

/// These read the kernel's structures.
const ON_EACH_KERNEL: [Check; 4] = [
    (
        "the_services_two_bugs_are_found",
        service::its_two_bugs_are_found,
    ),
    ("generated_code_is_named", code::generated_code_is_named),
    ("hidden_programs_are_named", code::hidden_programs_are_named),
    (
        "any_register_may_hold_the_frame",
        code::any_register_may_hold_the_frame,
    ),
];
const ON_ONE: [Check; 5] = [
    (
        "rust_has_its_inlined_frames",
        code::rust_has_its_inlined_frames,
    ),
    ("go_has_whole_stacks", code::go_has_whole_stacks),
    ("node_shows_its_functions", code::node_shows_its_functions),
    (
        "a_slower_function_is_named",
        service::a_slower_function_is_named,
    ),
    ("top_takes_a_name", service::top_takes_a_name),
];

fn main() -> ExitCode {
    run_suite(Place::Kvm(Flavour::Pmu), || {
        let mut tests = for_each_kernel(|version, kernel| {
            let options = format!("--cpus 2 --user root --kernel {}", kernel.image().display());
            let test = |&(name, check): &Check| {
                Test::in_guest(
                    &format!("{version}::{name}"),
                    Needs::SpareCounters,
                    &options,
                    check,
                )
            };
            ON_EACH_KERNEL.iter().map(test).collect()
        });
        tests
            .extend(ON_ONE.map(|(name, check)| {
                Test::in_guest(name, Needs::SpareCounters, "--cpus 2", check)
            }));
        tests.push(Test::new(
            "run_takes_the_options",
            Needs::SpareCounters,
            service::run_takes_the_options,
        ));
        tests
    })
}
