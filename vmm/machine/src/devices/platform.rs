//! The small port devices: reset, ACPI power-off, and the two that test kernels use.

use super::little_endian;
use crate::ending::Exit;

/// The keyboard controller's command port. Resetting the machine is all it can do.
pub(crate) const KEYBOARD_PORT: u16 = 0x64;
pub(crate) const KEYBOARD_RESET: u8 = 0xfe;

/// ACPI's sleep control and status registers.
pub(crate) const SLEEP_PORT: u16 = 0x600;
pub(crate) const SLEEP_TYPE_OFF: u8 = 5;
const SLEEP_OFF: u8 = SLEEP_TYPE_OFF << 2 | 1 << 5;

pub(crate) const POWER_BUTTON_IRQ: u32 = 5;

const EXIT_PORT: u16 = 0xf4;

/// QEMU's firmware configuration device, without its files.
const FW_CFG_KEY_PORT: u16 = 0x510;
const FW_CFG_DATA_PORT: u16 = 0x511;
const FW_CFG_SIGNATURE: u16 = 0;
const FW_CFG_FEATURES: u16 = 1;
const FW_CFG_RAM_SIZE: u16 = 3;
const FW_CFG_CPUS: u16 = 5;
const FW_CFG_MAX_CPUS: u16 = 0xf;
const FW_CFG_MAX_RAM: u16 = 0x11;

pub(crate) struct Platform {
    cpus: u8,
    ram: u64,
    /// What is left to read of the selected item.
    pub(super) item: u64,
}

impl Platform {
    pub(crate) fn new(cpus: u8, ram: u64) -> Self {
        Self { cpus, ram, item: 0 }
    }

    pub(super) fn read(&mut self, port: u16, data: &mut [u8]) {
        match port {
            KEYBOARD_PORT | SLEEP_PORT => data.fill(0),
            FW_CFG_DATA_PORT => data.fill_with(|| {
                let byte = self.item as u8;
                self.item >>= 8;
                byte
            }),
            _ => {}
        }
    }

    pub(super) fn write(&mut self, port: u16, data: &[u8]) -> Option<Exit> {
        let value = little_endian(data);
        match (port, value as u8) {
            (KEYBOARD_PORT, KEYBOARD_RESET) => return Some(Exit::Reset),
            (SLEEP_PORT, SLEEP_OFF) => return Some(Exit::PowerOff),
            (EXIT_PORT, code) => return Some(Exit::Code(code)),
            (FW_CFG_KEY_PORT, _) => self.item = self.fw_cfg_item(value as u16),
            _ => {}
        }
        None
    }

    fn fw_cfg_item(&self, key: u16) -> u64 {
        match key {
            FW_CFG_SIGNATURE => u32::from_le_bytes(*b"QEMU").into(),
            // Port access, and no DMA.
            FW_CFG_FEATURES => 1,
            FW_CFG_RAM_SIZE | FW_CFG_MAX_RAM => self.ram,
            FW_CFG_CPUS | FW_CFG_MAX_CPUS => self.cpus.into(),
            _ => 0,
        }
    }
}
