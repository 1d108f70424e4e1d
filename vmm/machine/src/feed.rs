//! Sends a profiler the snapshots that it asks the vCPUs for.
//!
//! A vCPU never waits for a profiler: what does not fit the queue is dropped. One that dies or
//! hangs up is detached. Snapshots go in batches, since waking the threads that pass one on costs
//! twice as much as taking it.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::Duration;

use vm_memory::GuestMemoryMmap;
use vpmu_guest::feed::{Encoder, Item, Sighting};
use vpmu_guest::{Findings, Inspector, Observer, Snapshot};
use vpmu_lease::Introspect;

use crate::devices::lock;
use crate::error::Result;
use crate::tenancy::{self, Tenancy};
use crate::vcpu::orders::{Mailbox, Order};

const QUEUED_PER_VCPU: usize = 96;
/// A batch is sent after this time, or when a vCPU has added so many to it.
const BATCH_TIME: Duration = Duration::from_millis(50);
const BATCH_PER_VCPU: usize = 32;
/// A larger one goes in pieces.
const BATCH_BYTES: usize = 64 << 10;

/// What a machine's feeds share.
#[derive(Default)]
pub(crate) struct Feeds {
    /// It holds some megabytes, which go with its last user.
    inspector: Mutex<Weak<Inspector>>,
    /// It learns nothing itself, but keeps its siblings from repeating a search that has failed.
    eldest: Mutex<Inspector>,
    opened: AtomicU64,
}

impl Feeds {
    pub(crate) fn inspector(&self) -> Arc<Inspector> {
        let mut shared = lock(&self.inspector);
        let inspector =
            (shared.upgrade()).unwrap_or_else(|| Arc::new(lock(&self.eldest).sibling()));
        *shared = Arc::downgrade(&inspector);
        inspector
    }

    /// After a reboot the kernel is elsewhere.
    pub(crate) fn forget_guest(&self) {
        *lock(&self.eldest) = Inspector::default();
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
        let (hurry, hurried) = mpsc::sync_channel(1);
        let attachment = Attachment {
            id: self.opened.fetch_add(1, Ordering::Relaxed),
            vcpus: vcpus.to_vec(),
        };
        for (vcpu, mailbox) in (0..).zip(vcpus) {
            let outlet = Outlet {
                feed: attachment.id,
                inspector: inspector.clone(),
                queue: queue.clone(),
                hurry: hurry.clone(),
                offered: 0,
                since: 0,
                vcpu,
            };
            mailbox.ask(|reply| Order::Attach(outlet, reply))?;
        }
        Ok(Feed {
            attachment,
            inspector,
            sightings,
            hurried,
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
    hurry: SyncSender<()>,
    offered: usize,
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
        self.offered = (self.offered + 1) % BATCH_PER_VCPU;
        if self.offered == 0 {
            let _ = self.hurry.try_send(());
        }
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
    hurried: Receiver<()>,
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

            let mut outbox = Outbox::new(&self.inspector, self.tenancy.as_ref());
            let mut next = self.sightings.recv().ok();
            while let Some(sighting) = next {
                outbox.add(sighting);
                next = self.sightings.try_recv().ok();
                if next.is_none() || outbox.bytes.len() >= BATCH_BYTES {
                    if profiler.write_all(&outbox.bytes).is_err() {
                        break;
                    }
                    outbox.bytes.clear();
                }
                if next.is_none() {
                    let _ = self.hurried.recv_timeout(BATCH_TIME);
                    next = self.sightings.recv().ok();
                }
            }
            let _ = profiler.shutdown(Shutdown::Both);
        });
        drop((self.sightings, self.inspector));
        crate::heap::trim();
    }
}

/// Encodes snapshots, each after what a profiler must know to read it.
struct Outbox<'a> {
    inspector: &'a Inspector,
    tenancy: Option<&'a Tenancy>,
    encoder: Encoder,
    bytes: Vec<u8>,
    has_sent_findings: bool,
    told_of: Introspect,
}

impl<'a> Outbox<'a> {
    fn new(inspector: &'a Inspector, tenancy: Option<&'a Tenancy>) -> Self {
        Self {
            encoder: Encoder::default(),
            bytes: Vec::new(),
            has_sent_findings: false,
            told_of: Introspect::Full,
            inspector,
            tenancy,
        }
    }

    fn add(&mut self, sighting: Sighting) {
        let mut encode = |item| self.encoder.encode(item, &mut self.bytes);
        let depth = tenancy::introspect(self.tenancy);
        if depth < self.told_of {
            let hidden = match depth {
                Introspect::None => "stacks",
                _ => "processes",
            };
            let lacks = vec![format!(
                "its {hidden} are hidden, since its tenant's quota has introspect = {depth}"
            )];
            encode(Item::Findings(Findings { linux: None, lacks }));
            self.told_of = depth;
        }
        if !self.has_sent_findings
            && let Some(findings) = self.inspector.findings()
        {
            encode(Item::Findings(findings.clone()));
            self.has_sent_findings = true;
        }
        encode(Item::Sighting(sighting));
    }
}
