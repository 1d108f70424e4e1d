//! `perf stat` in a stock guest.

use std::sync::LazyLock;

use tallyvm_tests::perf::{assert_near, host_stat, stat};
use tallyvm_tests::{Guest, Vm, stock_kernel};

const EVENTS: &str = "instructions:u,branches:u";

static LOOP_ON_HOST: LazyLock<Vec<u64>> = LazyLock::new(|| host_stat(EVENTS, "loop"));
static PAIR_ON_HOST: LazyLock<Vec<u64>> = LazyLock::new(|| host_stat(EVENTS, "pair"));

/// With the host's module, a guest leaves the host no counter for this.
pub(crate) fn count_on_the_host() {
    LazyLock::force(&LOOP_ON_HOST);
    LazyLock::force(&PAIR_ON_HOST);
}

pub(crate) fn kaslr_is_as_asked(guest: &mut Guest) {
    const KASLR_FLAG: u8 = 2;
    let load_flags = guest.sh("od -An -tu1 -j529 -N1 /sys/kernel/boot_params/data");
    let is_random = load_flags.parse::<u8>().unwrap() & KASLR_FLAG != 0;
    assert_eq!(
        is_random,
        !guest.sh("cat /proc/cmdline").contains("nokaslr")
    );
}

pub(crate) fn generic_events_count(guest: &mut Guest) {
    let counts = stat(guest, "cycles,instructions,branches", "true");
    assert!(counts.len() == 3 && !counts.contains(&0), "{counts:?}");
}

/// A group that is as large as the PMU has a member on every counter.
pub(crate) fn each_counter_is_exact(guest: &mut Guest) {
    assert_eq!(*LOOP_ON_HOST, [2_000_004, 1_000_000]);
    let status = guest.ps();
    let general = status["counters"].as_u64().unwrap() as usize;
    let fixed = usize::from(status["model"] == "intel");
    for (event, copies, truth) in [
        ("instructions:u", general + fixed, LOOP_ON_HOST[0]),
        ("branches:u", general, LOOP_ON_HOST[1]),
    ] {
        let group = format!("{{{}}}", vec![event; copies].join(","));
        assert_eq!(stat(guest, &group, "loop"), vec![truth; copies]);
    }
}

pub(crate) fn two_vcpus_beside_a_busy_vm(guest: &mut Guest) {
    let truth = &*PAIR_ON_HOST;
    let mut neighbour = Vm::bare("--cpus 1 --vpmu --append busy");
    neighbour.read_to("counters");
    assert_eq!(&stat(guest, EVENTS, "pair"), truth);
    for _ in 0..12 {
        assert_eq!(neighbour.read_to("loop").1, "2000002");
    }
}

pub(crate) fn load_msr_driver(guest: &mut Guest) {
    let modules = stock_kernel(&guest.sh("uname -r")).modules().unwrap();
    guest.sh(&format!(
        "[ -e /dev/cpu/0/msr ] || /sbin/insmod '{}'/kernel/arch/x86/kernel/msr.ko* allow_writes=on",
        modules.display()
    ));
}

/// It writes the MSRs itself, by what it knows of the CPU's model. It must run before any perf,
/// which leaves the PMU switched on.
pub(crate) fn likwid_counts(guest: &mut Guest) {
    load_msr_driver(guest);
    let events = match guest.ps()["model"] == "amd" {
        true => ["RETIRED_INSTRUCTIONS:PMC0", "RETIRED_BRANCH_INSTR:PMC1"],
        false => [
            "INSTR_RETIRED_ANY:FIXC0",
            "BR_INST_RETIRED_ALL_BRANCHES:PMC0",
        ],
    };
    let csv = guest.sh(&format!(
        "likwid-perfctr -M 0 -f -C 1 -O -g {} split 5",
        events.join(",")
    ));
    // It counts all user mode on that CPU.
    for (event, truth) in events.into_iter().zip([200_000_000, 100_000_000]) {
        let row = csv
            .lines()
            .find_map(|line| line.strip_prefix(&event.replace(':', ",")));
        let count = row.and_then(|row| row.split(',').nth(1)?.parse().ok());
        assert_near(count.expect(&csv), truth, 5);
    }
}
