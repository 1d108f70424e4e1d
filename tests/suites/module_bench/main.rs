//! What the host's module adds to each exit and what it saves, in the host's instructions. Each
//! figure is the difference between two numbers of repeats by a bare-metal guest.

#![allow(clippy::unwrap_used)]

use std::process::ExitCode;

use tallyvm_tests::perf::host_stat;
use tallyvm_tests::{Needs, Place, Test, host, run_suite};

/// What is measured, the guest's word for it, and the two sizes in hundreds. They differ by
/// some 300 million instructions, since one launch differs from the next by several million.
const WORK: [(&str, &str, [usize; 2]); 4] = [
    ("an exit that KVM handles", "cpuid", [10, 1000]),
    ("an exit to read a counter", "read", [10, 300]),
    ("an overflow, with its interrupt", "sample", [1, 60]),
    ("a change of event", "rotate", [1, 150]),
];

fn main() -> ExitCode {
    run_suite(Place::Benchmark, || {
        vec![Test::new("host_module", Needs::Lab, compare)]
    })
}

fn compare() {
    let with = WORK.map(cost);
    host::sh("rmmod vpmu_host");
    let without = WORK.map(cost);
    println!(
        "\nHost instructions, with four counters running, on Linux {}",
        host::sh("uname -r")
    );
    println!("{:>10} {:>10}", "without", "with");
    for (((name, ..), without), with) in WORK.iter().zip(without).zip(with) {
        println!("{without:10.0} {with:10.0}  {name}");
    }
}

/// The median of three.
fn cost((_, word, sizes): (&str, &str, [usize; 2])) -> f64 {
    let mut costs = [(); 3].map(|()| {
        let [small, large] = sizes.map(|size| {
            let guest = format!(
                "--kernel $WORKLOADS/bare --append '{word} repeat{}'",
                ".".repeat(size)
            );
            let options = "--cpus 1 --memory 16M --vpmu=model=amd,counters=4 --console /dev/null";
            let run = format!("sh -c \"tallyvm run {options} {guest} 2>/dev/null\"");
            host_stat("instructions:H", &run)[0] as f64
        });
        (large - small) / (100 * (sizes[1] - sizes[0])) as f64
    });
    costs.sort_by(f64::total_cmp);
    costs[1]
}
