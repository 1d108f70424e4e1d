//! What Linux and perf make of the CPU that a guest is shown.

use std::collections::BTreeSet;

use tallyvm_tests::{Guest, host, perf_command};

/// With no `-e`, perf chooses its events by the model number.
pub(crate) fn plain_stat_runs(guest: &mut Guest, version: &str) {
    let perf = perf_command(version).unwrap().display();
    let text = guest.sh(&format!("'{perf}' stat loop"));
    let is_tidy = text.starts_with("Performance counter stats") && text.ends_with("seconds sys");
    let instructions = text.lines().find_map(|line| {
        let (count, _) = line.split_once("  instructions")?;
        count.trim().replace(',', "").parse::<u64>().ok()
    });
    assert!(is_tidy && instructions > Some(0), "{text}");
}

/// Linux mitigates the flaws that it lists, and finds some of them by the model number.
pub(crate) fn knows_the_hosts_flaws(guest: &mut Guest) {
    const BUGS: &str = "grep -m1 ^bugs /proc/cpuinfo";
    /// Only a hypervisor or its microcode can mitigate these; the last says that nothing is known.
    const THE_HOSTS: [&str; 7] = [
        "gds",
        "srbds",
        "itlb_multihit",
        "vmscape",
        "old_microcode",
        "monitor",
        "mmio_unknown",
    ];
    let (hosts, guests) = (host::sh(BUGS), guest.sh(BUGS));
    let known = BTreeSet::from_iter(guests.split_whitespace().chain(THE_HOSTS));
    let missed = Vec::from_iter(hosts.split_whitespace().filter(|bug| !known.contains(bug)));
    assert!(missed.is_empty(), "{missed:?} are not in {guests}");
}
