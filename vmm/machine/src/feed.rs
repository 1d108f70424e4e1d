//! Sends a profiler the samples that it asks the vCPUs for.
//!
//! A vCPU never waits for a profiler: what does not fit the queue is dropped. One that dies or
//! hangs up is detached. Samples go in batches, since waking the threads that pass one on costs
//! twice as much as taking it.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use vm_memory::GuestMemoryMmap;
use vpmu_guest::feed::{Encoder, Item, TimedSample};
use vpmu_guest::{Findings, Inspector};
use vpmu_kvm::VmPmu;
use vpmu_lease::Introspect;

use crate::error::Result;
use crate::requests::{Mailbox, VcpuRequest};
use crate::sampling::Outlet;

const QUEUED_PER_VCPU: usize = 96;
/// A batch is sent after this time at the latest.
const BATCH_TIME: Duration = Duration::from_millis(50);
/// A larger one goes in pieces.
const BATCH_BYTES: usize = 64 << 10;

/// Opens a machine's feeds.
#[derive(Default)]
pub(crate) struct Feeds {
    opened: AtomicU64,
}

impl Feeds {
    pub(crate) fn open(
        &self,
        vcpus: &[Mailbox],
        memory: &GuestMemoryMmap,
        pmu: Arc<VmPmu>,
    ) -> Result<Feed> {
        let inspector = pmu.inspector();
        // Here, rather than on a vCPU at its first sample.
        if pmu.introspect() > Introspect::None {
            inspector.learn(memory, &vcpus[0].ask(VcpuRequest::ReadState)?);
        }

        let (queue, samples) = mpsc::sync_channel(QUEUED_PER_VCPU * vcpus.len());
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
            mailbox.ask(|reply| VcpuRequest::Attach(outlet, reply))?;
        }
        Ok(Feed {
            attachment,
            inspector,
            samples,
            hurried,
            pmu,
        })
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
            let _ = vcpu.ask(|reply| VcpuRequest::Detach(self.id, reply));
        }
    }
}

/// While this lives, each vCPU answers [`vpmu_base::SAMPLE_SIGNAL`] with a sample.
pub struct Feed {
    attachment: Attachment,
    inspector: Arc<Inspector>,
    samples: Receiver<TimedSample>,
    hurried: Receiver<()>,
    pmu: Arc<VmPmu>,
}

impl Feed {
    /// Sends the samples, until the profiler shuts its side down or the machine ends.
    pub fn serve(self, mut profiler: &UnixStream) {
        thread::scope(|scope| {
            let attachment = self.attachment;
            let _ = thread::Builder::new().spawn_scoped(scope, move || {
                let _ = profiler.read(&mut [0]);
                drop(attachment);
            });

            let mut outbox = Outbox::new(&self.inspector, &self.pmu);
            let mut next = self.samples.recv().ok();
            while let Some(sample) = next {
                outbox.add(sample);
                next = self.samples.try_recv().ok();
                if next.is_none() || outbox.bytes.len() >= BATCH_BYTES {
                    if profiler.write_all(&outbox.bytes).is_err() {
                        break;
                    }
                    outbox.bytes.clear();
                }
                if next.is_none() {
                    let _ = self.hurried.recv_timeout(BATCH_TIME);
                    next = self.samples.recv().ok();
                }
            }
            let _ = profiler.shutdown(Shutdown::Both);
        });
        drop((self.samples, self.inspector));
        crate::heap::trim();
    }
}

/// Encodes samples, each after what a profiler must know to read it.
struct Outbox<'a> {
    inspector: &'a Inspector,
    pmu: &'a VmPmu,
    encoder: Encoder,
    bytes: Vec<u8>,
    has_sent_findings: bool,
    told_of: Introspect,
}

impl<'a> Outbox<'a> {
    fn new(inspector: &'a Inspector, pmu: &'a VmPmu) -> Self {
        Self {
            encoder: Encoder::default(),
            bytes: Vec::new(),
            has_sent_findings: false,
            told_of: Introspect::Full,
            inspector,
            pmu,
        }
    }

    fn add(&mut self, sample: TimedSample) {
        let mut encode = |item| self.encoder.encode(item, &mut self.bytes);
        let depth = self.pmu.introspect();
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
        encode(Item::Sighting(sample));
    }
}
