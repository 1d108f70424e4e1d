//! The long runs of `make soak`.

#![allow(clippy::unwrap_used)]

mod debian;

use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{fs, thread};

use tallyvm_images::lab::Flavour;
use tallyvm_tests::broker::Broker;
use tallyvm_tests::perf::RECORD;
use tallyvm_tests::profile::Watcher;
use tallyvm_tests::{Guest, Needs, Place, Test, host, hostile, run_suite, tests};

const SOAK: Duration = Duration::from_secs(600);
const MODELS: [&str; 3] = ["amd", "intel", "paravirt"];
/// In KiB. An allocator's arenas settle at no one size.
const SLACK: u64 = 1024;

fn main() -> ExitCode {
    run_suite(Place::Kvm(Flavour::Pmu), || {
        let mut tests = tests![Needs::Lab: debian::serves_a_tenant, nothing_grows];
        for model in MODELS {
            let name = format!("a_million_hostile_operations::{model}");
            tests.push(Test::new(&name, Needs::Lab, || {
                hostile::does_no_harm(model, 1000)
            }));
        }
        tests
    })
}

fn nothing_grows() {
    let broker = Broker::start("[host]\nsamples_per_second = 400\n[tenants.acme]", "");
    let boot = |model| {
        let options = format!("--cpus 1 --memory 512M --tenant acme {}", broker.option());
        let mut guest = Guest::boot(&format!("{options} --vpmu=model={model},counters=2"));
        guest.sh(&format!(
            "while :; do {RECORD} -e instructions -c 3000017 split 4; done > /dev/null 2>&1 &"
        ));
        guest
    };
    let guests = Vec::from_iter(MODELS.into_iter().cycle().take(4).map(boot));
    let processes = Vec::from_iter(guests.iter().map(|guest| guest.pid()).chain([broker.pid()]));

    let (start, mut footprints) = (Instant::now(), Vec::new());
    while start.elapsed() < SOAK {
        let round = footprints.len();
        let samples = broker.usage("acme", "samples");
        let mut recorder = Watcher::record("--all -F 19");
        for values in [
            "counters=1 events=instructions samples_per_second=50",
            "counters= events= samples_per_second=",
        ] {
            broker.quota(&format!("set acme {values}"));
            thread::sleep(Duration::from_secs(5));
        }
        broker.reload(&format!(
            "[host]\nsamples_per_second = {}\n[tenants.acme]",
            400 + round
        ));
        assert!(recorder.stacks().with("guest-").total() > 0);
        host::wait_for("samples in the guests", || {
            broker.usage("acme", "samples") > samples
        });
        footprints.push(Vec::from_iter(
            processes.iter().map(|&pid| host::footprint(pid)),
        ));
    }

    // Descriptors come and go with the guests' events, so each half's peak is compared.
    let (early, late) = footprints.split_at(footprints.len() / 2);
    for (index, pid) in processes.iter().enumerate() {
        let peak = |rounds: &[Vec<[u64; 2]>]| {
            [0, 1].map(|kind| rounds.iter().map(|all| all[index][kind]).max().unwrap())
        };
        let ([memory, descriptors], [at_first, had]) = (peak(late), peak(early));
        let command = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap();
        let name = command.split('\0').nth(1).unwrap();
        println!(
            "{name}: {at_first} to {memory} KiB, {had} to {descriptors} descriptors, in {} rounds",
            footprints.len()
        );
        assert!(memory <= at_first + SLACK && descriptors <= had + 2);
    }
}
