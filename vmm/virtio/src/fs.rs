//! virtio-fs. The queues are served by a file server in another process, over vhost-user.

use std::io;
use std::os::unix::net::UnixStream;

use vhost::vhost_user::message::VhostUserVirtioFeatures;
use vhost::vhost_user::{Frontend, VhostUserFrontend, VhostUserProtocolFeatures};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use virtio_queue::QueueT;
use vm_memory::{GuestAddress, GuestMemoryBackend};
use vmm_sys_util::eventfd::EventFd;

use crate::{ActiveQueue, Device, Memory};

const REQUEST_QUEUES: u32 = 1;
/// The high-priority queue comes first.
const QUEUES: u16 = 1 + REQUEST_QUEUES as u16;
const RING_FEATURES: u64 = 1 << VIRTIO_RING_F_EVENT_IDX | 1 << VIRTIO_RING_F_INDIRECT_DESC;
const HAS_PROTOCOL_FEATURES: u64 = VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();

/// A shared folder.
pub struct FileSystem {
    server: Frontend,
    server_features: u64,
    memory: Memory,
    config: Vec<u8>,
    doorbells: Vec<EventFd>,
}

impl FileSystem {
    /// The most bytes in a tag.
    pub const TAG_SIZE: usize = 36;

    /// The folder that `server` serves, which the guest mounts by its `tag`.
    pub fn new(tag: &str, server: UnixStream, memory: Memory) -> io::Result<Self> {
        if tag.len() > Self::TAG_SIZE {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let mut config = tag.as_bytes().to_vec();
        config.resize(Self::TAG_SIZE, 0);
        config.extend(REQUEST_QUEUES.to_le_bytes());

        let mut server = Frontend::from_stream(server, QUEUES.into());

        Ok(Self {
            server_features: greet(&mut server, &memory).map_err(io::Error::other)?,
            doorbells: (0..QUEUES)
                .map(|_| crate::doorbell())
                .collect::<io::Result<_>>()?,
            server,
            memory,
            config,
        })
    }

    fn start_queue(&mut self, index: usize, queue: &ActiveQueue) -> io::Result<()> {
        let ring = &queue.ring;
        let host_address = |address| {
            let pointer = self.memory.get_host_address(GuestAddress(address));
            pointer
                .map(|pointer| pointer as u64)
                .map_err(io::Error::other)
        };
        let addresses = VringConfigData {
            queue_max_size: ring.max_size(),
            queue_size: ring.size(),
            flags: 0,
            desc_table_addr: host_address(ring.desc_table())?,
            used_ring_addr: host_address(ring.used_ring())?,
            avail_ring_addr: host_address(ring.avail_ring())?,
            log_addr: None,
        };
        let mut start = || {
            self.server.set_vring_num(index, ring.size())?;
            self.server.set_vring_addr(index, &addresses)?;
            self.server.set_vring_base(index, 0)?;
            if let Some(interrupt) = &queue.interrupt {
                self.server.set_vring_call(index, interrupt)?;
            }
            self.server.set_vring_kick(index, &self.doorbells[index])?;
            self.server.set_vring_enable(index, true)
        };
        start().map_err(io::Error::other)
    }
}

/// Shares the guest's memory with the server, and returns the server's features.
fn greet(server: &mut Frontend, memory: &Memory) -> vhost::Result<u64> {
    server.set_owner()?;
    let features = server.get_features()?;
    server.get_protocol_features()?;
    server.set_protocol_features(VhostUserProtocolFeatures::empty())?;
    let regions = memory
        .iter()
        .map(VhostUserMemoryRegionInfo::from_guest_region);
    server.set_mem_table(&regions.collect::<vhost::Result<Vec<_>>>()?)?;
    Ok(features)
}

impl Device for FileSystem {
    fn id(&self) -> u32 {
        VIRTIO_ID_FS
    }

    fn features(&self) -> u64 {
        self.server_features & RING_FEATURES
    }

    fn queue_count(&self) -> u16 {
        QUEUES
    }

    fn config(&self) -> &[u8] {
        &self.config
    }

    fn activate(&mut self, features: u64, queues: Vec<ActiveQueue>) -> io::Result<()> {
        let features = features | HAS_PROTOCOL_FEATURES;
        self.server
            .set_features(features)
            .map_err(io::Error::other)?;
        (0..)
            .zip(&queues)
            .try_for_each(|(index, queue)| self.start_queue(index, queue))
    }

    fn doorbell(&self, queue: u16) -> Option<&EventFd> {
        self.doorbells.get(usize::from(queue))
    }

    fn reset(&mut self) {
        for index in 0..self.doorbells.len() {
            // Asking stops the queue. A server that does not answer has stopped for good.
            let _ = self.server.get_vring_base(index);
        }
    }
}
