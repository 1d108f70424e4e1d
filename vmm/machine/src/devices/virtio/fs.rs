//! virtio-fs. The queues are served by a file server in another process, over vhost-user.

use std::os::unix::net::UnixStream;

use vhost::vhost_user::message::VhostUserVirtioFeatures;
use vhost::vhost_user::{Frontend, VhostUserFrontend, VhostUserProtocolFeatures};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use virtio_queue::QueueT;
use vm_memory::{GuestAddress, GuestMemoryBackend};
use vmm_sys_util::eventfd::EventFd;

use super::{ActiveQueue, Device};
use crate::error::{Context, Error, Result};
use crate::memory::Memory;

const TAG_SIZE: usize = 36;
const REQUEST_QUEUES: u32 = 1;
/// The high-priority queue comes first.
const QUEUES: u16 = 1 + REQUEST_QUEUES as u16;
const RING_FEATURES: u64 = 1 << VIRTIO_RING_F_EVENT_IDX | 1 << VIRTIO_RING_F_INDIRECT_DESC;
const HAS_PROTOCOL_FEATURES: u64 = VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();

pub(crate) struct FileSystem {
    server: Frontend,
    server_features: u64,
    memory: Memory,
    config: Vec<u8>,
    doorbells: Vec<EventFd>,
}

impl FileSystem {
    pub(crate) fn new(tag: &str, server: UnixStream, memory: Memory) -> Result<Self> {
        Error::check_range(
            "bytes in a share's tag",
            tag.len() as u64,
            1..=TAG_SIZE as u64,
        )?;
        let mut config = tag.as_bytes().to_vec();
        config.resize(TAG_SIZE, 0);
        config.extend(REQUEST_QUEUES.to_le_bytes());

        let mut server = Frontend::from_stream(server, QUEUES.into());

        Ok(Self {
            server_features: greet(&mut server, &memory).to("reach the file server")?,
            doorbells: (0..QUEUES)
                .map(|_| super::doorbell())
                .collect::<Result<_>>()?,
            server,
            memory,
            config,
        })
    }

    fn start_queue(&mut self, index: usize, queue: &ActiveQueue) -> Result<()> {
        let ring = &queue.ring;
        let host_address = |address| {
            let pointer = self.memory.get_host_address(GuestAddress(address));
            pointer.map(|pointer| pointer as u64).to("find a queue")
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
        start().to("hand a queue to the file server")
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

    fn activate(&mut self, features: u64, queues: Vec<ActiveQueue>) -> Result<()> {
        let features = features | HAS_PROTOCOL_FEATURES;
        self.server
            .set_features(features)
            .to("agree features with the file server")?;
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
