//! Entry points for fuzzers, into what needs no KVM.

#![allow(clippy::unwrap_used)]

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use nix::sys::memfd::{MFdFlags, memfd_create};
use tallyvm_virtio::{ActiveQueue, Console, Device};
use virtio_queue::{Queue, QueueState};
use vm_memory::{Bytes, GuestAddress};
use vpmu_core::Vpmu;
use vpmu_source::Exact;
use zerocopy::IntoBytes;

use crate::boot::Boot;
use crate::devices::virtio::{Block, Disk, DiskFormat, DiskOptions, Link, Net, Rng, Tap, UserNet};
use crate::memory::{self, MIB};
use crate::snapshot::{self, Snapshot};

/// Each queue has its descriptors, and then its two rings.
const QUEUE_SPACING: u64 = 0x100;
const AVAILABLE: u64 = 0x80;

fn file_of(bytes: &[u8]) -> (File, PathBuf) {
    let mut file = File::from(memfd_create("input", MFdFlags::MFD_CLOEXEC).unwrap());
    file.write_all(bytes).unwrap();
    let path = format!("/proc/self/fd/{}", file.as_raw_fd()).into();
    (file, path)
}

/// Loads the input as a kernel.
pub fn kernel_image(input: &[u8]) {
    let (_file, path) = file_of(input);
    if let Ok(boot) = Boot::open(&path, Some(&path), "") {
        let _ = boot.load(&memory::allocate(4 * MIB).unwrap(), 1);
    }
}

/// A request of each of the disk's kinds, for each device.
pub fn virtio_seeds() -> Vec<Vec<u8>> {
    const NEXT: u64 = 1 << 32;
    const WRITE: u64 = 2 << 32;
    let seed = |(device, kind): (u8, u64)| {
        let mut ram = [0u64; 0x90];
        for queue in ram[..0x80].chunks_mut(QUEUE_SPACING as usize / 8) {
            let data = if kind == 1 { 0 } else { WRITE };
            queue[..6].copy_from_slice(&[
                0x400,
                16 | NEXT | 1 << 48,
                0x1000,
                512 | NEXT | data | 2 << 48,
                0x410,
                1 | WRITE,
            ]);
            queue[AVAILABLE as usize / 8] = 1 << 16;
        }
        ram[0x80] = kind;
        [&[device], ram.as_bytes()].concat()
    };
    (0..6)
        .flat_map(|device| [0, 1, 4, 8].map(|kind| (device, kind)))
        .map(seed)
        .collect()
}

/// The first byte picks a device. The rest is the start of the guest's RAM, which has its queues.
pub fn virtio_queues(input: &[u8]) {
    let Some((&choice, ram)) = input.split_first() else {
        return;
    };
    let memory = memory::allocate(2 * MIB).unwrap();
    let _ = memory.write_slice(ram, GuestAddress(0));
    let activate = |device: &mut dyn Device| {
        let queue = |index| {
            let start = u64::from(index) * QUEUE_SPACING;
            let ring = Queue::try_from(QueueState {
                max_size: 8,
                size: 8,
                ready: true,
                desc_table: start,
                avail_ring: start + AVAILABLE,
                used_ring: start + AVAILABLE + 0x20,
                ..Default::default()
            });
            ActiveQueue {
                ring: ring.unwrap(),
                interrupt: None,
            }
        };
        let queues = (0..device.queue_count()).map(queue).collect();
        device.activate(device.features(), queues).unwrap();
    };
    match choice % 6 {
        choice @ (0 | 1) => {
            let (mut contents, before) = ([0; 4096], [7; 4096]);
            let (file, path) = file_of(&before);
            let disk = Disk {
                backend: Arc::new(file.try_clone().unwrap()),
                size: before.len() as u64,
                options: DiskOptions::raw(choice == 0),
                own_serial: None,
                path,
            };
            let mut block = Block::new(disk, 0, memory.clone()).unwrap();
            activate(&mut block);
            block.serve();
            file.read_exact_at(&mut contents, 0).unwrap();
            assert!(file.metadata().unwrap().len() == 4096 && (choice == 0 || contents == before));
        }
        2 => {
            let (ours, host) = UnixDatagram::pair().unwrap();
            ours.set_nonblocking(true).unwrap();
            host.send(&[9; 80]).unwrap();
            let tap = Tap {
                name: String::new(),
                mac: "02:00:00:00:00:01".parse().unwrap(),
                link: Link::Tap(File::from(OwnedFd::from(ours)).into()),
            };
            let mut net = Net::new(tap, memory.clone()).unwrap();
            activate(&mut net);
            net.pump();
        }
        3 => {
            let (ours, mut host) = UnixStream::pair().unwrap();
            host.write_all(b"input").unwrap();
            activate(&mut Console::new(ours, memory.clone()).unwrap());
        }
        5 => {
            let (ours, mut host) = UnixStream::pair().unwrap();
            host.write_all(b"\0\0\0\x05frame").unwrap();
            let mac = "02:00:00:00:00:01".parse().unwrap();
            let tap = Tap::user(UserNet::new(ours, Vec::new()), mac);
            let mut net = Net::new(tap, memory.clone()).unwrap();
            activate(&mut net);
            net.pump();
        }
        _ => activate(&mut Rng::new(memory.clone()).unwrap()),
    }
}

/// Opens the file as a qcow2 image, and reads and writes it here and there.
pub fn qcow2(path: &Path) {
    let options = DiskOptions {
        format: Some(DiskFormat::Qcow2),
        ..DiskOptions::default()
    };
    let Ok(Disk { backend, size, .. }) = Disk::open_with(path, options) else {
        return;
    };
    let mut sector = [7; 512];
    for offset in (0..16).map(|part| size / 16 * part / 512 * 512) {
        let _ = (
            backend.next_data(offset),
            backend.read_bytes(&mut sector, offset),
        );
        let _ = backend.write_bytes(&sector, offset);
    }
    let _ = backend.write_back();
}

/// A snapshot's `state` with this JSON, and the right checksum.
pub fn sealed_state(json: &[u8]) -> Vec<u8> {
    snapshot::seal(json)
}

/// Restores as much of the snapshot in `folder` as is not KVM's.
pub fn snapshot(folder: &Path) {
    let Ok(snapshot) = Snapshot::open(folder) else {
        return;
    };
    let _ = (
        snapshot.vpmu(None),
        snapshot.cpuid_within(&vpmu_core::Cpuid(Vec::new())),
    );
    if let Ok(memory) = memory::allocate(snapshot.memory().min(64 * MIB)) {
        let _ = snapshot.load_memory(&memory);
    }
    let registers = serde_json::to_value(snapshot.pmu(0)).unwrap()["registers"]["pmu"].clone();
    if let (Some(layout), Ok(saved)) = (snapshot.layout(), serde_json::from_value(registers)) {
        let _ = Vpmu::new(layout, Box::new(Exact)).restore(&saved, Instant::now());
    }
}
