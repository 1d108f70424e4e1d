//! The parts that KVM emulates: the interrupt controllers, the interval timer and its clock.

use std::time::Duration;

use kvm_bindings::{
    KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, KVM_PIT_SPEAKER_DUMMY,
    kvm_clock_data, kvm_irqchip, kvm_pit_config, kvm_pit_state2,
};
use kvm_ioctls::VmFd;
use serde::{Deserialize, Serialize};

use crate::error::{Context, Result};

/// They must precede the vCPUs.
pub(crate) fn add(vm: &VmFd, is_linux: bool) -> Result<()> {
    vm.create_irq_chip()
        .context("create the interrupt controllers")?;
    // Linux learns from ACPI that there is no PIT, and it takes KVM long to tear one down.
    if !is_linux {
        let pit = kvm_pit_config {
            flags: KVM_PIT_SPEAKER_DUMMY,
            ..Default::default()
        };
        vm.create_pit2(pit).context("create the interval timer")?;
    }
    Ok(())
}

#[derive(Serialize, Deserialize)]
pub(crate) struct State {
    controllers: Vec<kvm_irqchip>,
    timer: Option<kvm_pit_state2>,
    /// In nanoseconds.
    clock: u64,
}

impl State {
    pub(crate) fn save(vm: &VmFd) -> Result<Self> {
        let controller = |chip_id| {
            let mut chip = kvm_irqchip {
                chip_id,
                ..Default::default()
            };
            vm.get_irqchip(&mut chip)
                .map(|()| chip)
                .context("read an interrupt controller")
        };
        let chips = [
            KVM_IRQCHIP_PIC_MASTER,
            KVM_IRQCHIP_PIC_SLAVE,
            KVM_IRQCHIP_IOAPIC,
        ];
        Ok(Self {
            controllers: chips.into_iter().map(controller).collect::<Result<_>>()?,
            timer: vm.get_pit2().ok(),
            clock: vm.get_clock().context("read the guest's clock")?.clock,
        })
    }

    /// The guest's time goes on from `later` than where it was.
    pub(crate) fn restore(&self, vm: &VmFd, later: Duration) -> Result<()> {
        for chip in &self.controllers {
            vm.set_irqchip(chip)
                .context("restore an interrupt controller")?;
        }
        if let Some(timer) = &self.timer {
            vm.set_pit2(timer).context("restore the interval timer")?;
        }
        let clock = kvm_clock_data {
            clock: self.clock.wrapping_add(later.as_nanos() as u64),
            ..Default::default()
        };
        vm.set_clock(&clock).context("set the guest's clock")
    }
}
