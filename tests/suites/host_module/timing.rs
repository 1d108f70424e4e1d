//! Time by state, and the switch records.

use std::io::Write;
use std::thread;
use std::time::Duration;

use serde_json::Value;
use tallyvm_machine::control::{self, Request, Response};
use tallyvm_tests::cpu::wrmsr_exit;
use tallyvm_tests::perf::assert_near;
use tallyvm_tests::{Vm, host};

const TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) fn totals_agree_with_the_kernels() {
    // Most of the first one's time is the guest's, and most of the second's is not.
    for command in ["busy", "spin"] {
        let mut vm = Vm::bare(&format!("--cpus 1 --vpmu --append {command}"));
        vm.read_to("counters");
        let control = control::running().unwrap().pop().unwrap();
        let (mut stream, _) = control.connect().unwrap();
        control::exchange(&stream, &Request::Switches, TIMEOUT).unwrap();
        let mut read = || {
            let Ok(Response::Vcpus { vcpus }) = control.ask(&Request::Vcpus, TIMEOUT) else {
                panic!("no statistics");
            };
            stream.write_all(&[0]).unwrap();
            let ours = control::receive::<Value>(&mut stream).unwrap()[0].take();
            let number = |value: &Value| value.as_u64().unwrap();
            let exits = ours["exits"].as_object().unwrap().values();
            [
                number(&ours["guest"]) + number(&ours["hypervisor"]),
                vcpus[0].running,
                exits.map(|cost| number(&cost["count"])).sum(),
                vcpus[0].exits.values().sum(),
            ]
        };
        // The first answers are slow, and the two of a pair are far apart.
        read();
        let before = read();
        thread::sleep(Duration::from_secs(5));
        let after = read();
        let [time, cpu_time, exits, kvms] = std::array::from_fn(|i| after[i] - before[i]);
        println!("{command}: {time} of {cpu_time} ns, {exits} of {kvms} exits");
        assert_near(time, cpu_time, 2);
        assert_near(exits, kvms, 2);
    }
}

/// Two VMs that never rest share a CPU, so each waits while the other runs.
pub(crate) fn stat_and_record_show_steal_and_exits() {
    let vms = ["--vpmu --append spin", "--append spin"].map(|options| {
        let mut vm = Vm::start_under(
            "taskset -c 1",
            &format!("--kernel $WORKLOADS/bare {options}"),
        );
        vm.read_to("counters");
        vm
    });
    let name = vms[0].name();
    let text = host::sh(&format!(
        "tallyvm stat {name} {} --json --duration 3",
        vms[1].name()
    ));
    for vm in serde_json::from_str::<Value>(&text).unwrap()["vms"]
        .as_array()
        .unwrap()
    {
        let (ours, kernels) = (&vm["switches"][0], &vm["vcpus"][0]);
        let micros = |seconds: &Value| (seconds.as_f64().unwrap() * 1e6) as u64;
        assert!(micros(&ours["stolen"]) > 0, "{vm}");
        assert_near(micros(&ours["stolen"]), micros(&kernels["queued"]), 10);
        let exits = ours["exits"].as_object().unwrap().values();
        let in_exits = exits.map(|cost| micros(&cost["seconds"])).sum();
        assert!(
            (1..=micros(&ours["hypervisor"]) + 1000).contains(&in_exits),
            "{vm}"
        );
        let wrmsrs = kernels["exits"][wrmsr_exit()].as_u64().unwrap();
        assert_eq!(ours["exits"][wrmsr_exit()]["count"], wrmsrs);
    }
    let tables = host::sh(&format!("tallyvm stat {name} --duration 0.5"));
    assert!(
        tables.contains("STOLEN") && tables.contains("us"),
        "{tables}"
    );

    let report = host::sh(&format!(
        "cd {}; tallyvm record {name} -e cpu-clock --duration 1 -o rec && tallyvm report rec",
        vms[0].folder().display()
    ));
    let (_, costs) = report.split_once("What exits cost").expect(&report);
    assert!(
        report.contains("STOLEN") && costs.lines().nth(2).unwrap().ends_with(wrmsr_exit()),
        "{report}"
    );
    // The recorder's set-up, which is slow here, is no part of either.
    let after = |words| report.split_once(words).expect(&report).1;
    let sampled = after("samples over ").split(' ').next().unwrap();
    let sampled: f64 = sampled.parse().expect(&report);
    let row = after("STOLEN").lines().nth(1).unwrap();
    let times = row
        .split(' ')
        .filter_map(|cell| cell.strip_suffix('s')?.parse::<f64>().ok());
    assert!((times.sum::<f64>() - sampled).abs() < 0.8, "{report}");
}

pub(crate) fn stat_says_when_it_has_no_switches() {
    // For this VM the device is not the module's.
    let hide = "unshare --mount sh -c 'mount --bind /dev/null /dev/vpmu-host; exec \"$@\"' -";
    let mut vm = Vm::start_under(hide, "--kernel $WORKLOADS/bare --append spin");
    vm.read_to("counters");
    let said = host::sh(&format!("tallyvm stat {} --duration 0.5", vm.name()));
    assert!(!said.contains("STOLEN"), "{said}");
    assert_eq!(said.matches("switch records of").count(), 1, "{said}");
}
