//! What virtio 1.x devices have in common, and those that a session needs: its port and its shares.

mod console;
mod fs;

use std::io;
use std::sync::Arc;

use virtio_queue::{DescriptorChain, Queue, QueueOwnedT, QueueT};
use vm_memory::GuestMemoryMmap;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

pub use console::Console;
pub use fs::FileSystem;

/// The guest's RAM.
pub type Memory = Arc<GuestMemoryMmap>;

/// The most descriptors that a queue can have.
pub const QUEUE_SIZE: u16 = 256;

/// A queue that the driver has set up, and whose rings are known to lie in RAM.
pub struct ActiveQueue {
    /// The descriptor table and both rings.
    pub ring: Queue,
    /// Raises the queue's interrupt, if the driver gave it one.
    pub interrupt: Option<Arc<EventFd>>,
}

/// One request.
pub type Chain = DescriptorChain<Memory>;

impl ActiveQueue {
    /// Offers each waiting chain to `serve`, which returns how much it wrote to the chain,
    /// or `None` to leave it for later. At most one ringful, however fast the guest refills it.
    ///
    /// While a chain is left, the driver is spared the exit of announcing more.
    pub fn serve(&mut self, memory: &Memory, mut serve: impl FnMut(Chain) -> Option<usize>) {
        let _ = self.ring.enable_notification(&**memory);
        let mut served = false;
        for _ in 0..QUEUE_SIZE {
            let Some(chain) = self.ring.pop_descriptor_chain(memory.clone()) else {
                break;
            };
            let head = chain.head_index();
            let Some(written) = serve(chain) else {
                self.ring.go_to_previous_position();
                let _ = self.ring.disable_notification(&**memory);
                break;
            };
            served |= self.ring.add_used(&**memory, head, written as u32).is_ok();
        }
        if served {
            self.interrupt();
        }
    }

    /// Interrupts the guest.
    pub fn interrupt(&self) {
        self.interrupt.as_deref().inspect(|event| ring(event));
    }
}

/// An eventfd that never blocks.
pub fn doorbell() -> io::Result<EventFd> {
    EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK)
}

/// Wakes whoever waits for `event`.
pub fn ring(event: &EventFd) {
    // It fails only when it has been rung to the brim.
    let _ = event.write(1);
}

/// A device, as its transport sees it.
pub trait Device: Send {
    /// Its virtio device ID.
    fn id(&self) -> u32;

    /// The features that it offers, beside VIRTIO_F_VERSION_1.
    fn features(&self) -> u64;

    /// How many queues it has.
    fn queue_count(&self) -> u16;

    /// Its own configuration, which is constant.
    fn config(&self) -> &[u8];

    /// Starts work on all of its queues.
    fn activate(&mut self, features: u64, queues: Vec<ActiveQueue>) -> io::Result<()>;

    /// The driver has added to a queue.
    fn notify(&mut self, queue: u16) {
        self.doorbell(queue).inspect(|doorbell| ring(doorbell));
    }

    /// An eventfd that KVM may write in place of an exit to [`Self::notify`].
    fn doorbell(&self, _queue: u16) -> Option<&EventFd> {
        None
    }

    /// Lets go of the queues.
    fn reset(&mut self);
}

#[cfg(test)]
mod tests {
    use virtio_bindings::virtio_ring::VRING_USED_F_NO_NOTIFY;
    use vm_memory::{Bytes, GuestAddress};

    use super::*;

    #[test]
    fn a_driver_is_asked_to_announce_chains_unless_one_is_waiting() {
        const AVAILABLE: u32 = 0x1000;
        const USED: u32 = 0x2000;
        let memory = Arc::new(GuestMemoryMmap::from_ranges(&[(GuestAddress(0), 1 << 20)]).unwrap());
        let mut ring = Queue::new(QUEUE_SIZE).unwrap();
        ring.set_avail_ring_address(Some(AVAILABLE), None);
        ring.set_used_ring_address(Some(USED), None);
        ring.set_ready(true);
        let interrupt = None;
        let mut queue = ActiveQueue { ring, interrupt };
        let mut is_asked_after = |outcome| {
            queue.serve(&memory, |_| outcome);
            let flags: u16 = memory.read_obj(GuestAddress(USED.into())).unwrap();
            u32::from(flags) != VRING_USED_F_NO_NOTIFY
        };

        assert!(is_asked_after(None));
        let index = GuestAddress(u64::from(AVAILABLE) + 2);
        memory.write_obj(1u16, index).unwrap();
        assert!(!is_asked_after(None));
        assert!(is_asked_after(Some(0)));
    }
}
