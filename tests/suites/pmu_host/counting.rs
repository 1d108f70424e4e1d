//! `perf stat` in a stock guest.

use std::sync::LazyLock;

use tallyvm_tests::perf::{host_stat, stat};
use tallyvm_tests::{Guest, Vm};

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
