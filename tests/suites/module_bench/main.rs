//! What the host's module adds to each exit and what it saves, in the host's instructions. Each
//! figure is the difference between two numbers of repeats by a bare-metal guest.

#![allow(clippy::unwrap_used)]

use std::process::ExitCode;

use nix::sys::signal::Signal;
use tallyvm_tests::perf::host_stat;
use tallyvm_tests::{Needs, Place, Test, Vm, host, run_suite};

/// What is measured, the guest's word for it, and the two sizes in hundreds. They differ by
/// some 300 million instructions, since one launch differs from the next by several million.
const WORK: [(&str, &str, [usize; 2]); 4] = [
    ("an exit that KVM handles", "cpuid", [10, 1000]),
    ("an exit to read a counter", "read", [10, 300]),
    ("an overflow, with its interrupt", "sample", [1, 60]),
    ("a change of event", "rotate", [1, 150]),
];

/// Without and with a neighbour that has the fast path. The larger size fills the command line.
const OTHERS_MSR: (&str, &str, [usize; 2]) =
    ("an MSR exit of a VM with no vPMU", "efer", [10, 2000]);

fn main() -> ExitCode {
    run_suite(Place::Benchmark, || {
        vec![Test::new("host_module", Needs::Lab, compare)]
    })
}

fn compare() {
    let with = WORK.map(cost);
    let alone = cost(OTHERS_MSR);
    let mut neighbour = Vm::bare("--vpmu --append spin");
    neighbour.read_to("counters");
    neighbour.signal(Signal::SIGSTOP);
    let beside = cost(OTHERS_MSR);
    neighbour.signal(Signal::SIGKILL);
    neighbour.finish();
    host::wait_for("the module to be unused", || {
        host::try_sh("rmmod vpmu_host").0 == 0
    });
    let without = WORK.map(cost);
    println!(
        "\nHost instructions, with four counters running, on Linux {}",
        host::sh("uname -r")
    );
    println!("{:>10} {:>10}", "without", "with");
    for (((name, ..), without), with) in WORK.iter().zip(without).zip(with) {
        println!("{without:10.0} {with:10.0}  {name}");
    }
    println!("{alone:10.0} {beside:10.0}  {}", OTHERS_MSR.0);
}

/// The median of three.
fn cost((_, word, sizes): (&str, &str, [usize; 2])) -> f64 {
    let mut costs = [(); 3].map(|()| {
        let [small, large] = sizes.map(|size| {
            let guest = format!(
                "--kernel $WORKLOADS/bare --append '{word} repeat{}'",
                ".".repeat(size)
            );
            let vpmu = if word == OTHERS_MSR.1 {
                ""
            } else {
                "--vpmu=model=amd,counters=4"
            };
            let options = format!("--cpus 1 --memory 16M {vpmu} --console /dev/null");
            let run = format!("sh -c \"tallyvm run {options} {guest} 2>/dev/null\"");
            host_stat("instructions:H", &run)[0] as f64
        });
        (large - small) / (100 * (sizes[1] - sizes[0])) as f64
    });
    costs.sort_by(f64::total_cmp);
    costs[1]
}
