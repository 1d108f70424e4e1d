//! VMs to live in and to run as a service: `exec`, networks, real images, `--detach` and the API.

#![allow(clippy::unwrap_used)]

mod api;
mod commands;
mod debian;
mod detached;
mod images;
mod network;

use std::process::ExitCode;

use tallyvm_images::lab::Flavour;
use tallyvm_tests::{Needs, Place, Test, run_suite, tests};

fn main() -> ExitCode {
    run_suite(Place::Kvm(Flavour::Pmu), || {
        macro_rules! in_one_guest {
            ($($test:path),+) => {
                vec![$(Test::in_guest(stringify!($test), Needs::Nothing, "--cpus 1 --user root", $test)),+]
            };
        }
        let mut tests = in_one_guest![
            commands::exec_behaves_as_run_does,
            commands::exec_leaves_the_background_but_hangs_up,
            commands::the_kernels_modules_load,
            commands::unnamed_files_work_in_a_share
        ];
        tests.extend(tests![Needs::Nothing:
            detached::a_failure_is_reported,
            images::mistakes_are_refused,
        ]);
        tests.extend(tests![Needs::Lab:
            detached::a_user_serves_and_profiles_without_root,
            detached::sigkill_leaves_nothing,
            detached::systemd_is_told,
            network::the_guest_reaches_out_but_not_the_hosts_loopback,
            network::a_restored_guest_is_reached_again,
            network::a_burst_outlasts_a_full_backlog,
            images::qcow2_outlives_sigkill,
            images::ephemeral_guests_share_an_image,
            images::the_disks_own_kernel_boots,
            api::curl_drives_a_vm,
            api::bad_clients_get_nowhere,
            api::a_past_loss_is_told_from_a_present_one,
        ]);
        let debian = tests![Needs::Lab: debian::boots_its_own_kernel_under_a_quota];
        tests.extend(debian.into_iter().map(debian::unless_missing));
        tests
    })
}
