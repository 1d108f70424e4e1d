//! The virtio-fs device: hands each request in its queues to virtiofsd's FUSE server.
//!
//! virtiofsd has a device too, but with it no request for an unnamed file reaches a file system.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{io, process};

use vhost::vhost_user::{VhostUserProtocolFeatures, VhostUserVirtioFeatures};
use vhost_user_backend::bitmap::BitmapMmapRegion;
use vhost_user_backend::{VhostUserBackend, VringMutex, VringT};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use virtio_queue::{DescriptorChain, QueueT};
use virtiofsd::descriptor_utils::{Reader, Writer};
use virtiofsd::filesystem::FileSystem;
use virtiofsd::fuse::Opcode;
use virtiofsd::server::Server;
use vm_memory::{
    Address, Bytes, GuestAddressSpace, GuestMemoryAtomic, GuestMemoryLoadGuard, GuestMemoryMmap,
};
use vmm_sys_util::epoll::EventSet;
use vmm_sys_util::event::{
    EventConsumer, EventFlag, EventNotifier, new_event_consumer_and_notifier,
};

type Ram = GuestMemoryMmap<BitmapMmapRegion>;
type Chain = DescriptorChain<GuestMemoryLoadGuard<Ram>>;
pub(crate) type Memory = GuestMemoryAtomic<Ram>;

/// One of high priority, and one for requests.
const QUEUES: usize = 2;
const LARGEST_QUEUE: usize = 1 << 15;
/// In `struct fuse_in_header`.
const OPCODE_AT: u64 = 4;

pub(crate) struct Backend<F: FileSystem + Sync> {
    server: Server<F>,
    memory: Mutex<Memory>,
}

impl<F: FileSystem + Sync> Backend<F> {
    pub(crate) fn new(files: F, memory: Memory) -> Self {
        Self {
            server: Server::new(files),
            memory: Mutex::new(memory),
        }
    }

    fn memory(&self) -> MutexGuard<'_, Memory> {
        self.memory.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the length of the reply, or `None` if the request is malformed.
    fn answer(&self, ram: &Ram, chain: Chain) -> Option<u32> {
        // The two have the same arguments and the same reply. O_TMPFILE tells them apart.
        let opcode = chain.clone().next()?.addr().checked_add(OPCODE_AT)?;
        if ram.read_obj::<u32>(opcode).ok()? == Opcode::TmpFile as u32 {
            ram.write_obj(Opcode::Create as u32, opcode).ok()?;
        }
        let reader = Reader::new(ram, chain.clone()).ok()?;
        let writer = Writer::new(ram, chain).ok()?;
        let length = self.server.handle_message::<()>(reader, writer, None);
        length.ok()?.try_into().ok()
    }

    /// No thread pool: handing a request over costs more than serving it from the page cache.
    fn serve(&self, ring: &VringMutex<Memory>) -> Option<()> {
        let (ram, mut ring) = (self.memory().memory(), ring.get_mut());
        loop {
            ring.disable_notification().ok()?;
            while let Some(chain) = ring.get_queue_mut().pop_descriptor_chain(ram.clone()) {
                ring.add_used(chain.head_index(), self.answer(&ram, chain)?)
                    .ok()?;
                if ring.needs_notification().ok()? {
                    ring.signal_used_queue().ok()?;
                }
            }
            if !ring.enable_notification().ok()? {
                return Some(());
            }
        }
    }
}

impl<F: FileSystem + Send + Sync> VhostUserBackend for Backend<F> {
    type Bitmap = BitmapMmapRegion;
    type Vring = VringMutex<Memory>;

    fn num_queues(&self) -> usize {
        QUEUES
    }

    fn max_queue_size(&self) -> usize {
        LARGEST_QUEUE
    }

    fn features(&self) -> u64 {
        1 << VIRTIO_F_VERSION_1
            | 1 << VIRTIO_RING_F_INDIRECT_DESC
            | 1 << VIRTIO_RING_F_EVENT_IDX
            | VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits()
    }

    fn protocol_features(&self) -> VhostUserProtocolFeatures {
        VhostUserProtocolFeatures::MQ
            | VhostUserProtocolFeatures::REPLY_ACK
            | VhostUserProtocolFeatures::CONFIGURE_MEM_SLOTS
            | VhostUserProtocolFeatures::RESET_DEVICE
    }

    fn reset_device(&self) {
        self.server.destroy();
    }

    /// Each queue is told too.
    fn set_event_idx(&self, _is_enabled: bool) {}

    fn update_memory(&self, memory: Memory) -> io::Result<()> {
        *self.memory() = memory;
        Ok(())
    }

    fn exit_event(&self, _thread: usize) -> Option<(EventConsumer, EventNotifier)> {
        new_event_consumer_and_notifier(EventFlag::NONBLOCK).ok()
    }

    fn handle_event(
        &self,
        queue: u16,
        _events: EventSet,
        rings: &[Self::Vring],
        _thread: usize,
    ) -> io::Result<()> {
        match rings
            .get(usize::from(queue))
            .and_then(|ring| self.serve(ring))
        {
            Some(()) => Ok(()),
            // The guest has broken the protocol. The VMM sees us go, and says so.
            None => process::exit(1),
        }
    }
}
