//! What the host's PMU is like, where that changes how an event must be opened.

use std::fs;
use std::path::Path;

use crate::{Event, Scope, abi, attributes};

const EVENT_SOURCES: &str = "/sys/bus/event_source/devices";

/// The PMU of one kind of core in a hybrid CPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CorePmu {
    /// Its `perf_event_attr.type`.
    pub kind: u32,
    /// The CPUs on which its events count.
    pub cpus: Vec<usize>,
}

/// A hybrid CPU's PMUs, that of the performance cores first. Empty on any other CPU.
pub fn hybrid_pmus() -> Vec<CorePmu> {
    hybrid_pmus_in(Path::new(EVENT_SOURCES))
}

fn hybrid_pmus_in(sources: &Path) -> Vec<CorePmu> {
    let pmu = |name: &str| {
        let read = |file| fs::read_to_string(sources.join(name).join(file)).ok();
        let mut cpus = Vec::new();
        for range in read("cpus")?.trim().split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            cpus.extend(first.parse::<usize>().ok()?..=last.parse().ok()?);
        }
        let kind = read("type")?.trim().parse().ok()?;
        Some(CorePmu { kind, cpus })
    };
    let names = ["cpu_core", "cpu_atom", "cpu_lowpower"];
    names.into_iter().filter_map(pmu).collect()
}

/// Whether the kernel has a driver for the CPU's counters.
pub fn has_core_pmu() -> bool {
    Path::new(EVENT_SOURCES).join("cpu").exists() || !hybrid_pmus().is_empty()
}

/// Whether a guest-only event counts outside guests, as it does in a VM of KVM's on an AMD host.
pub fn ignores_exclude_host() -> bool {
    let config = abi::PERF_COUNT_HW_INSTRUCTIONS.into();
    let mut attr = attributes(abi::PERF_TYPE_HARDWARE, config);
    attr.set_exclude_host(1);
    attr.set_pinned(1);
    // The way out of one system call and into the next is work enough.
    Event::open(attr, Scope::Caller)
        .is_ok_and(|event| event.read().is_some_and(|[count]| count > 0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hybrid_cpu_has_a_pmu_for_each_kind_of_core_that_is_online() {
        let sources = tempfile::tempdir().unwrap();
        let add = |name, kind, cpus| {
            let folder = sources.path().join(name);
            fs::create_dir(&folder).unwrap();
            fs::write(folder.join("type"), kind).unwrap();
            fs::write(folder.join("cpus"), cpus).unwrap();
        };
        add("cpu", "4\n", "0-9\n");
        assert_eq!(hybrid_pmus_in(sources.path()), []);

        add("cpu_atom", "10\n", "3\n");
        add("cpu_core", "4\n", "0-2,8\n");
        add("cpu_lowpower", "11\n", "\n");
        let expected = [(4, vec![0, 1, 2, 8]), (10, vec![3])];
        let expected = expected.map(|(kind, cpus)| CorePmu { kind, cpus });
        assert_eq!(hybrid_pmus_in(sources.path()), expected);
    }
}
