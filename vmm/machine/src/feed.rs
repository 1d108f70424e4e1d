//! Sends a profiler the snapshots that it asks the vCPUs for.
//!
//! A vCPU never waits for a profiler: what does not fit the queue is dropped. One that dies or
//! hangs up is detached.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex, Weak};
use std::thread;

use vm_memory::GuestMemoryMmap;
use vpmu_guest::feed::{Encoder, Item, Sighting};
use vpmu_guest::{Findings, Inspector, Observer, Snapshot};
use vpmu_lease::Introspect;

use crate::devices::lock;
use crate::error::Result;
use crate::tenancy::{self, Tenancy};
use crate::vcpu::orders::{Mailbox, Order};

const QUEUED_PER_VCPU: usize = 64;

/// What a machine's feeds share.
#[derive(Default)]
pub(crate) struct Feeds {
    /// It holds some megabytes, which go with its last user.
    inspector: Mutex<Weak<Inspector>>,
    opened: AtomicU64,
}

impl Feeds {
    pub(crate) fn inspector(&self) -> Arc<Inspector> {
        let mut shared = lock(&self.inspector);
        let inspector = shared.upgrade().unwrap_or_default();
        *shared = Arc::downgrade(&inspector);
        inspector
    }

    /// After a reboot the kernel is elsewhere.
    pub(crate) fn forget_guest(&self) {
        *lock(&self.inspector) = Weak::new();
    }

    pub(crate) fn open(
        &self,
        vcpus: &[Mailbox],
        memory: &GuestMemoryMmap,
        tenancy: Option<Tenancy>,
    ) -> Result<Feed> {
        let inspector = self.inspector();
        // Here, rather than on a vCPU at its first sample.
        if tenancy::introspect(tenancy.as_ref()) > Introspect::None {
            inspector.learn(memory, &vcpus[0].ask(Order::ReadState)?);
        }

        let (queue, sightings) = mpsc::sync_channel(QUEUED_PER_VCPU * vcpus.len());
        let attachment = Attachment {
            id: self.opened.fetch_add(1, Ordering::Relaxed),
            vcpus: vcpus.to_vec(),
        };
        for (vcpu, mailbox) in (0..).zip(vcpus) {
            let outlet = Outlet {
                feed: attachment.id,
                inspector: inspector.clone(),
                queue: queue.clone(),
                since: 0,
                vcpu,
            };
            mailbox.ask(|reply| Order::Attach(outlet, reply))?;
        }
        Ok(Feed {
            attachment,
            inspector,
            sightings,
            tenancy,
        })
    }
}

/// One vCPU's end of a feed.
pub(crate) struct Outlet {
    feed: u64,
    vcpu: u16,
    inspector: Arc<Inspector>,
    queue: SyncSender<Sighting>,
    since: u64,
}

impl Outlet {
    pub(crate) fn feed(&self) -> u64 {
        self.feed
    }

    pub(crate) fn observer(&self) -> Observer {
        Observer::new(self.inspector.clone())
    }

    pub(crate) fn offer(&mut self, snapshot: Snapshot, until: u64) {
        let _ = self.queue.try_send(Sighting {
            vcpu: self.vcpu,
            since: std::mem::replace(&mut self.since, until),
            until,
            snapshot,
        });
    }
}

struct Attachment {
    id: u64,
    vcpus: Vec<Mailbox>,
}

impl Drop for Attachment {
    fn drop(&mut self) {
        for vcpu in &self.vcpus {
            // A vCPU that has ended has let go already.
            let _ = vcpu.ask(|reply| Order::Detach(self.id, reply));
        }
    }
}

/// While this lives, each vCPU answers [`vpmu_capture::SNAPSHOT_SIGNAL`] with a snapshot.
pub struct Feed {
    attachment: Attachment,
    inspector: Arc<Inspector>,
    sightings: Receiver<Sighting>,
    tenancy: Option<Tenancy>,
}

impl Feed {
    /// Sends the snapshots, until the profiler shuts its side down or the machine ends.
    pub fn serve(self, mut profiler: &UnixStream) {
        thread::scope(|scope| {
            let attachment = self.attachment;
            let _ = thread::Builder::new().spawn_scoped(scope, move || {
                let _ = profiler.read(&mut [0]);
                drop(attachment);
            });

            let (mut encoder, mut bytes) = (Encoder::default(), Vec::new());
            let (mut findings_sent, mut told_of) = (false, Introspect::Full);
            for sighting in self.sightings {
                let depth = tenancy::introspect(self.tenancy.as_ref());
                if depth < told_of {
                    let hidden = if depth == Introspect::None {
                        "stacks"
                    } else {
                        "processes"
                    };
                    let lacks = vec![format!(
                        "its {hidden} are hidden, since its tenant's quota has introspect = {depth}"
                    )];
                    encoder.encode(Item::Findings(Findings { linux: None, lacks }), &mut bytes);
                    told_of = depth;
                }
                if !findings_sent && let Some(findings) = self.inspector.findings() {
                    encoder.encode(Item::Findings(findings.clone()), &mut bytes);
                    findings_sent = true;
                }
                encoder.encode(Item::Sighting(sighting), &mut bytes);
                if profiler.write_all(&bytes).is_err() {
                    break;
                }
                bytes.clear();
            }
            let _ = profiler.shutdown(Shutdown::Both);
        });
        drop(self.inspector);
        crate::heap::trim();
    }
}
