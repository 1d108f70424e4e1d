//! Tenants beside each other, and VMs and brokers that die.

use nix::sys::signal::Signal;
use tallyvm_tests::Vm;
use tallyvm_tests::broker::Broker;
use tallyvm_tests::host::wait_for;

pub(crate) fn bare(broker: &Broker, tenant: &str, command: &str) -> Vm {
    let options = "--cpus 1 --memory 16M --vpmu=model=amd";
    Vm::bare(&format!(
        "{options} --tenant {tenant} {} --append '{command}'",
        broker.option()
    ))
}

pub(crate) fn weights_share_the_hosts_interrupts() {
    let policy = "[host]\nsamples_per_second = 40\n[tenants.a]\nweight = 3\n[tenants.b]\n";
    let broker = Broker::start(policy, "");
    // The lighter one has more VMs, which must not help it.
    let _vms = ["a", "b", "b"].map(|tenant| bare(&broker, tenant, "storm"));
    let samples = || {
        let usage = broker.quota("usage");
        ["a", "b"].map(|tenant| usage["tenants"][tenant]["samples"].as_f64().unwrap())
    };
    wait_for("both to be held back", || {
        samples().iter().all(|&samples| samples > 20.0)
    });
    let (start, before) = (std::time::Instant::now(), samples());
    wait_for("samples", || samples()[1] > before[1] + 100.0);
    let after = samples();
    let [a, b] = [0, 1].map(|tenant| after[tenant] - before[tenant]);
    let (share, seconds) = (100.0 * a / (a + b), start.elapsed().as_secs_f64());
    println!("{share:.1}% of {} samples in {seconds:.1} s", a + b);
    assert!((share - 75.0).abs() <= 5.0 && a + b <= 40.0 * (seconds + 1.0));
}

pub(crate) fn a_vm_outlives_its_broker() {
    let mut broker = Broker::start("[tenants.acme]\ncounters = 2", "");
    let mut vm = bare(&broker, "acme", "busy");
    let count_on = |vm: &mut Vm| (0..40).for_each(|_| assert_eq!(vm.read_to("loop").1, "2000002"));
    count_on(&mut vm);
    // No register of the guest's waits for a broker that hangs.
    broker.signal(Signal::SIGSTOP);
    count_on(&mut vm);
    broker.kill();
    wait_for("the VM to notice", || {
        vm.ps()["lease"]["connected"] == false
    });
    count_on(&mut vm);
    broker.restart();
    wait_for("the VM to return", || {
        broker.usage("acme", "counters") == 2.0
    });
    count_on(&mut vm);
    broker.quota("set acme counters=0");
    while vm.read_to("loop").1 != "0" {}
}

pub(crate) fn a_killed_vm_frees_its_lease() {
    let broker = Broker::start("[tenants.acme]\nfleet_counters = 4", "");
    let mut vm = bare(&broker, "acme", "busy");
    assert_eq!(vm.read_to("counters").1, "4");
    assert!(broker.lease("acme", 1, 1).is_err());
    vm.signal(Signal::SIGKILL);
    vm.finish();
    wait_for("the lease to be free", || {
        broker.lease("acme", 1, 4).is_ok()
    });
}
