//! What `make fuzz` throws inputs at. A target fails by panicking, hanging or growing.
//!
//! An input that has made one fail is kept in `found/TARGET`, and this crate's test replays it.

#![allow(clippy::unwrap_used)]

mod broker;
mod disks;
mod fast_path;
mod files;
mod follower;
mod pmu;
mod translator;

use std::fs;
use std::path::Path;

/// Something that reads what a guest, a tenant or a damaged file gives it.
pub struct Target {
    /// As in `targets/`.
    pub name: &'static str,
    run: fn(&[u8]),
    seeds: fn() -> Vec<Vec<u8>>,
}

const fn target(name: &'static str, run: fn(&[u8]), seeds: fn() -> Vec<Vec<u8>>) -> Target {
    Target { name, run, seeds }
}

/// All of them.
pub const TARGETS: [Target; 15] = [
    target("msr_models", pmu::registers, noise),
    target("debug_store", pmu::debug_store, noise),
    target("paravirt_page", pmu::paravirt, noise),
    target("fast_path", fast_path::run, noise),
    target("follower", follower::run, noise),
    target("translator", translator::run, noise),
    target(
        "virtio_queues",
        tallyvm_machine::fuzzing::virtio_queues,
        tallyvm_machine::fuzzing::virtio_seeds,
    ),
    target(
        "kernel_image",
        tallyvm_machine::fuzzing::kernel_image,
        files::kernels,
    ),
    target("kallsyms", vpmu_guest::fuzzing::kallsyms, noise),
    target("orc", vpmu_guest::fuzzing::orc, noise),
    target("recording", files::recording, files::recordings),
    target("snapshot", files::snapshot, files::snapshots),
    target("qcow2", disks::qcow2, disks::qcow2_images),
    target("ext4", disks::ext4, disks::ext4_images),
    target("broker_protocol", broker::converse, broker::conversations),
];

/// Runs the target of this name.
pub fn run(name: &str, input: &[u8]) {
    (TARGETS
        .iter()
        .find(|target| target.name == name)
        .unwrap()
        .run)(input);
}

impl Target {
    /// Its seeds, and what has been found.
    pub fn known_inputs(&self) -> Vec<Vec<u8>> {
        let found = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("found")
            .join(self.name);
        let found = fs::read_dir(found).into_iter().flatten();
        let found = found.map(|entry| fs::read(entry.unwrap().path()).unwrap());
        (self.seeds)().into_iter().chain(found).collect()
    }
}

fn random_bytes(mut state: u64, length: usize) -> Vec<u8> {
    let byte = move || {
        state = state
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        (state >> 56) as u8
    };
    std::iter::repeat_with(byte).take(length).collect()
}

/// The same bytes on every run.
fn noise() -> Vec<Vec<u8>> {
    (1..=16)
        .map(|size| random_bytes(size, 32 * size as usize))
        .collect()
}

#[test]
fn no_known_input_breaks_a_target() {
    for target in TARGETS {
        println!("{}", target.name);
        for input in target.known_inputs() {
            (target.run)(&input);
            (target.run)(&input[..input.len() / 2]);
        }
    }
}
