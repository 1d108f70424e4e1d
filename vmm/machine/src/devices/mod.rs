//! The machine's devices, and the routing of port and memory accesses to them.

pub(crate) mod chipset;
pub(crate) mod pci;
pub(crate) mod platform;
pub(crate) mod serial;
pub(crate) mod virtio;

use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use crate::ending::Exit;
use crate::error::Result;
use crate::sync::lock;
use pci::PciBus;
use platform::Platform;
use serial::Serial;

/// What a read finds where nothing answers.
const FLOATING_BUS: u8 = 0xff;

pub(crate) struct Bus {
    pub(crate) serial: Arc<Serial>,
    pub(crate) platform: Mutex<Platform>,
    pub(crate) pci: Mutex<PciBus>,
}

/// The devices' registers. Their queues are in the guest's RAM.
#[derive(Serialize, Deserialize)]
pub(crate) struct BusState {
    #[serde(with = "serial::State")]
    serial: vm_superio::serial::SerialState,
    fw_cfg_item: u64,
    pci: pci::State,
}

impl Bus {
    pub(crate) fn save(&self) -> BusState {
        BusState {
            serial: self.serial.save(),
            fw_cfg_item: lock(&self.platform).item,
            pci: lock(&self.pci).save(),
        }
    }

    /// The interrupt controllers must have been restored already.
    pub(crate) fn restore(&self, state: &BusState) -> Result<()> {
        self.serial.restore(&state.serial)?;
        lock(&self.platform).item = state.fw_cfg_item;
        lock(&self.pci).restore(&state.pci)
    }

    pub(crate) fn read_port(&self, port: u16, data: &mut [u8]) {
        data.fill(FLOATING_BUS);
        match port {
            serial::FIRST_PORT..=serial::LAST_PORT => data.fill_with(|| self.serial.read(port)),
            pci::ADDRESS_PORT..=pci::LAST_PORT => lock(&self.pci).read_port(port, data),
            _ => lock(&self.platform).read(port, data),
        }
    }

    /// Returns how the machine ends, if the write ends it.
    pub(crate) fn write_port(&self, port: u16, data: &[u8]) -> Option<Exit> {
        match port {
            serial::FIRST_PORT..=serial::LAST_PORT => self.serial.write(port, data),
            pci::ADDRESS_PORT..=pci::LAST_PORT => lock(&self.pci).write_port(port, data),
            _ => return lock(&self.platform).write(port, data),
        }
        None
    }

    pub(crate) fn read_memory(&self, address: u64, data: &mut [u8]) {
        data.fill(FLOATING_BUS);
        lock(&self.pci).read_memory(address, data);
    }

    pub(crate) fn write_memory(&self, address: u64, data: &[u8]) {
        lock(&self.pci).write_memory(address, data);
    }
}

/// Copies what `registers` has at `offset`, and leaves the rest of `data` alone.
fn read_at(registers: &[u8], offset: u64, data: &mut [u8]) {
    for (byte, register) in data.iter_mut().zip(registers.iter().skip(offset as usize)) {
        *byte = *register;
    }
}

/// The low bytes of an access as a number.
fn little_endian(data: &[u8]) -> u32 {
    let mut bytes = [0; 4];
    read_at(data, 0, &mut bytes);
    u32::from_le_bytes(bytes)
}
