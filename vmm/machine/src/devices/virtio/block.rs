//! A block device (virtio 1.2, section 5.2). Each has a thread, which does its
//! requests whole and in order.

use std::io::{self, Read, Write};
use std::sync::{Arc, Mutex};

use tallyvm_virtio::{ActiveQueue, Chain, Device, QUEUE_SIZE, ring};
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_RO, VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_SIZE_MAX,
    VIRTIO_BLK_ID_BYTES, VIRTIO_BLK_S_IOERR, VIRTIO_BLK_S_OK, VIRTIO_BLK_S_UNSUPP,
    VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_GET_ID, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT,
};
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use virtio_queue::{Reader, Writer};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EventFd};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::disk::SECTOR;
use super::{Disk, TrafficCounter};
use crate::ending::Ending;
use crate::error::{Context, Result};
use crate::memory::Memory;
use crate::sync::lock;

const CHUNK: usize = 128 << 10;
const LONGEST_SEGMENT: u32 = 64 << 10;
/// Descriptors may overlap, so RAM sets no limit. A reset or a snapshot waits for a ringful.
const LONGEST_REQUEST: u64 = LONGEST_SEGMENT as u64 * QUEUE_SIZE as u64;

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Request {
    kind: u32,
    reserved: u32,
    sector: u64,
}

pub(crate) struct Block {
    pub(crate) disk: Disk,
    pub(crate) traffic: Arc<TrafficCounter>,
    serial: Vec<u8>,
    config: Vec<u8>,
    memory: Memory,
    doorbell: Arc<EventFd>,
    queue: Option<ActiveQueue>,
    buffer: Vec<u8>,
    /// A driver that cannot flush counts on each write being durable.
    writes_through: bool,
    /// Linux reports lost writes once, and would let the next flush succeed without them.
    has_lost_writes: bool,
    has_complained: bool,
}

impl Block {
    pub(crate) fn new(disk: Disk, index: usize, memory: Memory) -> Result<Self> {
        let serial = disk.own_serial.clone().unwrap_or(format!("disk{index}"));
        let mut serial = serial.into_bytes();
        serial.resize(VIRTIO_BLK_ID_BYTES as usize, 0);
        // The header and the status take a descriptor each.
        let segments = u32::from(QUEUE_SIZE) - 2;
        Ok(Self {
            config: [
                (disk.size / SECTOR).as_bytes(),
                [LONGEST_SEGMENT, segments].as_bytes(),
            ]
            .concat(),
            doorbell: EventFd::new(EFD_CLOEXEC)
                .context("create a doorbell")?
                .into(),
            traffic: Arc::default(),
            queue: None,
            buffer: vec![0; CHUNK],
            writes_through: true,
            has_lost_writes: false,
            has_complained: false,
            disk,
            serial,
            memory,
        })
    }

    /// The disk's thread. After the machine's end, [`Device::notify`] ends it.
    pub(crate) fn work(block: &Mutex<Self>, ending: &Ending) {
        let doorbell = lock(block).doorbell.clone();
        while doorbell.read().is_ok() {
            let mut block = lock(block);
            // A snapshot that has ended the machine must find the disk as it left it.
            if ending.is_reached() {
                if let Err(error) = block.disk.backend.write_back() {
                    let path = block.disk.path.display();
                    log::warn!("the guest's last writes to {path} are lost: {error}");
                }
                return;
            }
            block.serve();
        }
    }

    /// Does the requests that are waiting.
    pub(crate) fn serve(&mut self) {
        if let Some(mut queue) = self.queue.take() {
            let memory = self.memory.clone();
            queue.serve(&memory, |chain| {
                Some(self.answer(chain, &memory).unwrap_or(0))
            });
            self.queue = Some(queue);
        }
    }

    pub(crate) fn flush(&mut self) -> io::Result<()> {
        if self.has_lost_writes {
            return Err(io::Error::other("earlier writes were lost"));
        }
        match self.disk.is_writable() {
            true => (self.disk.backend.sync()).inspect_err(|_| self.has_lost_writes = true),
            false => Ok(()),
        }
    }

    /// `None` if the chain has no place for a status.
    fn answer(&mut self, chain: Chain, memory: &Memory) -> Option<usize> {
        let mut reader = chain.clone().reader(memory).ok()?;
        let mut data = chain.writer(memory).ok()?;
        let mut status = data.split_at(data.available_bytes().checked_sub(1)?).ok()?;
        let outcome = self.handle(&mut reader, &mut data).unwrap_or_else(|error| {
            if !std::mem::replace(&mut self.has_complained, true) {
                let path = self.disk.path.display();
                log::warn!("the guest gets I/O errors from {path}, where the host says: {error}");
            }
            VIRTIO_BLK_S_IOERR
        });
        status.write_all(&[outcome as u8]).ok()?;
        Some(data.bytes_written() + 1)
    }

    /// The guest's mistakes are a status. An error is the host's.
    fn handle(&mut self, reader: &mut Reader, writer: &mut Writer) -> io::Result<u32> {
        let mut request = Request::new_zeroed();
        if reader.read_exact(request.as_mut_bytes()).is_err() {
            return Ok(VIRTIO_BLK_S_IOERR);
        }
        let traffic = self.traffic.clone();
        let (flow, length) = match request.kind {
            VIRTIO_BLK_T_IN => (&traffic.to_guest, writer.available_bytes()),
            VIRTIO_BLK_T_OUT => (&traffic.from_guest, reader.available_bytes()),
            VIRTIO_BLK_T_FLUSH => return self.flush().map(|()| VIRTIO_BLK_S_OK),
            VIRTIO_BLK_T_GET_ID => return writer.write(&self.serial).map(|_| VIRTIO_BLK_S_OK),
            _ => return Ok(VIRTIO_BLK_S_UNSUPP),
        };
        let outcome = self.transfer(&request, length as u64, reader, writer);
        flow.add(matches!(outcome, Ok(VIRTIO_BLK_S_OK)).then_some(length));
        outcome
    }

    fn transfer(
        &mut self,
        request: &Request,
        length: u64,
        reader: &mut Reader,
        writer: &mut Writer,
    ) -> io::Result<u32> {
        if request.kind == VIRTIO_BLK_T_OUT && !self.disk.is_writable() {
            return Ok(VIRTIO_BLK_S_IOERR);
        }
        let start = request.sector.saturating_mul(SECTOR);
        let end = start.saturating_add(length);
        if !length.is_multiple_of(SECTOR) || length > LONGEST_REQUEST || end > self.disk.size {
            return Ok(VIRTIO_BLK_S_IOERR);
        }
        for offset in (start..end).step_by(CHUNK) {
            let chunk = &mut self.buffer[..CHUNK.min((end - offset) as usize)];
            if request.kind == VIRTIO_BLK_T_IN {
                self.disk.backend.read_bytes(chunk, offset)?;
                writer.write_all(chunk)?;
            } else {
                reader.read_exact(chunk)?;
                self.disk.backend.write_bytes(chunk, offset)?;
            }
        }
        if request.kind == VIRTIO_BLK_T_OUT && self.writes_through {
            self.flush()?;
        }
        Ok(VIRTIO_BLK_S_OK)
    }
}

impl Device for Block {
    fn id(&self) -> u32 {
        VIRTIO_ID_BLOCK
    }

    fn features(&self) -> u64 {
        1 << VIRTIO_BLK_F_SIZE_MAX
            | 1 << VIRTIO_BLK_F_SEG_MAX
            | 1 << VIRTIO_BLK_F_FLUSH
            | u64::from(!self.disk.is_writable()) << VIRTIO_BLK_F_RO
    }

    fn queue_count(&self) -> u16 {
        1
    }

    fn config(&self) -> &[u8] {
        &self.config
    }

    fn activate(&mut self, features: u64, mut queues: Vec<ActiveQueue>) -> io::Result<()> {
        self.writes_through = features & 1 << VIRTIO_BLK_F_FLUSH == 0;
        self.queue = queues.pop();
        ring(&self.doorbell);
        Ok(())
    }

    fn doorbell(&self, _queue: u16) -> Option<&EventFd> {
        Some(&self.doorbell)
    }

    fn reset(&mut self) {
        self.queue = None;
    }
}
