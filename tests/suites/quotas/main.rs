//! Real guests under a broker's limits.

#![allow(clippy::unwrap_used)]

mod access;
mod limits;
mod native;
mod sharing;

use std::process::ExitCode;

use tallyvm_images::lab::Flavour;
use tallyvm_tests::{Needs, Place, Test, run_suite, tests};

fn main() -> ExitCode {
    run_suite(Place::Kvm(Flavour::Pmu), || {
        let mut tests = tests![Needs::Lab:
            access::named_values_past_the_quota_are_refused,
            access::a_required_broker_cannot_be_skipped,
            access::users_keep_to_their_tenants,
            access::bad_clients_hurt_no_other,
            sharing::weights_share_the_hosts_interrupts,
            sharing::a_vm_outlives_its_broker,
            sharing::a_killed_vm_frees_its_lease,
        ];
        // Its guest uses RDPMC without the host's module.
        let lending = tests![Needs::Lab: access::the_broker_lends_only_what_is_allowed];
        tests.extend(
            lending
                .into_iter()
                .map(|test| test.needing(Needs::StrictKvm)),
        );
        // It expects KVM's six counters there.
        tests.extend(tests![Needs::AmdLab: native::keeps_to_what_kvm_can_enforce]);
        for model in ["amd", "intel", "paravirt"] {
            let name = format!("limits::{model}");
            tests.push(Test::new(&name, Needs::Lab, move || {
                limits::each_is_at_work(model)
            }));
        }
        tests
    })
}
