//! What the follower costs, in the instructions of the host and the guest together, for each
//! instruction of `gzip` that it follows. Each figure is the difference between two sizes of file.

#![allow(clippy::unwrap_used)]

use std::process::ExitCode;

use tallyvm_images::lab::Flavour;
use tallyvm_tests::perf::{RECORD, host_stat_around, stat};
use tallyvm_tests::{Guest, Needs, Place, Test, run_suite};

const GZIP: &str = "gzip -c sample > /dev/null";

fn main() -> ExitCode {
    run_suite(Place::Kvm(Flavour::Pmu), || {
        vec![Test::new("follower", Needs::Counters, compare)]
    })
}

fn compare() {
    println!("\nInstructions spent on each instruction of gzip");
    let mut fast = boot("fast");
    let [small, large] = [10_000, 150_000].map(|size| {
        let (followed, counting) = count(&mut fast, size);
        let trace = format!("{RECORD} --snapshot --per-thread -e intel_bts//u {GZIP}");
        [
            followed,
            counting,
            spent(&mut fast, |guest| drop(guest.sh(&trace))),
        ]
    });
    let [counting, tracing] =
        [1, 2].map(|cost| (large[cost] - small[cost]) / (large[0] - small[0]));
    println!("{counting:10.1} fast path, counting\n{tracing:10.1} fast path, tracing");
    drop(fast);

    let mut slow = boot("step");
    let [small, large] = [0, 400].map(|size| count(&mut slow, size));
    let stepping = (large.1 - small.1) / (large.0 - small.0);
    println!(
        "{stepping:10.1} stepping, counting: {:.0} times as many",
        stepping / counting
    );
}

fn boot(how: &str) -> Guest {
    let mut guest = Guest::boot(&format!("--cpus 1 --vpmu=bts=on,source=exact,follow={how}"));
    // The first runs also fill the guest's caches.
    guest.sh(&format!(
        "echo > sample; {GZIP}; {RECORD} -e cpu-clock true; perf stat -e cs true"
    ));
    guest
}

fn spent(guest: &mut Guest, work: impl FnOnce(&mut Guest)) -> f64 {
    host_stat_around("instructions:GH", &[guest.pid()], || work(guest))[0] as f64
}

/// Gzip's instructions on so many bytes, and those spent on counting them.
fn count(guest: &mut Guest, size: usize) -> (f64, f64) {
    guest.sh(&format!("head -c {size} /bin/bash > sample"));
    let mut followed = 0;
    let cost = spent(guest, |guest| {
        followed = stat(guest, "instructions:u", GZIP)[0]
    });
    (followed as f64, cost)
}
