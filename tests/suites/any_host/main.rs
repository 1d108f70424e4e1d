//! The few checks that are run on every CPU model, whichever its number.

#![allow(clippy::unwrap_used)]

mod cores;
mod identity;

use std::process::ExitCode;

use serde_json::Value;
use tallyvm_images::Cache;
use tallyvm_images::lab::Flavour;
use tallyvm_tests::{
    Guest, Needs, Place, Test, for_each_kernel, host, perf_command, run_suite, tests, vpmu,
};

fn main() -> ExitCode {
    run_suite(Place::Kvm(Flavour::Pmu), || {
        let mut tests = for_each_kernel(|version, kernel| {
            let elf = kernel.elf(&Cache::open().unwrap()).unwrap();
            let options = format!("--cpus 1 --vpmu=on-loss=fail --kernel '{}'", elf.display());
            let test = |name: &str, needs, body: fn(&mut Guest)| {
                Test::in_guest(&format!("{version}::{name}"), needs, &options, body)
            };
            let with_perf = |perf, body| {
                let test = test(
                    &format!("plain_stat_of_perf_{perf}_runs"),
                    Needs::Counters,
                    body,
                );
                match perf_command(perf) {
                    Ok(_) => test,
                    Err(reason) => test.ignored(reason),
                }
            };
            vec![
                test("the_loop_is_exact", Needs::Lab, vpmu::the_loop_is_exact),
                with_perf("6.1", |guest| identity::plain_stat_runs(guest, "6.1")),
                with_perf("6.12", |guest| identity::plain_stat_runs(guest, "6.12")),
                with_perf("7", |guest| identity::plain_stat_runs(guest, "7")),
                test(
                    "knows_the_hosts_flaws",
                    Needs::Lab,
                    identity::knows_the_hosts_flaws,
                ),
                test("log_is_clean", Needs::Counters, Guest::assert_clean_log),
            ]
        });
        tests.extend(tests![Needs::Lab: cores::each_is_counted_and_sampled, identity::the_hosts_number_never_miscounts]);
        tests.extend(tests![Needs::Nothing: doctor_verifies]);
        tests
    })
}

fn doctor_verifies() {
    let output = host::shell("tallyvm doctor --verify --json")
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&[&output.stderr[..], &output.stdout].concat()).into_owned();
    let report: Value = serde_json::from_slice(&output.stdout).expect(&text);
    assert!(output.status.success() && report["ok"] == true, "{text}");
    let checks = report["checks"].as_array().unwrap().iter();
    let passed = checks.filter(|check| check["result"] == "passed");
    let passed = Vec::from_iter(passed.map(|check| check["name"].as_str().unwrap()));
    println!("passed: {}", passed.join(" "));
    for name in ["cycles", "samples", "bts", "profiler-stacks"] {
        assert!(passed.contains(&name), "{name}: {text}");
    }
}
