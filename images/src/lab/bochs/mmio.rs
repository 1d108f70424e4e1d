//! The virtio MMIO transport (virtio 1.2, section 4.2).

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tallyvm_virtio::{ActiveQueue, Device, Memory, QUEUE_SIZE};
use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_NEEDS_RESET, VIRTIO_F_VERSION_1,
};
#[allow(clippy::wildcard_imports)]
use virtio_bindings::virtio_mmio::*;
use virtio_queue::{Queue, QueueState, QueueT};
use vmm_sys_util::eventfd::EventFd;

const MAGIC: u32 = u32::from_le_bytes(*b"virt");
const VERSION: u32 = 2;

/// All that a reset clears.
#[derive(Default)]
struct Registers {
    status: u32,
    device_feature_select: u32,
    driver_feature_select: u32,
    driver_features: u64,
    queue_select: usize,
    queues: Vec<QueueState>,
}

pub(super) struct Transport {
    device: Arc<Mutex<dyn Device>>,
    memory: Memory,
    irq: Arc<EventFd>,
    registers: Registers,
}

fn set_half(whole: &mut u64, is_high: bool, half: u32) {
    let shift = if is_high { 32 } else { 0 };
    *whole = *whole & !(u64::from(u32::MAX) << shift) | u64::from(half) << shift;
}

impl Transport {
    pub(super) fn new(device: Arc<Mutex<dyn Device>>, memory: &Memory, irq: &Arc<EventFd>) -> Self {
        let mut transport = Self {
            device,
            memory: memory.clone(),
            irq: irq.clone(),
            registers: Registers::default(),
        };
        transport.reset();
        transport
    }

    fn device(&self) -> MutexGuard<'_, dyn Device + 'static> {
        self.device.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The 32 bits from this offset on.
    pub(super) fn read(&self, offset: u32) -> u32 {
        let (registers, device) = (&self.registers, self.device());
        let queue = registers.queues.get(registers.queue_select);
        match offset {
            VIRTIO_MMIO_MAGIC_VALUE => MAGIC,
            VIRTIO_MMIO_VERSION => VERSION,
            VIRTIO_MMIO_DEVICE_ID => device.id(),
            VIRTIO_MMIO_DEVICE_FEATURES => {
                let features = device.features() | 1 << VIRTIO_F_VERSION_1;
                let shift = registers.device_feature_select.saturating_mul(32);
                features.checked_shr(shift).unwrap_or(0) as u32
            }
            VIRTIO_MMIO_QUEUE_NUM_MAX => queue.map_or(0, |queue| queue.max_size.into()),
            VIRTIO_MMIO_QUEUE_READY => queue.is_some_and(|queue| queue.ready).into(),
            // File servers raise the interrupt without telling us, so the driver must always look.
            VIRTIO_MMIO_INTERRUPT_STATUS => VIRTIO_MMIO_INT_VRING,
            VIRTIO_MMIO_STATUS => registers.status,
            // All ones: there is no shared memory region.
            VIRTIO_MMIO_SHM_LEN_LOW | VIRTIO_MMIO_SHM_LEN_HIGH => u32::MAX,
            VIRTIO_MMIO_CONFIG.. => {
                let rest = (device.config().iter()).skip((offset - VIRTIO_MMIO_CONFIG) as usize);
                (rest.take(4).rev()).fold(0, |value, &byte| value << 8 | u32::from(byte))
            }
            _ => 0,
        }
    }

    pub(super) fn write(&mut self, offset: u32, value: u32) {
        let registers = &mut self.registers;
        match offset {
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => registers.device_feature_select = value,
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => registers.driver_feature_select = value,
            VIRTIO_MMIO_DRIVER_FEATURES if registers.driver_feature_select < 2 => {
                let is_high = registers.driver_feature_select == 1;
                set_half(&mut registers.driver_features, is_high, value);
            }
            VIRTIO_MMIO_QUEUE_SEL => registers.queue_select = value as usize,
            VIRTIO_MMIO_QUEUE_NOTIFY => self.device().notify(value as u16),
            VIRTIO_MMIO_STATUS => self.set_status(value),
            _ => self.write_queue(offset, value),
        }
    }

    fn write_queue(&mut self, offset: u32, value: u32) {
        let Some(queue) = self.registers.queues.get_mut(self.registers.queue_select) else {
            return;
        };
        let is_high = offset & 4 != 0;
        match offset {
            VIRTIO_MMIO_QUEUE_NUM => queue.size = value as u16,
            VIRTIO_MMIO_QUEUE_READY => queue.ready = value != 0,
            VIRTIO_MMIO_QUEUE_DESC_LOW | VIRTIO_MMIO_QUEUE_DESC_HIGH => {
                set_half(&mut queue.desc_table, is_high, value);
            }
            VIRTIO_MMIO_QUEUE_AVAIL_LOW | VIRTIO_MMIO_QUEUE_AVAIL_HIGH => {
                set_half(&mut queue.avail_ring, is_high, value);
            }
            VIRTIO_MMIO_QUEUE_USED_LOW | VIRTIO_MMIO_QUEUE_USED_HIGH => {
                set_half(&mut queue.used_ring, is_high, value);
            }
            _ => {}
        }
    }

    fn set_status(&mut self, status: u32) {
        if status == 0 {
            return self.reset();
        }
        let starts = status & !self.registers.status & VIRTIO_CONFIG_S_DRIVER_OK != 0;
        self.registers.status = status;
        if starts && self.activate().is_err() {
            self.registers.status |= VIRTIO_CONFIG_S_NEEDS_RESET;
        }
    }

    fn activate(&self) -> io::Result<()> {
        let active = |&state: &QueueState| {
            let ring = Queue::try_from(state).ok();
            Some(ActiveQueue {
                ring: ring.filter(|ring| ring.is_valid(&*self.memory))?,
                interrupt: Some(self.irq.clone()),
            })
        };
        let queues = Option::from_iter(self.registers.queues.iter().map(active));
        let queues = queues.ok_or(io::ErrorKind::InvalidInput)?;
        (self.device()).activate(self.registers.driver_features, queues)
    }

    fn reset(&mut self) {
        if self.registers.status & VIRTIO_CONFIG_S_DRIVER_OK != 0 {
            self.device().reset();
        }
        let unused = QueueState {
            max_size: QUEUE_SIZE,
            ..Default::default()
        };
        let queues = vec![unused; self.device().queue_count().into()];
        self.registers = Registers {
            queues,
            ..Default::default()
        };
    }
}
