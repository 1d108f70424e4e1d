//! KVM's guest-debug state, which nothing else touches, and the guest's own debug registers.

use crate::vcpu::Vcpu;
use kvm_bindings::{KVM_GUESTDBG_BLOCKIRQ, KVM_GUESTDBG_ENABLE, KVM_GUESTDBG_SINGLESTEP};

use crate::error::Result;

const DEBUG_EXCEPTION: u8 = 1;
const DR6_STEPPED: u64 = 1 << 14;

#[derive(Default)]
pub(super) struct GuestDebug {
    is_stepping: bool,
    /// A bit for each of the guest's breakpoints that is enabled; `None` if it may have changed.
    breakpoints: Option<u64>,
}

impl GuestDebug {
    /// KVM does this with the guest's trap flag, and keeps it only at the present RIP.
    pub(super) fn step(&mut self, vcpu: &dyn Vcpu, takes_interrupts: bool) -> Result<()> {
        self.is_stepping = true;
        let interrupts = if takes_interrupts {
            0
        } else {
            KVM_GUESTDBG_BLOCKIRQ
        };
        vcpu.set_guest_debug(KVM_GUESTDBG_ENABLE | KVM_GUESTDBG_SINGLESTEP | interrupts)
    }

    /// This clears the trap flag, whoever set it.
    pub(super) fn release(&mut self, vcpu: &dyn Vcpu) -> Result<()> {
        match std::mem::take(&mut self.is_stepping) {
            true => vcpu.set_guest_debug(0),
            false => Ok(()),
        }
    }

    pub(super) fn forget_breakpoints(&mut self) {
        self.breakpoints = None;
    }

    pub(super) fn has_breakpoints(&mut self, vcpu: &dyn Vcpu) -> Result<bool> {
        if self.breakpoints.is_none() {
            let dr7 = vcpu.debug_regs()?.dr7;
            let enabled = (0..4).filter(|index| dr7 >> (2 * index) & 3 != 0);
            self.breakpoints = Some(enabled.map(|index| 1 << index).sum());
        }
        Ok(self.breakpoints != Some(0))
    }

    /// Passes the guest's own hits on. Returns whether there were any, and whether the step was made.
    pub(super) fn share_exception(&mut self, vcpu: &dyn Vcpu, dr6: u64) -> Result<(bool, bool)> {
        let hits = dr6 & self.breakpoints.unwrap_or(0);
        if hits == 0 {
            return Ok((false, true));
        }
        let mut registers = vcpu.debug_regs()?;
        registers.dr6 = registers.dr6 & !0xf | hits;
        vcpu.set_debug_regs(&registers)?;
        vcpu.raise_exception(DEBUG_EXCEPTION)?;
        Ok((true, dr6 & DR6_STEPPED != 0))
    }
}
