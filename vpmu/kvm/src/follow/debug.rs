//! KVM's guest-debug state, which nothing else touches, and the guest's own debug registers.

use crate::vcpu::Vcpu;
use kvm_bindings::{KVM_GUESTDBG_BLOCKIRQ, KVM_GUESTDBG_ENABLE, KVM_GUESTDBG_SINGLESTEP};

use crate::error::Result;

pub(super) const DEBUG_EXCEPTION: u8 = 1;
const DR6_STEPPED: u64 = 1 << 14;
const DR7_ON_WRITE: u64 = 1;

/// Those of the guest's hardware breakpoints that are enabled.
fn enabled(dr7: u64) -> impl Iterator<Item = u64> {
    (0..4).filter(move |index| dr7 >> (2 * index) & 3 != 0)
}

#[derive(Default)]
pub(super) struct GuestDebug {
    is_stepping: bool,
    /// The guest's; `None` if it may have changed.
    dr7: Option<u64>,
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
        self.dr7 = None;
    }

    fn dr7(&mut self, vcpu: &dyn Vcpu) -> Result<u64> {
        match self.dr7 {
            Some(dr7) => Ok(dr7),
            None => Ok(*self.dr7.insert(vcpu.debug_regs()?.dr7)),
        }
    }

    pub(super) fn has_breakpoints(&mut self, vcpu: &dyn Vcpu) -> Result<bool> {
        Ok(enabled(self.dr7(vcpu)?).next().is_some())
    }

    /// Whether any breakpoints are all on writes. Those trap in translated code as in the program,
    /// but an indirect call reads its target before it is done, and code has other addresses.
    pub(super) fn watches_only_writes(&mut self, vcpu: &dyn Vcpu) -> Result<bool> {
        let dr7 = self.dr7(vcpu)?;
        Ok(enabled(dr7).all(|index| dr7 >> (16 + 4 * index) & 3 == DR7_ON_WRITE))
    }

    /// Passes the guest's own hits on. Returns whether there were any, and whether the step was made.
    pub(super) fn share_exception(&mut self, vcpu: &dyn Vcpu, dr6: u64) -> Result<(bool, bool)> {
        let hits = enabled(self.dr7.unwrap_or(0)).fold(0, |hits, index| hits | dr6 & 1 << index);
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
