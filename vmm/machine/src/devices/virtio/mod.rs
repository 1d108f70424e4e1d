//! Virtio 1.x devices, and what they have in common.

mod console;
mod fs;
mod transport;

use std::sync::Arc;

use virtio_queue::Queue;
use vmm_sys_util::eventfd::EventFd;

pub(crate) use console::Console;
pub(crate) use fs::FileSystem;
pub(crate) use transport::VirtioPci;

use crate::error::Result;

const QUEUE_SIZE: u16 = 256;

/// A queue that the driver has set up, and whose rings are known to lie in RAM.
pub(crate) struct ActiveQueue {
    ring: Queue,
    /// Raises the queue's interrupt, if the driver gave it one.
    interrupt: Option<Arc<EventFd>>,
}

/// A device, as its transport sees it.
pub(crate) trait Device: Send {
    /// Its virtio device ID.
    fn id(&self) -> u32;

    /// The features that it offers, beside VIRTIO_F_VERSION_1.
    fn features(&self) -> u64;

    fn queue_count(&self) -> u16;

    /// Its own configuration, which is constant.
    fn config(&self) -> &[u8];

    /// Starts work on all of its queues.
    fn activate(&mut self, features: u64, queues: Vec<ActiveQueue>) -> Result<()>;

    /// The driver has added to a queue.
    fn notify(&mut self, queue: u16);

    /// An eventfd that KVM may write in place of an exit to [`Self::notify`].
    fn doorbell(&self, _queue: u16) -> Option<&EventFd> {
        None
    }

    /// Lets go of the queues.
    fn reset(&mut self);
}
