//! KVM's own vPMU, under our quotas.

use tallyvm_tests::Vm;
use tallyvm_tests::broker::Broker;
use tallyvm_tests::host::{self, assert_refused, wait_for};

pub(crate) fn keeps_to_what_kvm_can_enforce() {
    let broker = Broker::start(
        "[tenants.acme]\ncounters = 4\nevents = ['instructions']",
        "",
    );
    let options = format!(
        "--cpus 1 --vpmu=model=native --tenant acme {}",
        broker.option()
    );
    let run = format!("tallyvm run --kernel $WORKLOADS/bare {options}");
    for limit in [
        "samples_per_second=9",
        "counter_hours_per_day=9",
        "counters=3",
    ] {
        let (key, _) = limit.split_once('=').unwrap();
        broker.quota(&format!("set acme {limit}"));
        assert_refused(&run, &["model=native cannot keep to", key]);
        broker.quota(&format!("set acme {key}="));
    }
    let unbound = "tallyvm run --kernel $WORKLOADS/bare --vpmu=model=native --append once";
    assert!(host::sh(unbound).contains("counters 6\nloop 200000"));

    broker.quota("set acme counters=6");
    let mut vm = Vm::bare(&format!("{options} --append busy"));
    vm.read_to("counters");
    assert_eq!(vm.ps()["model"], "native");
    // KVM counts some of the instructions that it emulates.
    let mut await_counting = |is_counting| {
        wait_for("the filter", || {
            (0..20)
                .any(|_| (vm.read_to("loop").1.parse::<u64>().unwrap() >= 2_000_000) == is_counting)
        })
    };
    await_counting(true);
    for (limit, is_counting) in [
        ("events=cycles", false),
        ("events=rc0", true),
        ("counters=5", false),
    ] {
        broker.quota(&format!("set acme {limit}"));
        await_counting(is_counting);
    }
    assert!(vm.lost("over-quota"));
}
