//! Sends a profiler the samples that it asks the vCPUs for.
//!
//! A vCPU never waits for a profiler: what does not fit the queue is dropped. One that dies or
//! hangs up is detached. Samples go in batches, since waking the threads that pass one on costs
//! twice as much as taking it.

mod files;
mod outbox;
mod waits;

use std::io::Read;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use vm_memory::GuestMemoryMmap;
use vpmu_guest::Inspector;
use vpmu_guest::feed::Entry;
use vpmu_kvm::VmPmu;
use vpmu_lease::Introspect;

use crate::error::Result;
use crate::requests::{Mailbox, VcpuRequest};
use crate::sampling::Outlet;
use crate::sync::lock;
pub use files::GuestFiles;
use outbox::Outbox;
use waits::WaitWatch;

const QUEUED_PER_VCPU: usize = 96;
/// A batch is sent after this time at the latest.
const BATCH_TIME: Duration = Duration::from_millis(200);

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
            memory: memory.clone(),
            has_waits: false,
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
    memory: GuestMemoryMmap,
    has_waits: bool,
    samples: Receiver<Entry>,
    hurried: Receiver<()>,
    pmu: Arc<VmPmu>,
}

impl Feed {
    /// Also sends where the guest's threads are off the CPU.
    pub fn with_waits(self) -> Self {
        Self {
            has_waits: true,
            ..self
        }
    }

    /// Sends the samples, until the profiler shuts its side down or the machine ends.
    pub fn serve(self, mut profiler: &UnixStream) {
        let outbox = Mutex::new(Outbox::new(&self.inspector, &self.pmu, profiler));
        let (attachment, memory) = (self.attachment, self.memory);
        let watch = self.has_waits.then(|| WaitWatch {
            vcpu: attachment.vcpus[0].clone(),
            inspector: &self.inspector,
            pmu: &self.pmu,
            memory: &memory,
            outbox: &outbox,
        });
        thread::scope(|scope| {
            let _ = thread::Builder::new().spawn_scoped(scope, move || {
                let _ = profiler.read(&mut [0]);
                drop(attachment);
            });
            let (go_on, ended) = mpsc::channel();
            let watcher = watch.map(|watch| {
                // Recorders leave a thread of this name out of the hypervisor's share.
                let thread = thread::Builder::new().name("profiler".into());
                thread.spawn_scoped(scope, move || watch.run(&ended))
            });

            while let Ok(first) = self.samples.recv() {
                let mut outbox = lock(&outbox);
                let mut batch = [first].into_iter().chain(self.samples.try_iter());
                if (batch
                    .try_for_each(|entry| outbox.add(entry))
                    .and_then(|()| outbox.flush()))
                .is_err()
                {
                    break;
                }
                drop(outbox);
                let _ = self.hurried.recv_timeout(BATCH_TIME);
            }
            drop(go_on);
            drop(watcher.map(|watcher| watcher.map(|thread| thread.join())));
            let _ = profiler.shutdown(Shutdown::Both);
        });
        drop(outbox);
        drop((self.samples, self.inspector));
        crate::heap::trim();
    }
}
