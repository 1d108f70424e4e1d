//! A multiboot kernel that works the registers by hand.

use std::fs;

use tallyvm_tests::{Needs, Test, Vm, host};

pub(crate) fn tests() -> Vec<Test> {
    vec![
        Test::new(
            "bare_metal::boots_and_has_no_pmu",
            Needs::StrictKvm,
            boots_and_has_no_pmu,
        ),
        Test::new("bare_metal::intel", Needs::Rdpmc, || {
            works_the_pmu("intel", 8)
        }),
        Test::new("bare_metal::amd", Needs::Rdpmc, || works_the_pmu("amd", 6)),
        Test::new(
            "bare_metal::hybrid_host_is_pinned",
            Needs::Lab,
            hybrid_host_is_pinned,
        ),
    ]
}

fn boots_and_has_no_pmu() {
    let ended = Vm::bare("--cpus 3 --memory 64M --append 'two words'").finish();
    let boot = "magic 1\nupper-mib 63\nram-mib 64\ncpus 3\ncmdline two words\ncounters 0\n";
    let faults = "bad-index 1\ngood-index 1\nbad-register 1\n";
    assert_eq!(ended.stdout, format!("{boot}{faults}\n{faults}"));
    assert_eq!((ended.status, ended.stderr.as_str()), (Some(42), ""));
}

fn works_the_pmu(model: &str, counters: usize) {
    let mut vm = Vm::bare(&format!(
        "--vpmu=model={model},counters={counters},on-loss=fail"
    ));
    assert_eq!(vm.read_to("counters").1, counters.to_string());
    let ended = vm.finish();
    let loops = "loop 2000002\n".repeat(counters);
    let interrupts = "unmasked 1\nstatus 1\nmasked 0\nstatus 1\n";
    // Once with a handler whose start the VMM can carry out, and once with one that it steps.
    let faults = "bad-index 1\ngood-index 0\nbad-register 1\n";
    let expected = format!("{loops}exact-sequences 1000\n{interrupts}{faults}\n{faults}");
    assert_eq!(
        (ended.stdout, ended.status),
        (expected, Some(42)),
        "{}",
        ended.stderr
    );
    assert_eq!(ended.summary["interrupts"], 1);
}

fn hybrid_host_is_pinned() {
    let sources = tempfile::tempdir().unwrap();
    for (pmu, cpus) in [("cpu_core", "1\n"), ("cpu_atom", "0\n")] {
        fs::create_dir(sources.path().join(pmu)).unwrap();
        fs::write(sources.path().join(pmu).join("type"), "4\n").unwrap();
        fs::write(sources.path().join(pmu).join("cpus"), cpus).unwrap();
    }
    let mount = format!(
        "mount --bind {} /sys/bus/event_source/devices",
        sources.path().display()
    );
    // The module declines a hybrid CPU, but this one is only made up.
    let hide = "[ ! -e /dev/vpmu-host ] || mount --bind /dev/null /dev/vpmu-host";
    let hybrid = format!("unshare --mount sh -c '{mount}; {hide}; exec \"$@\"' -");
    let mut vm = Vm::start_under(
        &hybrid,
        "--kernel $WORKLOADS/bare --cpus 1 --vpmu --append busy",
    );
    assert_eq!(vm.read_to("loop").1, "2000002");
    assert!(vm.stderr().contains("pinned to its performance cores"));

    let statuses = host::threads(vm.pid()).map(|thread| fs::read_to_string(thread.join("status")));
    let vcpu = statuses
        .flatten()
        .find(|status| status.starts_with("Name:\tvcpu0"));
    assert!(vcpu.unwrap().contains("Cpus_allowed_list:\t1\n"));
}
