//! Delivers a PMI: as the guest's LVTPC asks (Intel SDM volume 3A, 12.5.1), or as a plain NMI.
//!
//! KVM has no call for this, and does not let us see the entry being written. So we read
//! it each time, and send the NMI or the vector ourselves.

use kvm_bindings::kvm_msi;
use vpmu_core::{Delivery, InterruptSink};

use crate::error::{Error, Result};
use crate::vcpu::{Vcpu, Vm};

const MSI_ADDRESS: u32 = 0xfee0_0000;
const APIC_ID: usize = 0x20;
pub(crate) const LVTPC: usize = 0x340;
const X2APIC_LVTPC: u32 = 0x834;
const MASKED: u32 = 1 << 16;
const MODE_FIXED: u32 = 0;
const MODE_NMI: u32 = 4;

pub(crate) struct PmiSink<'a> {
    pub(crate) vm: &'a dyn Vm,
    pub(crate) vcpu: &'a dyn Vcpu,
    /// The paravirt model's PMI is always an NMI, which the run loop sends.
    pub(crate) uses_lvtpc: bool,
    pub(crate) delivered: u64,
}

impl PmiSink<'_> {
    /// KVM gives only the whole APIC.
    fn apic_register(&self, at: usize) -> Result<u32> {
        let apic = self.vcpu.lapic()?;
        Ok(u32::from_le_bytes(
            [0, 1, 2, 3].map(|i| apic.regs[at + i] as u8),
        ))
    }

    /// Returns whether the guest will get it.
    fn send_by_lvtpc(&self) -> Result<bool> {
        // In xAPIC mode the MSR reads as zero.
        let entry = match self.vcpu.msr(X2APIC_LVTPC)? {
            0 => self.apic_register(LVTPC)?,
            entry => entry as u32,
        };
        match entry >> 8 & 7 {
            _ if entry & MASKED != 0 => Ok(false),
            MODE_NMI => self.vcpu.nmi().map(|()| true),
            MODE_FIXED => Ok(self.vm.send_msi(kvm_msi {
                address_lo: MSI_ADDRESS | self.apic_register(APIC_ID)? >> 24 << 12,
                data: entry & 0xff,
                ..Default::default()
            })),
            // SMI, which we do not support, and modes that this entry may not have.
            _ => Ok(false),
        }
    }
}

impl InterruptSink for PmiSink<'_> {
    type Error = Error;

    fn raise(&mut self) -> Result<Delivery> {
        if self.uses_lvtpc && !self.send_by_lvtpc()? {
            return Ok(Delivery::Masked);
        }
        self.delivered += 1;
        Ok(Delivery::Delivered)
    }
}
