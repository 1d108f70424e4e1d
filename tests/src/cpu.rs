//! What differs between the CPUs that the tests run on.
//!
//! Tests are listed outside their lab, so no test's name may depend on this.

use std::arch::x86_64::__cpuid;

use tallyvm_images::lab::Flavour;
use vpmu_core::Vendor;

/// Whether the host's CPU is Intel's.
pub fn is_intel() -> bool {
    vpmu_source::host_vendor() == Some(Vendor::Intel)
}

/// The model in which a guest can count the host's raw events.
pub fn own_model() -> &'static str {
    if is_intel() { "intel" } else { "amd" }
}

/// KVM's name for the VM exit of a WRMSR.
pub fn wrmsr_exit() -> &'static str {
    if is_intel() { "msr_write" } else { "msr" }
}

/// The host's general counters.
pub fn general_counters() -> usize {
    match is_intel() {
        true => (__cpuid(0xa).eax >> 8 & 0xff) as usize,
        false => 6,
    }
}

/// In a lab, all the instructions that this CPU has retired. A steady lab has no other.
pub fn all_retired() -> Option<f64> {
    let leaf = Flavour::current().map(|_| __cpuid(0x4f00_0000))?;
    Some((u64::from(leaf.edx) << 32 | u64::from(leaf.eax)) as f64)
}

/// A raw event of the labs, and how often it happens in two workloads.
pub struct Raw {
    /// Its event select and unit mask.
    pub code: u16,
    /// In a round of `mix`.
    pub per_round: u64,
    /// In all of `loop`.
    pub in_loop: u64,
}

/// Instructions, branches, taken ones, conditional ones, multiplications (calls on Intel), and
/// locked instructions.
pub fn raw_events() -> [Raw; 6] {
    let (codes, fifth) = match is_intel() {
        true => ([0xc0, 0xc4, 0x20c4, 0x11c4, 0x02c4, 0x21d0], 2),
        false => ([0xc0, 0xc2, 0xc4, 0xd1, 0xe1, 0x25], 4),
    };
    std::array::from_fn(|index| Raw {
        code: codes[index],
        per_round: [20, 7, 6, 2, fifth, 1][index],
        in_loop: [2_000_004, 1_000_000, 999_999, 1_000_000, 0, 0][index],
    })
}

/// These events in user mode, as `perf -e` takes them.
pub fn spell(events: &[Raw]) -> String {
    Vec::from_iter(events.iter().map(|event| format!("r{:x}:u", event.code))).join(",")
}

/// Their counts in `loop`.
pub fn in_loop(events: &[Raw]) -> Vec<u64> {
    events.iter().map(|event| event.in_loop).collect()
}
