//! What the paravirtual model needs of the machine: the guest's RAM, and an NMI.

use kvm_ioctls::VcpuFd;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use vpmu_core::paravirt::GuestRam;
use vpmu_core::{Delivery, Fault, InterruptSink};

use crate::error::{Context, Error};

pub(super) struct Ram<'a>(pub(super) &'a GuestMemoryMmap);

impl GuestRam for Ram<'_> {
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), Fault> {
        self.0
            .read_slice(into, GuestAddress(address))
            .or(Err(Fault))
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Fault> {
        self.0
            .write_slice(bytes, GuestAddress(address))
            .or(Err(Fault))
    }
}

pub(super) struct Nmi<'a> {
    pub(super) vcpu: &'a VcpuFd,
    pub(super) delivered: &'a mut u64,
}

impl InterruptSink for Nmi<'_> {
    type Error = Error;

    fn raise(&mut self) -> Result<Delivery, Error> {
        self.vcpu.nmi().to("send an NMI")?;
        *self.delivered += 1;
        Ok(Delivery::Delivered)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use nix::sys::signal::Signal;
    use vpmu_core::Vendor;
    use vpmu_core::paravirt::Paravirt;
    use vpmu_source::Clock;

    use super::*;
    use crate::memory::{self, MIB, PCI_BARS};

    #[test]
    fn only_a_page_of_ram_can_be_rung() {
        let memory = memory::allocate(2 * MIB).unwrap();
        let source = Box::new(Clock::new(1, Signal::SIGURG).unwrap());
        let mut pmu = Paravirt::new(4, Vendor::Amd, source, Ram(&memory));
        let pages = [0, 2 * MIB - 4096, 2 * MIB, PCI_BARS.start, u64::MAX << 12];
        let is_taken = pages.map(|page| pmu.ring(page, Instant::now()).is_ok());
        assert_eq!(is_taken, [true, true, false, false, false]);
    }
}
