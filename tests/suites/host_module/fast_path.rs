//! The module serves a guest's PMU in the kernel, or says why not.

use std::fs;

use tallyvm_tests::host::{self, Setting};
use tallyvm_tests::perf::{RECORD, host_stat_around};
use tallyvm_tests::{Guest, Vm};

use crate::lifetime::assert_all_is_free;

/// The exits that `work` makes, and how many of them go to user space.
fn exits(guest: &mut Guest, work: &str) -> [u64; 2] {
    let (events, vmm) = ("kvm:kvm_exit,kvm:kvm_userspace_exit", guest.pid());
    let counts = host_stat_around(events, &[vmm], || drop(guest.sh(work)));
    println!("{counts:?} for {work}");
    counts.try_into().unwrap()
}

pub(crate) fn the_steady_state_stays_in_the_kernel(guest: &mut Guest) {
    const UNITS: u64 = 4000;
    assert_eq!(guest.ps()["fast_path"], true);
    let stat = "perf stat -o /dev/null --no-inherit -e instructions,branches";
    for (tool, work) in [("", "read"), (stat, "switch")] {
        let [all, to_user] = exits(guest, &format!("echo {work} {UNITS} end 0 | {tool} costs"));
        assert!(all > UNITS && to_user < UNITS / 20);
    }
    let before = guest.sh("awk '/NMI:/ { print $2 }' /proc/interrupts");
    let record = format!("{RECORD} --synth=no -e instructions:u -c 5000011");
    let [_, to_user] = exits(guest, &format!("echo spin 3000 end 0 | {record} costs"));
    let nmis = guest.sh(&format!(
        "awk '/NMI:/ {{ print $2 - {before} }}' /proc/interrupts"
    ));
    assert!(
        nmis.parse::<u64>().unwrap() >= 600 && to_user < 300,
        "{nmis}"
    );
    guest.assert_clean_log();
}

fn busy_guest() -> Vm {
    let mut vm = Vm::bare("--vpmu --append busy");
    vm.read_to("loop");
    assert_eq!(vm.read_to("loop").1.trim(), "2000002");
    vm
}

pub(crate) fn can_be_switched_off() {
    assert!(host::sh("tallyvm doctor").contains("ok  fast-path            on"));
    let _off = Setting::no_fast_path();
    let vm = busy_guest();
    assert_eq!(vm.ps()["fast_path"], false);
    let said = vm.stderr();
    assert_eq!(
        said.matches("fast path: it is switched off").count(),
        1,
        "{said}"
    );
    assert!(host::sh("tallyvm doctor").contains("NO  fast-path"));
}

fn hooked_functions() -> String {
    fs::read_to_string("/sys/kernel/tracing/enabled_functions").unwrap()
}

pub(crate) fn leaves_kvm_free_to_reload() {
    let vm = busy_guest();
    assert!(hooked_functions().contains("kvm_set_msr_common"));
    drop(vm);
    assert_all_is_free();
    host::wait_for("the hooks to go", || !hooked_functions().contains("kvm"));

    host::reload_kvm("");
    assert_eq!(busy_guest().ps()["fast_path"], true);
}
