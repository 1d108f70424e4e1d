//! The ring of a vCPU's comings and goings.

use std::ffi::CStr;
use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use super::{Attachment, HostModule, sys};

/// Some 20 ms of the busiest vCPU's exits, in 388 KiB of locked memory.
const RECORDS: u32 = 1 << 14;

/// One change of what a vCPU's thread is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Switch {
    /// Nanoseconds of `CLOCK_MONOTONIC`.
    pub time: u64,
    /// The host's CPU.
    pub cpu: u32,
    /// What changed.
    pub kind: SwitchKind,
    /// Whether switches are missing before this one.
    pub after_loss: bool,
}

/// What changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SwitchKind {
    /// It got a CPU, for which it had waited so long.
    Arrives(Duration),
    /// It lost its CPU, though it could have run on.
    Preempted,
    /// It gave its CPU up.
    Sleeps,
    /// It entered the guest.
    Entry,
    /// It left the guest, for the reason with this number.
    Exit(u32),
}

/// The switches of the thread that made it. Any thread may read them.
pub struct SwitchRing(Attachment);

impl SwitchRing {
    /// Starts to record the calling thread's switches.
    pub fn new(module: HostModule) -> io::Result<Self> {
        module.attach_with_ring(RECORDS).map(Self)
    }

    /// Empties the ring, oldest first.
    pub fn drain(&mut self, mut visit: impl FnMut(Switch)) {
        let mapping = &self.0.mapping;
        let head = mapping.page().head.load(Acquire);
        for record in (mapping.page().tail.load(Relaxed)..head).map(|at| mapping.record(at)) {
            let kind = match (record.kind, record.value) {
                (sys::ARRIVES, waited) => SwitchKind::Arrives(Duration::from_nanos(waited)),
                (sys::DEPARTS, 0) => SwitchKind::Sleeps,
                (sys::DEPARTS, _) => SwitchKind::Preempted,
                (sys::ENTRY, _) => SwitchKind::Entry,
                (sys::EXIT, reason) => SwitchKind::Exit(reason as u32),
                _ => continue,
            };
            visit(Switch {
                time: record.time_ns,
                cpu: record.cpu,
                after_loss: record.after_loss != 0,
                kind,
            });
        }
        mapping.page().tail.store(head, Release);
    }

    /// How many switches have found the ring full.
    pub fn lost(&self) -> u64 {
        self.0.mapping.page().lost.load(Relaxed)
    }

    /// The thread's totals, which a full ring does not affect.
    pub fn thread(&self) -> &Attachment {
        &self.0
    }

    /// KVM's name for the reason of an exit.
    pub fn exit_name(&self, reason: u32) -> Option<String> {
        let fill = |ask: &mut sys::ExitName| ask.reason = reason;
        let name = sys::call(&self.0.device, fill).ok()?.name;
        Some(
            CStr::from_bytes_until_nul(&name)
                .ok()?
                .to_str()
                .ok()?
                .into(),
        )
    }
}
