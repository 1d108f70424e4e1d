//! Hosts whose PMU is wrong on purpose.

#![allow(clippy::unwrap_used)]

use std::process::ExitCode;

use tallyvm_tests::host::{self, assert_refused};
use tallyvm_tests::{Needs, Place, Test, Vm, run_suite};

fn main() -> ExitCode {
    run_suite(Place::Outside, || {
        let test = |name: &str, host, body: fn()| Test::new(name, Needs::Lab, body).in_lab(host);
        vec![
            test("doctor_names_a_miscount", "fault=miscount", || {
                assert_doctor_names("instructions", "branches")
            }),
            test("doctor_names_missing_pmis", "intel+fault=no-pmi", || {
                assert_doctor_names("samples", "instructions")
            }),
            test(
                "counting_outside_guests_is_refused",
                "fault=ignore-guest-only",
                counting_outside_guests_is_refused,
            ),
            test(
                "reserved_counters_are_checked_too",
                "kmod+fault=ignore-guest-only",
                counting_outside_guests_is_refused,
            ),
        ]
    })
}

fn assert_doctor_names(wrong: &str, right: &str) {
    let (status, text) = host::try_sh("tallyvm doctor --verify");
    let (_, failed) = text.rsplit_once("failed: ").expect(&text);
    let failed = Vec::from_iter(failed.trim().split(", "));
    assert!(
        status == 1 && failed.contains(&wrong) && !failed.contains(&right),
        "{text}"
    );
}

fn counting_outside_guests_is_refused() {
    const CAUSE: &str = "outside its guests";
    assert_refused(
        "tallyvm run --kernel $WORKLOADS/bare --vpmu=source=hardware",
        &[CAUSE, "source=exact"],
    );
    let mut vm = Vm::bare("--vpmu --append busy");
    vm.read_to("loop");
    assert!(vm.stderr().contains(CAUSE) && vm.ps()["source"] == "clock");

    let stat = format!("tallyvm stat {} --duration 200ms", vm.name());
    assert!(host::sh(&stat).contains("cpu-clock"));
    let (status, said) = host::try_sh(&format!("{stat} -e instructions"));
    assert!(
        status == 1 && said.contains("cannot tell a guest"),
        "{said}"
    );
}
