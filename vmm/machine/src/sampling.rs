//! A vCPU's side of the profiler: answers each of its signals with a sample of the guest.

use std::sync::Arc;
use std::sync::mpsc::SyncSender;

use kvm_ioctls::VcpuFd;
use vm_memory::GuestMemoryMmap;
use vpmu_guest::feed::{Entry, TimedSample};
use vpmu_guest::{Details, GuestSample, Inspector, Observer};
use vpmu_kvm::{kick, read_vcpu_registers};
use vpmu_lease::Introspect;

use crate::error::Result;

/// A batch is sent early when a vCPU has added so many to it.
const BATCH_PER_VCPU: usize = 32;

/// One vCPU's end of a feed.
pub(crate) struct Outlet {
    pub(crate) feed: u64,
    pub(crate) vcpu: u16,
    pub(crate) inspector: Arc<Inspector>,
    pub(crate) queue: SyncSender<Entry>,
    pub(crate) hurry: SyncSender<()>,
    pub(crate) offered: usize,
    pub(crate) since: u64,
}

impl Outlet {
    fn offer(&mut self, (sample, details): (GuestSample, Details), until: u64) {
        let sample = TimedSample {
            vcpu: self.vcpu,
            since: std::mem::replace(&mut self.since, until),
            until,
            snapshot: sample,
        };
        let _ = self.queue.try_send(Entry::Sample(sample, details));
        self.offered = (self.offered + 1) % BATCH_PER_VCPU;
        if self.offered == 0 {
            let _ = self.hurry.try_send(());
        }
    }
}

#[derive(Default)]
pub(crate) struct GuestSampler {
    outlets: Vec<Outlet>,
    /// There while there are outlets.
    observer: Option<Observer>,
}

/// What to sample, and how much of it the tenant's quota lets the host have.
pub(crate) struct Subject<'a> {
    pub(crate) vcpu: &'a VcpuFd,
    pub(crate) memory: &'a GuestMemoryMmap,
    pub(crate) is_linux: bool,
    pub(crate) was_followed: bool,
    pub(crate) depth: Introspect,
}

impl GuestSampler {
    pub(crate) fn attach(&mut self, outlet: Outlet) {
        (self.observer).get_or_insert_with(|| Observer::new(outlet.inspector.clone()));
        self.outlets.push(outlet);
    }

    pub(crate) fn detach(&mut self, feed: u64) {
        self.outlets.retain(|outlet| outlet.feed != feed);
        self.observer.take_if(|_| self.outlets.is_empty());
    }

    pub(crate) fn answer(&mut self, subject: &Subject) -> Result<()> {
        let sample = (self.observer.as_mut()).map(|observer| subject.sample(observer));
        // Cleared after sampling, so that overflows which the sampling causes do not start another.
        kick::clear_sample_request();
        if let (Some(sample), Some((last, others))) =
            (sample.transpose()?, self.outlets.split_last_mut())
        {
            let now = vpmu_base::now();
            (others.iter_mut()).for_each(|outlet| outlet.offer(sample.clone(), now));
            last.offer(sample, now);
        }
        Ok(())
    }
}

impl Subject<'_> {
    fn sample(&self, observer: &mut Observer) -> Result<(GuestSample, Details)> {
        let (state, registers) = read_vcpu_registers(self.vcpu, self.memory)?;
        let nothing = GuestSample {
            in_kernel: state.in_kernel,
            ..GuestSample::default()
        };
        let (mut sample, details) = match self.depth {
            Introspect::Full => observer.sample_in_detail(self.memory, &state, Some(registers)),
            Introspect::Kernel if state.in_kernel => {
                let GuestSample { kernel, stack, .. } = observer.sample(self.memory, &state);
                // Linux's is the stack of the process that made the call.
                let stack = stack.filter(|_| !self.is_linux);
                (
                    GuestSample {
                        kernel,
                        stack,
                        ..nothing
                    },
                    Details::default(),
                )
            }
            Introspect::Kernel | Introspect::None => (nothing, Details::default()),
        };
        sample.was_followed = self.was_followed;
        Ok((sample, details))
    }
}
