//! The modern virtio PCI transport (virtio 1.2, section 4.1), with MSI-X only.

use std::mem::offset_of;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use kvm_ioctls::{IoEventAddress, NoDatamatch, VmFd};
use serde::{Deserialize, Serialize};
use tallyvm_virtio::{ActiveQueue, Device, QUEUE_SIZE};
use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK, VIRTIO_CONFIG_S_NEEDS_RESET,
    VIRTIO_F_VERSION_1,
};
use virtio_queue::{Queue, QueueState, QueueT};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::devices::pci::config::{ConfigSpace, Identity};
use crate::devices::pci::msix::{Msix, Router};
use crate::devices::{little_endian, read_at};
use crate::error::{Context, Error, Result, SnapshotError};
use crate::memory::{Memory, PCI_BARS};
use crate::sync::lock;

const VENDOR: u16 = 0x1af4;
const FIRST_DEVICE_ID: u16 = 0x1040;
const UNCLASSIFIED: u16 = 0xff00;
const VENDOR_CAPABILITY: u8 = 0x09;
const NO_VECTOR: u16 = 0xffff;

// The BAR has a page for each structure. The first four have their capability types' order.
const PAGE: u64 = 0x1000;
const COMMON_PAGE: u64 = 0;
const NOTIFY_PAGE: u64 = 1;
const DEVICE_PAGE: u64 = 3;
const MSIX_TABLE_PAGE: u64 = 4;
const MSIX_PENDING_PAGE: u64 = 5;
const BAR_SIZE: u64 = 8 * PAGE;
const DOORBELL_SPACING: u64 = 4;

/// The start of `struct virtio_pci_common_cfg`.
#[derive(Clone, Copy, Default, IntoBytes, Immutable, Serialize, Deserialize)]
#[repr(C)]
struct Common {
    device_feature_select: u32,
    device_feature: u32,
    driver_feature_select: u32,
    driver_feature: u32,
    config_vector: u16,
    queue_count: u16,
    status: u8,
    generation: u8,
    queue_select: u16,
}

/// The rest of it, which shows the selected queue.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, Serialize, Deserialize)]
#[repr(C)]
struct QueueRegisters {
    size: u16,
    vector: u16,
    enable: u16,
    doorbell: u16,
    descriptors: u64,
    available: u64,
    used: u64,
}

const DEVICE_FEATURE_SELECT: usize = offset_of!(Common, device_feature_select);
const DRIVER_FEATURE_SELECT: usize = offset_of!(Common, driver_feature_select);
const DRIVER_FEATURE: usize = offset_of!(Common, driver_feature);
const CONFIG_VECTOR: usize = offset_of!(Common, config_vector);
const STATUS: usize = offset_of!(Common, status);
const QUEUE_SELECT: usize = offset_of!(Common, queue_select);
const QUEUE_REGISTERS: usize = size_of::<Common>();

/// All that a reset clears.
#[derive(Clone, Serialize, Deserialize)]
struct Registers {
    common: Common,
    driver_features: u64,
    queues: Vec<QueueRegisters>,
}

impl Registers {
    fn new(queue_count: u16) -> Self {
        let queue = |doorbell| QueueRegisters {
            size: QUEUE_SIZE,
            vector: NO_VECTOR,
            enable: 0,
            doorbell,
            descriptors: 0,
            available: 0,
            used: 0,
        };
        Self {
            common: Common {
                config_vector: NO_VECTOR,
                queue_count,
                ..Default::default()
            },
            driver_features: 0,
            queues: (0..queue_count).map(queue).collect(),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Start {
    Afresh,
    Resuming,
}

/// The selected 32 of the 64 feature bits.
fn feature_word(features: u64, select: u32) -> u32 {
    features.checked_shr(select.saturating_mul(32)).unwrap_or(0) as u32
}

#[derive(Serialize, Deserialize)]
pub(crate) struct TransportState {
    config: Vec<u8>,
    msix_table: Vec<u8>,
    registers: Registers,
    is_active: bool,
}

pub(crate) struct VirtioPci {
    device: Arc<Mutex<dyn Device>>,
    vm: Arc<VmFd>,
    memory: Memory,
    config: ConfigSpace,
    msix: Msix,
    registers: Registers,
    /// Where the BAR was when KVM was given the doorbells; `None` unless the device is active.
    active_at: Option<u64>,
}

impl VirtioPci {
    /// `index` gives the device's place on the bus.
    pub(crate) fn new(
        index: u64,
        device: Arc<Mutex<dyn Device>>,
        vm: Arc<VmFd>,
        memory: Memory,
        router: Arc<Router>,
    ) -> Result<Self> {
        let (id, queue_count) = {
            let device = lock(&device);
            (device.id(), device.queue_count())
        };
        let mut config = ConfigSpace::new(Identity {
            vendor: VENDOR,
            device: FIRST_DEVICE_ID + id as u16,
            class: UNCLASSIFIED,
        });
        config.add_bar((PCI_BARS.start + index * BAR_SIZE) as u32, BAR_SIZE as u32);
        for page in COMMON_PAGE..=DEVICE_PAGE {
            // Only the notify capability has the last field, but any may be longer than it must.
            let fields = [0, page * PAGE, PAGE, DOORBELL_SPACING].map(|field| field as u32);
            let length_and_type = [4 + size_of_val(&fields) as u8, page as u8 + 1];
            config.add_capability(
                VENDOR_CAPABILITY,
                &[&length_and_type, fields.as_bytes()].concat(),
            );
        }
        let [table, pending] =
            [MSIX_TABLE_PAGE, MSIX_PENDING_PAGE].map(|page| (page * PAGE) as u32);
        Ok(Self {
            msix: Msix::new(router, &mut config, queue_count + 1, table, pending)?,
            registers: Registers::new(queue_count),
            active_at: None,
            device,
            vm,
            memory,
            config,
        })
    }

    pub(crate) fn save(&self) -> TransportState {
        TransportState {
            config: self.config.bytes().into(),
            msix_table: self.msix.table().into(),
            registers: self.registers.clone(),
            is_active: self.active_at.is_some(),
        }
    }

    pub(crate) fn restore(&mut self, state: &TransportState) -> Result<()> {
        self.reset();
        self.config.write(0, &state.config);
        let count = self.registers.common.queue_count;
        let Registers { common, queues, .. } = &state.registers;
        if self.config.bytes() != state.config
            || (common.queue_count, queues.len()) != (count, count.into())
        {
            return Err(SnapshotError::Inconsistent("devices").into());
        }
        self.msix.write_table(0, &state.msix_table);
        self.msix.apply(&self.config)?;
        self.registers = state.registers.clone();
        if state.is_active {
            let activated = self.activate(Start::Resuming);
            self.fail_on(activated);
        }
        Ok(())
    }

    pub(crate) fn config(&self) -> &ConfigSpace {
        &self.config
    }

    pub(crate) fn write_config(&mut self, offset: u64, data: &[u8]) {
        self.config.write(offset, data);
        let applied = self.msix.apply(&self.config);
        self.fail_on(applied);
    }

    pub(crate) fn read_bar(&mut self, offset: u64, data: &mut [u8]) {
        data.fill(0);
        match (offset / PAGE, offset % PAGE) {
            (COMMON_PAGE, offset) => self.read_common(offset, data),
            (DEVICE_PAGE, offset) => read_at(lock(&self.device).config(), offset, data),
            (MSIX_TABLE_PAGE, offset) => read_at(self.msix.table(), offset, data),
            _ => {}
        }
    }

    pub(crate) fn write_bar(&mut self, offset: u64, data: &[u8]) {
        match (offset / PAGE, offset % PAGE) {
            (COMMON_PAGE, offset) => self.write_common(offset as usize, data),
            (NOTIFY_PAGE, offset) => lock(&self.device).notify((offset / DOORBELL_SPACING) as u16),
            (MSIX_TABLE_PAGE, offset) => {
                self.msix.write_table(offset, data);
                let applied = self.msix.apply(&self.config);
                self.fail_on(applied);
            }
            _ => {}
        }
    }

    /// Whatever goes wrong here the guest may have caused, so it is told and the VM goes on.
    fn fail_on(&mut self, outcome: Result<()>) {
        if outcome.is_err() {
            self.registers.common.status |= VIRTIO_CONFIG_S_NEEDS_RESET as u8;
        }
    }

    fn offered_features(&self) -> u64 {
        lock(&self.device).features() | 1 << VIRTIO_F_VERSION_1
    }

    fn read_common(&self, offset: u64, data: &mut [u8]) {
        let Registers {
            common,
            driver_features,
            queues,
        } = &self.registers;
        if let Some(offset) = offset.checked_sub(QUEUE_REGISTERS as u64) {
            let queue = queues.get(usize::from(common.queue_select));
            return read_at(queue.map_or(&[], IntoBytes::as_bytes), offset, data);
        }
        let common = Common {
            device_feature: feature_word(self.offered_features(), common.device_feature_select),
            driver_feature: feature_word(*driver_features, common.driver_feature_select),
            ..*common
        };
        read_at(common.as_bytes(), offset, data);
    }

    fn write_common(&mut self, offset: usize, data: &[u8]) {
        let value = little_endian(data);
        let Registers {
            common,
            driver_features,
            queues,
        } = &mut self.registers;
        match offset {
            DEVICE_FEATURE_SELECT => common.device_feature_select = value,
            DRIVER_FEATURE_SELECT => common.driver_feature_select = value,
            DRIVER_FEATURE if common.driver_feature_select < 2 => {
                let shift = 32 * common.driver_feature_select;
                *driver_features &= !(u64::from(u32::MAX) << shift);
                *driver_features |= u64::from(value) << shift;
            }
            CONFIG_VECTOR => common.config_vector = value as u16,
            STATUS => self.set_status(value as u8),
            QUEUE_SELECT => common.queue_select = value as u16,
            QUEUE_REGISTERS.. => {
                let Some(queue) = queues.get_mut(usize::from(common.queue_select)) else {
                    return;
                };
                if let Some(rest) = queue.as_mut_bytes().get_mut(offset - QUEUE_REGISTERS..) {
                    read_at(data, 0, rest);
                }
                queue.doorbell = common.queue_select;
            }
            _ => {}
        }
    }

    fn set_status(&mut self, mut status: u8) {
        if status == 0 {
            return self.reset();
        }
        if self.registers.driver_features & !self.offered_features() != 0 {
            status &= !(VIRTIO_CONFIG_S_FEATURES_OK as u8);
        }
        self.registers.common.status = status;
        let ready = (VIRTIO_CONFIG_S_FEATURES_OK | VIRTIO_CONFIG_S_DRIVER_OK) as u8;
        if status & ready == ready && self.active_at.is_none() {
            let activated = self.activate(Start::Afresh);
            self.fail_on(activated);
        }
    }

    fn active_queue(&self, registers: &QueueRegisters, start: Start) -> Option<ActiveQueue> {
        let ring = Queue::try_from(QueueState {
            max_size: QUEUE_SIZE,
            size: registers.size,
            ready: registers.enable != 0,
            desc_table: registers.descriptors,
            avail_ring: registers.available,
            used_ring: registers.used,
            ..Default::default()
        });
        let mut queue = ActiveQueue {
            ring: ring.ok().filter(|ring| ring.is_valid(&*self.memory))?,
            interrupt: self.msix.event(registers.vector).cloned(),
        };
        if start == Start::Resuming {
            // Requests are done whole and in order, so the guest's RAM has our place.
            let next = queue
                .ring
                .used_idx(&*self.memory, Ordering::Acquire)
                .ok()?
                .0;
            queue.ring.set_next_avail(next);
            queue.ring.set_next_used(next);
            // One may have been on its way.
            queue.interrupt();
        }
        Some(queue)
    }

    fn doorbells(&self, bar: u64) -> impl Iterator<Item = (u16, IoEventAddress)> {
        let first = bar + NOTIFY_PAGE * PAGE;
        let address =
            move |queue| IoEventAddress::Mmio(first + u64::from(queue) * DOORBELL_SPACING);
        (0..self.registers.common.queue_count).map(move |queue| (queue, address(queue)))
    }

    fn activate(&mut self, start: Start) -> Result<()> {
        let queues = self
            .registers
            .queues
            .iter()
            .map(|queue| self.active_queue(queue, start));
        let (Some(queues), Some(bar)) = (queues.collect(), self.config.bar()) else {
            return Err(Error::refused("use the driver's queues"));
        };
        self.active_at = Some(bar.start);
        let mut device = lock(&self.device);
        for (queue, address) in self.doorbells(bar.start) {
            if let Some(doorbell) = device.doorbell(queue) {
                self.vm
                    .register_ioevent(doorbell, &address, NoDatamatch)
                    .context("wire a doorbell")?;
            }
        }
        (device.activate(self.registers.driver_features, queues)).context("start a device")
    }

    fn reset(&mut self) {
        if let Some(bar) = self.active_at.take() {
            let mut device = lock(&self.device);
            for (queue, address) in self.doorbells(bar) {
                if let Some(doorbell) = device.doorbell(queue) {
                    // It may be one that a failed activation never got to.
                    let _ = self.vm.unregister_ioevent(doorbell, &address, NoDatamatch);
                }
            }
            device.reset();
        }
        self.registers = Registers::new(self.registers.common.queue_count);
    }
}
