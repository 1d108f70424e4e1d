//! Raises the overflow interrupt as the guest's LVTPC asks (Intel SDM volume 3A, 12.5.1).
//!
//! KVM has no call for this, and does not let us see the entry being written. So we read
//! it each time, and send the NMI or the vector ourselves.

use kvm_bindings::kvm_msi;
use kvm_ioctls::{VcpuFd, VmFd};
use vpmu_core::{Delivery, InterruptSink};

use crate::error::{Context, Error};
use crate::memory::LAPIC;

const APIC_ID: usize = 0x20;
const LVTPC: usize = 0x340;
const MASKED: u32 = 1 << 16;
const MODE_FIXED: u32 = 0;
const MODE_NMI: u32 = 4;

pub(super) struct Lvtpc<'a> {
    pub(super) vm: &'a VmFd,
    pub(super) vcpu: &'a VcpuFd,
    pub(super) delivered: &'a mut u64,
}

impl InterruptSink for Lvtpc<'_> {
    type Error = Error;

    fn raise(&mut self) -> Result<Delivery, Error> {
        let apic = self.vcpu.get_lapic().to("read the local APIC")?;
        let register =
            |at: usize| u32::from_le_bytes([0, 1, 2, 3].map(|i| apic.regs[at + i] as u8));
        let entry = register(LVTPC);
        match entry >> 8 & 7 {
            _ if entry & MASKED != 0 => return Ok(Delivery::Masked),
            MODE_NMI => self.vcpu.nmi().to("send an NMI")?,
            MODE_FIXED => {
                let message = kvm_msi {
                    address_lo: LAPIC | register(APIC_ID) >> 24 << 12,
                    data: entry & 0xff,
                    ..Default::default()
                };
                // It fails when the guest has set its APIC up not to take it.
                if !matches!(self.vm.signal_msi(message), Ok(1..)) {
                    return Ok(Delivery::Masked);
                }
            }
            // SMI, of which the machine has none, and modes that this entry may not have.
            _ => return Ok(Delivery::Masked),
        }
        *self.delivered += 1;
        Ok(Delivery::Delivered)
    }
}
