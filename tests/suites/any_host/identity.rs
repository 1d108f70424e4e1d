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
    /// Only a hypervisor or its microcode can mitigate these. The last two ask for nothing.
    const THE_HOSTS: [&str; 8] = [
        "gds",
        "srbds",
        "itlb_multihit",
        "vmscape",
        "old_microcode",
        "monitor",
        "mmio_unknown",
        "its_native_only",
    ];
    let (hosts, guests) = (host::sh(BUGS), guest.sh(BUGS));
    let known = BTreeSet::from_iter(guests.split_whitespace().chain(THE_HOSTS));
    let missed = Vec::from_iter(hosts.split_whitespace().filter(|bug| !known.contains(bug)));
    assert!(missed.is_empty(), "{missed:?} are not in {guests}");
}

/// Whatever Linux makes of the host's own number, a count is right or visibly missing.
pub(crate) fn the_hosts_number_never_miscounts() {
    const MODEL: &str = "grep -m2 -E '^(cpu family|model)\\s*:' /proc/cpuinfo";
    let mut guest = Guest::boot("--cpus 1 --vpmu=cpu=host");
    assert_eq!(guest.sh(MODEL), host::sh(MODEL).trim());
    let (status, text) = guest.try_sh("perf stat -x, -e instructions:u loop");
    println!("{text}\n{}", guest.stderr());
    let is_missing = guest.lost("refused") || status != 0 && text.starts_with("Error:");
    assert!(text.starts_with("2000004,") || is_missing);
}
