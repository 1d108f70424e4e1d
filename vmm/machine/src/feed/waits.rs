//! Looks at the guest's threads again and again, for `--off-cpu`. No vCPU stops for that.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nix::time::{ClockId, clock_gettime};
use vm_memory::GuestMemoryMmap;
use vpmu_guest::feed::Entry;
use vpmu_guest::{Inspector, WaitScanner};
use vpmu_kvm::VmPmu;
use vpmu_lease::Introspect;

use super::outbox::Outbox;
use crate::requests::{Mailbox, VcpuRequest};
use crate::sync::lock;

/// From one look to the next, on average.
const SHORTEST_GAP: Duration = Duration::from_millis(5);
const LONGEST_GAP: Duration = Duration::from_secs(10);
/// The gap is at least so many times what a look costs, which keeps that to 5% of one CPU.
const GAP_PER_COST: u32 = 20;
/// A gap of this size is worth a note.
const COARSE_GAP: Duration = Duration::from_millis(100);
const BETWEEN_FLUSHES: Duration = Duration::from_millis(100);
const WHILE_BOOTING: Duration = Duration::from_millis(250);

pub(super) struct WaitWatch<'a, 'o> {
    pub(super) vcpu: Mailbox,
    pub(super) inspector: &'a Arc<Inspector>,
    pub(super) pmu: &'a VmPmu,
    pub(super) memory: &'a GuestMemoryMmap,
    pub(super) outbox: &'a Mutex<Outbox<'o>>,
}

fn own_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map_or(Duration::ZERO, Into::into)
}

impl WaitWatch<'_, '_> {
    /// Returns when the sender of `ended` has gone.
    pub(super) fn run(self, ended: &Receiver<()>) {
        let mut scanner = WaitScanner::new(self.inspector.clone());
        let add = |wait| _ = lock(self.outbox).add(Entry::Wait(wait));
        let mut told = Vec::new();
        let mut note = |lack: &'static str| {
            if !told.contains(&lack) {
                told.push(lack);
                lock(self.outbox).note(lack.into());
            }
        };
        let (mut gap, mut cost, mut flushed) = (Duration::ZERO, Duration::ZERO, Instant::now());
        while ended.recv_timeout(gap) == Err(RecvTimeoutError::Timeout) {
            gap = WHILE_BOOTING;
            match (self.pmu.introspect(), scanner.is_possible()) {
                (Introspect::Full, Some(true)) => {
                    let before = own_time();
                    scanner.scan(self.memory, vpmu_base::now(), add);
                    // An average, so that a look's own findings do not decide how much it weighs.
                    cost = (15 * cost + own_time().saturating_sub(before)) / 16;
                    let mean = (GAP_PER_COST * cost).clamp(SHORTEST_GAP, LONGEST_GAP);
                    // Even gaps could keep step with the guest's timers.
                    gap = mean.mul_f64(0.75 + fastrand::f64() / 2.0);
                    if mean > COARSE_GAP {
                        note(
                            "its threads take long to look at, so their waits are coarser than 0.1 s",
                        );
                    }
                    if !scanner.has_seen_all() {
                        note("it has too many threads, so the waits of the youngest are missing");
                    }
                }
                (Introspect::Full, Some(false)) => note(
                    "its waits are missing, since its threads cannot be read; that needs a 64-bit \
                     Linux with CONFIG_KALLSYMS_ALL and CONFIG_DEBUG_INFO_BTF",
                ),
                (Introspect::Full, None) => {
                    if let Ok(state) = self.vcpu.ask(VcpuRequest::ReadState) {
                        self.inspector.learn(self.memory, &state);
                    }
                }
                _ => {
                    scanner.finish(vpmu_base::now(), add);
                    note(
                        "its waits are hidden, since they need introspect = full in its tenant's quota",
                    );
                }
            }
            if flushed.elapsed() >= BETWEEN_FLUSHES {
                flushed = Instant::now();
                let _ = lock(self.outbox).flush();
            }
        }
        scanner.finish(vpmu_base::now(), add);
        let _ = lock(self.outbox).flush();
    }
}
