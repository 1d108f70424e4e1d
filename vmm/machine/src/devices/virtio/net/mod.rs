//! A network card (virtio 1.2, section 5.1).

mod filter;
mod openings;
mod tap;
mod user;

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use event_manager::{EventOps, EventSet, Events, MutEventSubscriber};
use tallyvm_virtio::{ActiveQueue, Device, doorbell};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::{
    VIRTIO_NET_F_CSUM, VIRTIO_NET_F_HOST_TSO4, VIRTIO_NET_F_HOST_TSO6, VIRTIO_NET_F_MAC,
    VIRTIO_NET_F_MTU,
};
use vmm_sys_util::eventfd::EventFd;

use super::TrafficCounter;
use crate::error::{Context, Result};
use crate::memory::Memory;
pub(crate) use tap::Link;
pub use tap::{Mac, Tap};
pub use user::UserNet;

/// `struct virtio_net_hdr_v1`, which a tap reads and writes too, but for its last field.
const HEADER: usize = 12;
const BUFFER_COUNT: usize = 10;
/// A segment that the host is to cut up, with its Ethernet and VLAN headers.
const LONGEST_PACKET: usize = HEADER + 18 + (64 << 10);

/// Carries packets that start with the [`HEADER`]. It never blocks.
trait Cable: Send {
    /// Whether it would take a packet now.
    fn has_room(&mut self) -> bool;

    /// Returns whether the packet is on its way.
    fn send(&mut self, packet: &mut [u8]) -> bool;

    fn receive(&mut self, packet: &mut [u8]) -> Option<usize>;

    /// When those may have something new to say.
    fn wakes_on(&self) -> Vec<(RawFd, EventSet)>;
}

impl Cable for Arc<File> {
    fn has_room(&mut self) -> bool {
        true
    }

    fn send(&mut self, packet: &mut [u8]) -> bool {
        self.write(packet).is_ok()
    }

    fn receive(&mut self, packet: &mut [u8]) -> Option<usize> {
        self.read(packet).ok().filter(|&length| length >= HEADER)
    }

    fn wakes_on(&self) -> Vec<(RawFd, EventSet)> {
        vec![(self.as_raw_fd(), EventSet::IN)]
    }
}

pub(crate) struct Net {
    pub(crate) tap: Tap,
    pub(crate) traffic: Arc<TrafficCounter>,
    cable: Box<dyn Cable>,
    config: Vec<u8>,
    memory: Memory,
    doorbells: [EventFd; 2],
    /// The guest's for receiving, then for sending.
    queues: Option<[ActiveQueue; 2]>,
    packet: Vec<u8>,
}

impl Net {
    pub(crate) fn new(tap: Tap, memory: Memory) -> Result<Self> {
        let mut config = tap.mac.0.to_vec();
        let cable: Box<dyn Cable> = match &tap.link {
            Link::Tap(file) => Box::new(file.clone()),
            Link::User(network) => {
                // The link's status and the number of queues come first, and are not offered.
                config.extend([0, 0, UserNet::MTU].map(u16::to_le_bytes).as_flattened());
                Box::new(user::Stream::new(network.clone()).context("set up a network's socket")?)
            }
        };
        Ok(Self {
            doorbells: [
                doorbell().context("create a doorbell")?,
                doorbell().context("create a doorbell")?,
            ],
            traffic: Arc::default(),
            queues: None,
            packet: vec![0; LONGEST_PACKET],
            tap,
            cable,
            config,
            memory,
        })
    }

    /// A packet that is malformed or does not fit is dropped, as on a cable.
    pub(crate) fn pump(&mut self) {
        let Self {
            queues: Some([receive, transmit]),
            cable,
            memory,
            packet,
            traffic,
            ..
        } = self
        else {
            return;
        };
        let mut has_room = cable.has_room();
        transmit.serve(memory, |chain| {
            has_room.then_some(())?;
            let sent = || {
                let mut reader = chain.reader(memory).ok()?;
                let packet = packet.get_mut(..reader.available_bytes())?;
                let length = packet.len().checked_sub(HEADER)?;
                (reader.read_exact(packet).is_ok() && cable.send(packet)).then_some(length)
            };
            traffic.from_guest.add(sent());
            has_room = cable.has_room();
            Some(0)
        });
        receive.serve(memory, |chain| {
            let length = cable.receive(packet)?;
            packet[BUFFER_COUNT..HEADER].copy_from_slice(&1u16.to_le_bytes());
            let mut writer = chain.writer(memory).ok();
            let is_written = writer
                .as_mut()
                .is_some_and(|writer| writer.write_all(&packet[..length]).is_ok());
            traffic.to_guest.add(is_written.then_some(length - HEADER));
            Some(if is_written { length } else { 0 })
        });
    }
}

impl Device for Net {
    fn id(&self) -> u32 {
        VIRTIO_ID_NET
    }

    fn features(&self) -> u64 {
        let bits: &[u32] = match self.tap.link {
            Link::Tap(_) => &[
                VIRTIO_NET_F_MAC,
                VIRTIO_NET_F_CSUM,
                VIRTIO_NET_F_HOST_TSO4,
                VIRTIO_NET_F_HOST_TSO6,
            ],
            Link::User(_) => &[VIRTIO_NET_F_MAC, VIRTIO_NET_F_MTU],
        };
        bits.iter().map(|bit| 1 << bit).sum()
    }

    fn queue_count(&self) -> u16 {
        2
    }

    fn config(&self) -> &[u8] {
        &self.config
    }

    fn activate(&mut self, _features: u64, queues: Vec<ActiveQueue>) -> std::io::Result<()> {
        self.queues = queues.try_into().ok();
        self.notify(0);
        Ok(())
    }

    fn doorbell(&self, queue: u16) -> Option<&EventFd> {
        self.doorbells.get(usize::from(queue))
    }

    fn reset(&mut self) {
        self.queues = None;
    }
}

impl MutEventSubscriber for Net {
    fn init(&mut self, ops: &mut EventOps) {
        // Edges are enough: when the queues are what holds us up, the guest rings. And an eventfd
        // has an edge for each write, so it need not be read.
        let doorbells = (self.doorbells.iter()).map(|bell| (bell.as_raw_fd(), EventSet::IN));
        for (fd, changes) in doorbells.chain(self.cable.wakes_on()) {
            ops.add(Events::new_raw(fd, changes | EventSet::EDGE_TRIGGERED))
                .expect("a new epoll instance takes a tap, a socket, a timer and an eventfd");
        }
    }

    fn process(&mut self, _events: Events, _ops: &mut EventOps) {
        self.pump();
    }
}
