//! A function's configuration space (PCI Local Bus 3.0, chapter 6), with at most one BAR.

use std::ops::Range;

use crate::devices::{little_endian, read_at};

const SIZE: usize = 256;

const VENDOR: usize = 0x00;
const DEVICE: usize = 0x02;
const COMMAND: usize = 0x04;
const STATUS: usize = 0x06;
const REVISION: usize = 0x08;
const CLASS: usize = 0x0a;
const BAR0: usize = 0x10;
const SUBSYSTEM_VENDOR: usize = 0x2c;
const SUBSYSTEM: usize = 0x2e;
const CAPABILITIES: usize = 0x34;
const HEADER_END: usize = 0x40;

const COMMAND_MEMORY: u16 = 1 << 1;
const COMMAND_BUS_MASTER: u16 = 1 << 2;
const COMMAND_NO_INTX: u16 = 1 << 10;
const STATUS_HAS_CAPABILITIES: u8 = 1 << 4;

#[derive(Clone, Copy)]
pub(crate) struct Identity {
    pub(crate) vendor: u16,
    pub(crate) device: u16,
    pub(crate) class: u16,
}

pub(crate) struct ConfigSpace {
    bytes: [u8; SIZE],
    writable: [u8; SIZE],
    bar_size: u32,
    /// Where the next capability goes, and the pointer that will lead to it.
    free: usize,
    last_link: usize,
}

impl ConfigSpace {
    pub(crate) fn new(identity: Identity) -> Self {
        let mut space = Self {
            bytes: [0; SIZE],
            writable: [0; SIZE],
            bar_size: 0,
            free: HEADER_END,
            last_link: CAPABILITIES,
        };
        for (offset, value) in [
            (VENDOR, identity.vendor),
            (DEVICE, identity.device),
            (REVISION, 1),
            (CLASS, identity.class),
            (SUBSYSTEM_VENDOR, identity.vendor),
            (SUBSYSTEM, identity.device),
        ] {
            space.set(offset, &value.to_le_bytes());
        }
        let command = COMMAND_MEMORY | COMMAND_BUS_MASTER | COMMAND_NO_INTX;
        space.allow_writes(COMMAND, &command.to_le_bytes());
        space
    }

    fn set(&mut self, offset: usize, bytes: &[u8]) {
        self.bytes[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    pub(crate) fn allow_writes(&mut self, offset: usize, mask: &[u8]) {
        self.writable[offset..][..mask.len()].copy_from_slice(mask);
    }

    /// Adds a 32-bit memory BAR, placed as firmware would have.
    pub(crate) fn add_bar(&mut self, address: u32, size: u32) {
        self.bar_size = size;
        self.set(BAR0, &address.to_le_bytes());
        self.allow_writes(BAR0, &size.wrapping_neg().to_le_bytes());
    }

    /// Returns the offset of `body`, which follows the capability's ID and link.
    pub(crate) fn add_capability(&mut self, id: u8, body: &[u8]) -> usize {
        let start = self.free;
        self.bytes[STATUS] |= STATUS_HAS_CAPABILITIES;
        self.bytes[self.last_link] = start as u8;
        self.bytes[start] = id;
        self.set(start + 2, body);
        self.last_link = start + 1;
        self.free = (start + 2 + body.len()).next_multiple_of(4);
        start + 2
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(crate) fn word(&self, offset: usize) -> u16 {
        little_endian(&self.bytes[offset..]) as u16
    }

    /// Where the BAR is, if the function answers there.
    pub(crate) fn bar(&self) -> Option<Range<u64>> {
        let start = u64::from(little_endian(&self.bytes[BAR0..]));
        (self.word(COMMAND) & COMMAND_MEMORY != 0).then(|| start..start + u64::from(self.bar_size))
    }

    pub(crate) fn read(&self, offset: u64, data: &mut [u8]) {
        read_at(&self.bytes, offset, data);
    }

    pub(crate) fn write(&mut self, offset: u64, data: &[u8]) {
        let registers = self
            .bytes
            .iter_mut()
            .zip(self.writable)
            .skip(offset as usize);
        for ((byte, writable), new) in registers.zip(data) {
            *byte = *byte & !writable | new & writable;
        }
    }
}
