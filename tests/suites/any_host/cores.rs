//! The profiler on each CPU in turn. In a hybrid lab the two are of different kinds.

use tallyvm_tests::Vm;
use tallyvm_tests::profile::Watcher;
use vpmu_profile::State;

pub(crate) fn each_is_counted_and_sampled() {
    for cpu in 0..2 {
        let mut vm = Vm::start_under(
            &format!("taskset -c {cpu}"),
            "--kernel $WORKLOADS/bare --cpus 1 --vpmu=source=clock --append busy",
        );
        vm.read_to("loop");
        let mut counter = Watcher::start(&format!("stat {} --json -e instructions", vm.name()));
        let mut recorder = Watcher::record(&format!("{} -e branches -c 500009", vm.name()));
        recorder.wait_for(|hot| hot.state == State::GuestKernel);
        recorder
            .stacks()
            .with(";guest-kernel;")
            .assert_most_have(";bare;", 95.0);
        let report = counter.json();
        // At least two instructions for each of the branches that were sampled.
        let count = report["vms"][0]["events"][0]["guest-kernel"]["count"].as_u64();
        assert!(count > Some(200 * 500_000), "CPU {cpu}: {report}");
    }
}
