//! Guests on a KVM host with a PMU.

#![allow(clippy::unwrap_used)]

mod bare_metal;
mod branch_stacks;
mod counting;
mod following;
mod foreign_vendor;
mod losses;
mod no_vpmu;
mod paravirt;
mod profiler;
mod rdpmc;
mod refusals;
mod sampling;

use std::process::ExitCode;

use tallyvm_images::Cache;
use tallyvm_images::lab::Flavour;
use tallyvm_tests::Needs::{AmdLab, Counters, Goldmont, Lab, Rdpmc, SpareCounters, StrictKvm};
use tallyvm_tests::{Guest, Needs, Place, Test, for_each_kernel, run_suite, stacks};

type Check = (&'static str, Needs, fn(&mut Guest));

const MODELS: [&str; 2] = ["intel", "amd"];

/// For every model and kernel, with KASLR on and off.
const EVERYWHERE: &[Check] = &[
    ("kaslr_is_as_asked", Counters, counting::kaslr_is_as_asked),
    (
        "each_counter_is_exact",
        Lab,
        counting::each_counter_is_exact,
    ),
    (
        "two_vcpus_beside_a_busy_vm",
        Lab,
        counting::two_vcpus_beside_a_busy_vm,
    ),
];
/// The same, but the paravirt model has no RDPMC.
const USER_RDPMC: &[Check] = &[("user_rdpmc_is_exact", Rdpmc, rdpmc::is_exact)];
/// KASLR is nothing to these or the next, so each runs in one of the two guests.
const WITH_KASLR: &[Check] = &[
    (
        "samples_follow_the_work",
        Counters,
        sampling::samples_follow_the_work,
    ),
    (
        "bad_rdpmc_faults_in_the_guest",
        StrictKvm,
        rdpmc::bad_ones_fault,
    ),
    (
        "programs_of_32_bits_work",
        Counters,
        foreign_vendor::programs_of_32_bits_work,
    ),
];
const WITHOUT_KASLR: &[Check] = &[
    (
        "generic_events_count",
        Counters,
        counting::generic_events_count,
    ),
    (
        "forced_exits_add_nothing",
        Rdpmc,
        rdpmc::forced_exits_add_nothing,
    ),
    (
        "plain_record_finds_the_spin",
        Counters,
        sampling::plain_record_finds_the_spin,
    ),
    (
        "missing_features_fail_cleanly",
        Counters,
        sampling::missing_features_fail_cleanly,
    ),
];
/// Once for each kernel.
const PROFILED: &[Check] = &[(
    "profiled_stacks_are_whole",
    SpareCounters,
    stacks::stacks_are_whole,
)];
const NAMED_CPU: &[Check] = &[
    (
        "linux_knows_it",
        Counters,
        foreign_vendor::linux_knows_the_cpu,
    ),
    (
        "each_counter_is_exact",
        Lab,
        counting::each_counter_is_exact,
    ),
    (
        "missing_features_fail_cleanly",
        Counters,
        sampling::missing_features_fail_cleanly,
    ),
];
const LAST: &[Check] = &[("log_is_clean", Counters, Guest::assert_clean_log)];

fn in_one_guest(prefix: &str, options: &str, checks: &[&[Check]]) -> Vec<Test> {
    let test =
        |(name, needs, body)| Test::in_guest(&format!("{prefix}::{name}"), needs, options, body);
    checks.concat().into_iter().map(test).collect()
}

fn stock_guests() -> Vec<Test> {
    let cache = Cache::open().unwrap();
    let mut tests = for_each_kernel(|version, kernel| {
        let (bzimage, elf) = (kernel.image().display(), kernel.elf(&cache).unwrap());
        let mut tests = Vec::new();
        for model in MODELS {
            let profiled = if model == MODELS[1] { PROFILED } else { &[] };
            let known_cpu = if model == "amd" { AmdLab } else { Goldmont };
            let likwid: &[Check] = &[("likwid_counts", known_cpu, counting::likwid_counts)];
            let name = format!("{model}::{version}");
            let vpmu = format!("--cpus 2 --vpmu=model={model},source=hardware");
            let fixed = format!("{vpmu} --kernel '{}' --append nokaslr", elf.display());
            let random = format!("{vpmu} --kernel '{bzimage}' --append pti=on");
            tests.extend(in_one_guest(
                &format!("{name}::nokaslr"),
                &fixed,
                &[likwid, EVERYWHERE, USER_RDPMC, WITHOUT_KASLR, LAST],
            ));
            tests.extend(in_one_guest(
                &format!("{name}::kaslr"),
                &random,
                &[EVERYWHERE, USER_RDPMC, WITH_KASLR, profiled, LAST],
            ));
        }
        tests
    });
    // Linux warns of Retbleed on a Skylake without IBRS, which the lab's CPU lacks.
    for (cpu, mitigations) in [("skylake", "off"), ("sapphire-rapids", "auto")] {
        tests.extend(in_one_guest(
            cpu,
            &format!("--cpus 2 --vpmu=cpu={cpu} --append mitigations={mitigations}"),
            &[NAMED_CPU, LAST],
        ));
    }
    tests
}

fn main() -> ExitCode {
    run_suite(Place::Kvm(Flavour::Pmu), || {
        if Flavour::current().is_some() {
            counting::count_on_the_host();
        }
        let parts = [
            bare_metal::tests,
            refusals::tests,
            no_vpmu::tests,
            losses::tests,
            profiler::tests,
            stock_guests,
            paravirt::tests,
            following::tests,
            branch_stacks::tests,
        ];
        parts.into_iter().flat_map(|tests| tests()).collect()
    })
}
