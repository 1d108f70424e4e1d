//! How much memory one broker takes for 5,000 leases, and how quickly it answers.

#![allow(clippy::unwrap_used)]

use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{fs, thread};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tallyvm_tests::broker::{Broker, applicant, exactly};
use tallyvm_tests::{Needs, Place, run_suite, tests};
use vpmu_lease::Connection;
use vpmu_lease::protocol::Request;

const LEASES: usize = 5000;
const TENANTS: usize = 50;

fn main() -> ExitCode {
    run_suite(Place::Outside, || tests![Needs::Nothing: broker])
}

fn broker() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let limits =
        "[host]\nsamples_per_second = 20000\n[defaults]\nusers = ['$ME']\nfleet_counters = 10000\n";
    let tenants = String::from_iter((0..TENANTS).map(|tenant| format!("[tenants.t{tenant}]\n")));
    let broker = Broker::start(&format!("{limits}{tenants}"), "");

    let mut times = Vec::new();
    let leases = Vec::from_iter((0..LEASES).map(|number| {
        let start = Instant::now();
        let mut connection =
            Connection::new(Connection::dial(&broker.file("socket")).unwrap()).unwrap();
        let tenant = format!("t{}", number % TENANTS);
        connection
            .call(&Request::Join(applicant(&tenant, 2)))
            .unwrap();
        connection.call(&Request::Take(exactly(4))).unwrap();
        times.push(start.elapsed());
        // Spread over time, so that grants meet the broker's chores.
        thread::sleep(Duration::from_millis(1));
        connection
    }));
    times.sort();
    let status = fs::read_to_string(format!("/proc/{}/status", broker.pid())).unwrap();
    let peak = status
        .lines()
        .find(|line| line.starts_with("VmHWM"))
        .unwrap();
    let peak: f64 = peak.split_whitespace().nth(1).unwrap().parse().unwrap();
    println!(
        "\n{} leases in {:.1} MiB at the peak",
        leases.len(),
        peak / 1024.0
    );
    let [median, p99] = [50, 99].map(|percent| times[LEASES * percent / 100]);
    println!(
        "From connecting to the grant: median {median:.2?}, p99 {p99:.2?}, longest {:.2?}",
        times[LEASES - 1]
    );

    let watched = broker.lease("t0", 1, 4).unwrap();
    let start = Instant::now();
    broker.quota("set t0 counters=1");
    while watched.terms().counters != 1 {
        thread::sleep(Duration::from_millis(1));
    }
    println!(
        "From starting `quota set` to the new terms: {:.2?}",
        start.elapsed()
    );
    let start = Instant::now();
    drop(leases);
    while broker.usage("t1", "vms") > 0.0 {}
    println!(
        "From closing all leases to their being free: {:.2?}",
        start.elapsed()
    );
}
