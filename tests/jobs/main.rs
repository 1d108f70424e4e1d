//! Runs a table of jobs, several at a time.

#![allow(clippy::unwrap_used)]

mod job;
mod suites;
mod summary;
mod tables;

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::num::NonZero;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Mutex;
use std::time::Instant;
use std::{fs, thread};

use clap::Parser;
use tallyvm_tests::lab::uses_labs;

use job::{Job, Part, Plan, Report};
use suites::Suites;
use tables::{TEST, TEST_HOSTS};

const LOGS: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/jobs");

#[derive(Parser)]
struct Args {
    /// Use the table of `make test-hosts`
    #[arg(long)]
    hosts: bool,
    /// How many jobs run at once [default: 2 to 4, by the number of CPUs]
    #[arg(short = 'j', long, value_name = "N")]
    at_once: Option<NonZero<usize>>,
    /// Print each job's tests, and run nothing
    #[arg(long)]
    list: bool,
    /// Run only these jobs
    names: Vec<String>,
}

fn main() -> ExitCode {
    let args = Args::parse();
    let table = if args.hosts { TEST_HOSTS } else { TEST };
    let known = Vec::from_iter(table.iter().map(|job| job.name));
    if let Some(name) = (args.names.iter()).find(|name| !known.contains(&name.as_str())) {
        eprintln!("there is no job {name}; choose from {}", known.join(", "));
        return ExitCode::FAILURE;
    }
    let is_chosen = |job: &&Job| args.names.is_empty() || args.names.contains(&job.name.into());
    let mut jobs = Vec::from_iter(table.iter().filter(is_chosen));
    jobs.sort_by_key(|job| Reverse(job.minutes));

    let names = BTreeSet::from_iter(jobs.iter().flat_map(|job| job.parts()).map(Part::suite));
    let suites = suites::build(&names);
    assert_each_test_has_a_job(&suites);

    let (plans, at_once) = if uses_labs() {
        let at_once = args.at_once.map_or_else(labs_at_once, NonZero::get);
        (Vec::from_iter(jobs.iter().map(|job| job.plan())), at_once)
    } else {
        // On silicon the whole matrix is quick, and suites side by side would share the counters.
        let whole = |name| Plan {
            name,
            lab: None,
            parts: vec![Part(name)],
        };
        (names.into_iter().map(whole).collect(), 1)
    };
    if args.list {
        for plan in &plans {
            for part in &plan.parts {
                let (job, suite) = (plan.name, part.suite());
                (part.tests(&suites).iter()).for_each(|test| println!("{job}: {suite} {test}"));
            }
        }
        return ExitCode::SUCCESS;
    }
    let start = Instant::now();
    let reports = run(&plans, &suites, at_once);
    ExitCode::from(u8::from(!summary::print(&reports, start.elapsed())))
}

/// A lab has up to two CPUs, but seldom keeps both busy. It may take 4 GiB.
fn labs_at_once() -> usize {
    let cpus = thread::available_parallelism().map_or(1, NonZero::get);
    (cpus / 2).clamp(2, 4).min(cpus)
}

/// A test that one table leaves out must be in the other.
fn assert_each_test_has_a_job(suites: &Suites) {
    for (name, suite) in suites {
        let parts = TEST.iter().chain(TEST_HOSTS).flat_map(Job::parts);
        let parts = parts.filter(|part| part.suite() == name);
        let run = BTreeSet::from_iter(parts.flat_map(|part| part.tests(suites)));
        let left = Vec::from_iter(
            suite
                .tests
                .iter()
                .filter(|test| !run.contains(test.as_str())),
        );
        assert!(left.is_empty(), "no job runs these of {name}: {left:?}");
    }
}

/// Each job's output is printed whole, when the job ends.
fn run<'a>(plans: &'a [Plan], suites: &Suites, at_once: usize) -> Vec<(&'a Plan, Report)> {
    fs::create_dir_all(LOGS).unwrap();
    let (waiting, ended) = (Mutex::new(plans.iter()), Mutex::new(Vec::new()));
    let next = || waiting.lock().unwrap().next();
    let work = || {
        while let Some(plan) = next() {
            let (name, host) = (plan.name, plan.host());
            let log = Path::new(LOGS).join(format!("{name}.log"));
            println!("job {name} ({host}) starts; see {}", log.display());
            let report = plan.run(suites, &log);
            let time = summary::clock(report.elapsed);
            println!("\n==== job {name} ({host}) took {time}\n{}", report.log);
            ended.lock().unwrap().push((plan, report));
        }
    };
    thread::scope(|scope| (0..at_once).for_each(|_| drop(scope.spawn(work))));
    ended.into_inner().unwrap()
}
