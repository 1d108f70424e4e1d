//! One PCI bus: a host bridge in slot 0, and a virtio device in each later slot.

pub(super) mod config;
pub(super) mod msix;

use std::sync::{Arc, Mutex};

use kvm_ioctls::VmFd;
use serde::{Deserialize, Serialize};
use tallyvm_virtio::Device;

use super::virtio::{TransportState, VirtioPci};
use super::{little_endian, read_at};
use crate::error::{Result, SnapshotError};
use crate::memory::{Memory, PCI_ECAM};
use config::{ConfigSpace, Identity};
use msix::Router;

pub(super) const ADDRESS_PORT: u16 = 0xcf8;
const DATA_PORT: u16 = 0xcfc;
pub(super) const LAST_PORT: u16 = 0xcff;
const ADDRESS_ENABLE: u32 = 1 << 31;

/// The slots that are left beside the host bridge.
pub(crate) const MAX_DEVICES: u64 = 31;

/// Red Hat's generic host bridge, for which no guest has quirks.
const HOST_BRIDGE: Identity = Identity {
    vendor: 0x1b36,
    device: 0x0008,
    class: 0x0600,
};

/// A register in configuration space.
struct Place {
    /// The bus, device and function, in 8, 5 and 3 bits.
    function: u64,
    offset: u64,
}

impl Place {
    fn slot(&self) -> Option<usize> {
        self.function
            .is_multiple_of(8)
            .then_some(self.function as usize / 8)
    }

    fn in_ecam(address: u64) -> Option<Self> {
        PCI_ECAM.contains(&address).then(|| Self {
            function: (address - PCI_ECAM.start) >> 12,
            offset: address & 0xfff,
        })
    }
}

pub(crate) struct PciBus {
    bridge: ConfigSpace,
    devices: Vec<VirtioPci>,
    address: u32,
}

#[derive(Serialize, Deserialize)]
pub(super) struct State {
    devices: Vec<TransportState>,
    address: u32,
}

impl PciBus {
    pub(crate) fn new(
        devices: Vec<Arc<Mutex<dyn Device>>>,
        vm: &Arc<VmFd>,
        memory: &Memory,
    ) -> Result<Self> {
        let router = Router::new(vm.clone());
        let plug = |(index, device)| {
            VirtioPci::new(index, device, vm.clone(), memory.clone(), router.clone())
        };
        Ok(Self {
            bridge: ConfigSpace::new(HOST_BRIDGE),
            devices: (0..).zip(devices).map(plug).collect::<Result<_>>()?,
            address: 0,
        })
    }

    pub(super) fn save(&self) -> State {
        State {
            devices: self.devices.iter().map(VirtioPci::save).collect(),
            address: self.address,
        }
    }

    pub(super) fn restore(&mut self, state: &State) -> Result<()> {
        if state.devices.len() != self.devices.len() {
            return Err(SnapshotError::Inconsistent("devices").into());
        }
        self.address = state.address;
        let mut pairs = self.devices.iter_mut().zip(&state.devices);
        pairs.try_for_each(|(device, state)| device.restore(state))
    }

    fn addressed(&self, port: u16) -> Option<Place> {
        let byte = port.checked_sub(DATA_PORT)?;
        (self.address & ADDRESS_ENABLE != 0).then(|| Place {
            function: u64::from(self.address >> 8 & 0xffff),
            offset: u64::from(self.address & 0xfc) + u64::from(byte),
        })
    }

    pub(super) fn read_port(&mut self, port: u16, data: &mut [u8]) {
        if let Some(place) = self.addressed(port) {
            self.read_config(place, data);
        } else if port == ADDRESS_PORT {
            read_at(&self.address.to_le_bytes(), 0, data);
        }
    }

    pub(super) fn write_port(&mut self, port: u16, data: &[u8]) {
        if let Some(place) = self.addressed(port) {
            self.write_config(place, data);
        } else if port == ADDRESS_PORT && data.len() == 4 {
            self.address = little_endian(data);
        }
    }

    pub(super) fn read_memory(&mut self, address: u64, data: &mut [u8]) {
        if let Some(place) = Place::in_ecam(address) {
            self.read_config(place, data);
        } else if let Some((device, offset)) = self.bar_at(address) {
            device.read_bar(offset, data);
        }
    }

    pub(super) fn write_memory(&mut self, address: u64, data: &[u8]) {
        if let Some(place) = Place::in_ecam(address) {
            self.write_config(place, data);
        } else if let Some((device, offset)) = self.bar_at(address) {
            device.write_bar(offset, data);
        }
    }

    fn bar_at(&mut self, address: u64) -> Option<(&mut VirtioPci, u64)> {
        self.devices.iter_mut().find_map(|device| {
            let bar = device.config().bar().filter(|bar| bar.contains(&address))?;
            Some((device, address - bar.start))
        })
    }

    fn device(&mut self, place: &Place) -> Option<&mut VirtioPci> {
        self.devices.get_mut(place.slot()?.checked_sub(1)?)
    }

    fn read_config(&mut self, place: Place, data: &mut [u8]) {
        if place.slot() == Some(0) {
            self.bridge.read(place.offset, data);
        } else if let Some(device) = self.device(&place) {
            device.config().read(place.offset, data);
        }
    }

    fn write_config(&mut self, place: Place, data: &[u8]) {
        if let Some(device) = self.device(&place) {
            device.write_config(place.offset, data);
        }
    }
}
