//! The profiler's checks that are the same on every kind of host.

use vpmu_profile::State;

use crate::perf::host_stat_around;
use crate::profile::{Stacks, Watcher};
use crate::{Guest, host};

const TOWER: &str = ";main;a;b;";

/// Runs a tower, which takes this name in `main`, until `recorder` has enough samples of it.
pub fn sample_tower(guest: &mut Guest, recorder: &Watcher, tower: &str, name: &str) {
    let states = [State::GuestUser, State::GuestKernel];
    sample_tower_in(&states, guest, recorder, tower, name);
}

fn sample_tower_in(
    states: &[State],
    guest: &mut Guest,
    recorder: &Watcher,
    tower: &str,
    name: &str,
) {
    let pid = guest.sh(&format!("{tower} 0 {name} >/dev/null & echo $!"));
    recorder.wait_for(|hot| hot.comm == name && states.contains(&hot.state));
    guest.sh(&format!("kill {pid}"));
}

/// The samples in which the guest ran this process.
pub fn of_process(stacks: &Stacks, name: &str) -> Stacks {
    let states = ["user", "kernel"].map(|ring| format!(";guest-{ring};{name};"));
    stacks.such_that(|stack| states.iter().any(|state| stack.contains(state)))
}

/// All of these processes have exited by the time of the report.
pub fn stacks_are_whole(guest: &mut Guest) {
    const TOWERS: [(&str, &str); 4] = [
        ("tower U", "spinner"),
        ("tower kkkkkkkk", "caller"),
        ("tower32 U", "narrow"),
        ("tower v", "clock"),
    ];
    // In a lab, system calls spend cycles far more slowly than the loop that sets the period.
    let mut recorder = Watcher::record(&format!("{} -F 499", guest.name()));
    for (tower, name) in TOWERS {
        sample_tower(guest, &recorder, tower, name);
    }
    // With a PMU, those towers leave the hypervisor only a handful of samples.
    sample_tower_in(&[State::Hypervisor], guest, &recorder, "tower x", "exiter");
    let stacks = recorder.stacks();

    for (_, name) in TOWERS {
        // A process that is exiting has given its stack up.
        let alive = of_process(&stacks, name).such_that(|stack| !stack.contains(";do_exit;"));
        alive.assert_most_have(TOWER, 95.0);
    }
    let kernel = stacks.with(";guest-kernel;");
    let unnamed = kernel.such_that(|stack| stack.ends_with("];") && !stack.ends_with("kernel];"));
    let share = kernel.percent(&unnamed);
    println!(
        "{share:.2}% of {} guest kernel samples are unnamed",
        kernel.total()
    );
    assert!(share < 1.0, "{unnamed:?}");
    let in_module = kernel.with(TOWER).with(";do_syscall_64;").with(";ovl_");
    assert!(in_module.total() > 0, "{kernel:?}");
    let in_vmm = stacks
        .with(";hypervisor;")
        .with("vcpu::run")
        .with(";kvm_vcpu_ioctl;");
    in_vmm.assert_most_have(";start_thread;", 95.0);
}

/// Records `command` on instructions, and holds each state's share against the host's own counts.
pub fn assert_shares_follow_counts(guest: &mut Guest, period: u64, command: &str) -> Stacks {
    let mut recorder = Watcher::record(&format!("{} -e instructions -c {period}", guest.name()));
    let processes = [guest.pid()].into_iter().chain(host::children(guest.pid()));
    let events = "instructions:Gu,instructions:Gk,instructions:H";
    let counts = host_stat_around(events, &processes.collect::<Vec<_>>(), || {
        drop(guest.sh(command))
    });
    let stacks = recorder.stacks();
    for (state, count) in ["guest-user", "guest-kernel", "hypervisor"]
        .iter()
        .zip(&counts)
    {
        let counted = 100.0 * *count as f64 / counts.iter().sum::<u64>() as f64;
        let sampled = stacks.percent(&stacks.with(&format!(";{state};")));
        println!(
            "{state}: {sampled:.1}% of {} samples, {counted:.1}% of the count",
            stacks.total()
        );
        assert!((sampled - counted).abs() <= 5.0);
    }
    stacks
}
