//! A provider's guests: their disks, network and snapshots, and their jail.

#![allow(clippy::unwrap_used)]

mod debuggers;
mod disks;
mod embedding;
mod snapshots;

use std::process::ExitCode;

use tallyvm_images::lab::Flavour;
use tallyvm_tests::{Needs, Place, Test, host, hostile, run_suite, tests};

fn main() -> ExitCode {
    run_suite(Place::Kvm(Flavour::Pmu), || {
        let mut tests = tests![Needs::Nothing:
            disks::mistakes_are_refused,
            snapshots::a_guest_with_a_share_has_none,
        ];
        tests.extend(tests![Needs::Lab:
            embedding::a_bare_kvm_loop_counts,
            embedding::the_example_vmm_counts_and_samples,
            disks::what_was_synced_outlives_sigkill,
            disks::the_named_root_boots,
            disks::a_program_on_the_disk_is_named,
            disks::a_trace_works_after_a_panic_and_a_reboot,
            snapshots::registers_and_interrupts_go_along,
            snapshots::kvms_pmu_registers_do_not_matter,
            snapshots::what_cannot_run_is_refused,
            snapshots::a_folder_that_must_stay_is_refused,
            snapshots::a_restore_takes_a_fresh_lease,
            snapshots::linux_counts_on_and_reboots,
            snapshots::paravirt_counts_on,
        ]);
        // A snapshot stays with its vendor.
        tests.extend(tests![Needs::AmdLab: snapshots::the_first_format_runs]);
        tests.extend(tests![Needs::Module: snapshots::linux_counts_on_without_the_module]);
        let guest = "--vpmu --cpus 1";
        tests.extend([
            Test::in_guest(
                "every_thread_is_jailed",
                Needs::Counters,
                guest,
                every_thread_is_jailed,
            ),
            Test::in_guest(
                "debuggers::gdb_watches",
                Needs::Counters,
                guest,
                debuggers::gdb_watches,
            ),
            Test::in_guest(
                "debuggers::a_linked_file_keeps_its_inode",
                Needs::Lab,
                guest,
                debuggers::a_linked_file_keeps_its_inode,
            ),
            Test::in_guest(
                "debuggers::rr_replays",
                Needs::Lab,
                guest,
                debuggers::rr_replays,
            ),
        ]);
        for model in ["amd", "intel", "paravirt"] {
            let name = format!("hostile::{model}");
            tests.push(Test::new(&name, Needs::Lab, || {
                hostile::does_no_harm(model, 10)
            }));
            tests.push(Test::new(
                &format!("{name}::races"),
                Needs::Lab,
                move || {
                    for source in ["hardware", "exact"] {
                        hostile::races_do_no_harm(&format!("model={model},source={source}"), 2);
                    }
                },
            ));
        }
        tests
    })
}

fn every_thread_is_jailed(guest: &mut tallyvm_tests::Guest) {
    // A container has filters of its own.
    let inherited = host::status("/proc/self", "Seccomp_filters");
    let processes = [guest.pid()].into_iter().chain(host::children(guest.pid()));
    let mut narrowed = Vec::new();
    for thread in processes.flat_map(host::threads) {
        let name = std::fs::read_to_string(thread.join("comm")).unwrap();
        match host::status(&thread, "Seccomp_filters") - inherited {
            0 => assert!(name.starts_with("kvm-"), "{name} has no filter"),
            1 => {}
            _ => narrowed.push(name),
        }
    }
    narrowed.retain(|name| !name.starts_with("kvm-"));
    assert_eq!(narrowed, ["machine\n", "vcpu0\n"]);
}
