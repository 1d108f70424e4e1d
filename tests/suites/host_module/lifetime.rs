//! However a session or a CPU ends, nothing stays reserved.

use std::fs;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use tallyvm_images::{Cache, kmod};
use tallyvm_tests::{Vm, cpu, host, stock_kernel};

use crate::sharing::{Trio, left_to_the_host, reserved};

pub(crate) fn assert_all_is_free() {
    host::wait_for("the last session to end", || {
        fs::read_to_string("/sys/module/vpmu_host/refcnt").unwrap() == "0\n"
    });
    assert_eq!(left_to_the_host(), cpu::general_counters());
}

pub(crate) fn sigkill_frees_everything() {
    const KILLS: u32 = 24;
    let start = || Vm::bare("--cpus 2 --memory 16M --vpmu --append busy");
    let began = Instant::now();
    start().read_to("loop");
    let life = began.elapsed() * 3 / 2;
    for kill in 0..KILLS {
        let mut vm = start();
        thread::sleep(life * kill / KILLS + Duration::from_micros((kill * 7919 % 5000).into()));
        vm.signal(Signal::SIGKILL);
        vm.finish();
    }
    assert_all_is_free();
}

pub(crate) fn a_cpu_may_come_and_go() {
    let mut trio = Trio::start("");
    trio.assert_exact(1);
    trio.assert_exact_during(|| {
        for state in ["0", "1"].repeat(3) {
            fs::write("/sys/devices/system/cpu/cpu1/online", state).unwrap();
        }
    });
    assert_eq!(left_to_the_host(), cpu::general_counters() - reserved());
    trio.0.iter().for_each(|vm| host::move_to(vm.pid(), 1));
    trio.assert_exact(10);
    trio.finish();
    assert_all_is_free();
}

pub(crate) fn unloads_only_when_unused() {
    let mut vm = Vm::bare("--vpmu --append busy");
    vm.read_to("loop");
    let (status, said) = host::try_sh("rmmod vpmu_host");
    assert!(status == 1 && said.contains("in use"), "{said}");
    drop(vm);
    assert_all_is_free();

    let kernel = stock_kernel(&host::sh("uname -r"));
    let module = kmod::HOST.build(&Cache::open().unwrap(), kernel).unwrap();
    host::sh(&format!(
        "set -e; for _ in $(seq 50); do
             rmmod vpmu_host; insmod '{}'; host-session comes_and_goes
         done",
        module.display()
    ));
    assert_all_is_free();
}

pub(crate) fn log_is_clean() {
    let log = host::sh(tallyvm_tests::WARNINGS);
    let (_boot, since_loading) = log.split_once("vpmu_host").unwrap();
    // KVM logs Linux's search for a PMU in any AMD guest that has none, as a paravirt one has not.
    let ours = since_loading
        .lines()
        .filter(|it| !it.contains("0xc0010007"));
    tallyvm_tests::assert_clean(&Vec::from_iter(ours).join("\n"));
}
