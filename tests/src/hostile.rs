//! Guests that throw random operations at their VMM.

use std::fs;

use crate::Vm;
use crate::host::{self, Tap};

/// Asserts that so many thousand leave the VMM alive and no larger, and the neighbour exact.
pub fn does_no_harm(model: &str, thousands: usize) {
    let (_tap, disk) = (Tap::add("root"), tempfile::NamedTempFile::new().unwrap());
    fs::write(&disk, [0; 64 << 10]).unwrap();
    let fewest = if crate::cpu::is_intel() { 2 } else { 1 };
    let mut neighbour = Vm::bare(&format!(
        "--cpus 1 --vpmu=counters={fewest},on-loss=fail --append busy"
    ));
    let mut vm = Vm::start(&format!(
        "--kernel $WORKLOADS/bare-hostile --cpus 1 --memory 64M --vpmu=model={model},counters=2 \
         --disk {} --net tap=tap0 --append rounds{}",
        disk.path().display(),
        ".".repeat(thousands),
    ));
    let mut early = None;
    for round in 1..=thousands {
        assert_eq!(vm.read_to("done").1, (1000 * round).to_string());
        assert_eq!(neighbour.read_to("loop").1, "2000002");
        early.get_or_insert_with(|| host::footprint(vm.pid()));
    }
    vm.read_to("resting");
    let ([memory, descriptors], [at_first, had]) = (host::footprint(vm.pid()), early.unwrap());
    let log = vm.stderr();
    println!(
        "{model}: {at_first} to {memory} KiB, {had} to {descriptors} descriptors, {} bytes of log",
        log.len()
    );
    assert!(memory < at_first + 4096 && descriptors < had + 8);
    assert!(log.len() < 32 << 10 && !log.contains("panicked"), "{log}");
    assert_eq!(disk.as_file().metadata().unwrap().len(), 64 << 10);
    assert!(
        fs::read(&disk).unwrap().iter().any(|&byte| byte != 0),
        "no request has reached the disk"
    );

    host::sh(&format!(
        "tallyvm stop {}; tallyvm stop {}",
        vm.name(),
        neighbour.name()
    ));
    assert_eq!(vm.finish().summary["exit"]["reason"], "stopped");
    let rest = neighbour.finish().stdout;
    // The last line may be cut short.
    assert!(
        rest.lines().all(|line| "loop 2000002".starts_with(line)),
        "{rest}"
    );
}

/// Asserts that two vCPUs which race so many thousand times get to their end, or are stopped with
/// a reason.
pub fn races_do_no_harm(vpmu: &str, thousands: usize) {
    let mut vm = Vm::start(&format!(
        "--kernel $WORKLOADS/bare-racing --cpus 2 --memory 64M --vpmu={vpmu},counters=2 \
         --append rounds{}",
        ".".repeat(thousands),
    ));
    vm.read_to("racing");
    let ended = vm.finish();
    let reason = ended.summary["exit"]["reason"].as_str();
    println!(
        "{vpmu}: {reason:?}, {} interrupts",
        ended.summary["interrupts"]
    );
    assert!(
        matches!(
            (ended.status, reason),
            (Some(42), Some("exited")) | (Some(125), Some("triple-fault" | "error"))
        ) && ended.stderr.len() < 32 << 10
            && !ended.stderr.contains("panicked"),
        "{ended:?}"
    );
}
