//! A host whose time goes by its instructions, so that no handler is slow enough for the rate cap.

#![allow(clippy::unwrap_used)]

mod budget;

use std::process::ExitCode;

use tallyvm_images::{Cache, Kernel, kmod};
use tallyvm_tests::perf::assert_near;
use tallyvm_tests::{Guest, Needs, Place, Test, Vm, run_suite};

fn main() -> ExitCode {
    run_suite(Place::Lab("steady"), || {
        // A lab could not fetch the headers.
        let cache = Cache::open().unwrap();
        (kmod::GUEST.build(&cache, &Kernel::find_default(&cache).unwrap())).unwrap();
        let test = |model| {
            Test::in_guest(
                &format!("{model}::every_period_has_its_sample"),
                Needs::Lab,
                &format!(
                    "--cpus 1 --vpmu=model={model},source=hardware,on-loss=fail --append iomem=relaxed"
                ),
                every_period_has_its_sample,
            )
        };
        let sweep = Test::new(
            "no_pmi_is_late_after_a_skid",
            Needs::Module,
            no_pmi_is_late_after_a_skid,
        );
        ["amd", "intel", "paravirt"]
            .map(test)
            .into_iter()
            .chain([sweep])
            .chain(budget::tests())
            .collect()
    })
}

/// It takes a skid that is longer than an exit, and under 4,000, to reach each part of that.
fn no_pmi_is_late_after_a_skid() {
    for model in ["amd", "intel"] {
        let mut vm = Vm::bare(&format!(
            "--cpus 1 --vpmu=model={model},on-loss=fail --append sweep"
        ));
        assert_eq!(vm.read_to("late").1.trim(), "0", "{model}");
    }
}

fn every_period_has_its_sample(guest: &mut Guest) {
    let rdpmc = (guest.ps()["model"] != "paravirt").then_some("rdpmc");
    for exit in ["port", "mmio", "cpuid", "hlt", "hook"]
        .into_iter()
        .chain(rdpmc)
    {
        let said = guest.sh(&format!("sampled {exit} /sys/bus/pci/devices/*/resource0"));
        let (samples, periods) = said.split_once(' ').unwrap();
        let [samples, periods] = [samples, periods].map(|number| number.parse().unwrap());
        println!("{exit}: {samples} samples in {periods} periods");
        assert!(periods >= 100);
        assert_near(samples, periods, 2);
    }
}
