//! Hooks every way by which a vCPU could get away from its follower, or back to user mode.

use std::ops::Range;

use vpmu_guest::LinearAddress;
use vpmu_trace::Instruction;

use crate::cpu::Cpu;
use crate::error::Result;
use crate::hooks::{Hooks, Site};

const LONGEST_IDT: usize = 4096;
/// Linux's has a few kilobytes.
const LONGEST_ENTRY_TEXT: u64 = 64 << 10;

/// What one vCPU has hooked.
#[derive(Default)]
pub(super) struct Gates {
    is_claimed: bool,
    /// How often the hooks had been removed by then.
    removals: u64,
    idt: Vec<u8>,
    pub(super) catches_returns: bool,
}

impl Gates {
    /// Returns whether a kernel that is left to itself will exit on its way to user mode.
    /// `entry_text` gives the code that has all such ways, if that is known.
    pub(super) fn arm(
        &mut self,
        hooks: &Hooks,
        cpu: &Cpu,
        entry_text: Option<Range<u64>>,
    ) -> Result<bool> {
        if !self.is_claimed {
            let removals = hooks.claim();
            if removals != self.removals {
                *self = Self {
                    removals,
                    ..Self::default()
                };
            }
            self.is_claimed = true;
        }

        let mut idt = [0; LONGEST_IDT];
        let idt = &mut idt[..LONGEST_IDT.min(usize::from(cpu.sregs.idt.limit) + 1)];
        cpu.space.read_into(LinearAddress(cpu.sregs.idt.base), idt);
        if self.idt != idt {
            self.idt = idt.into();
            // Linux leaves the reserved vectors pointing into memory that it has freed.
            for vector in (0..=u8::MAX).filter(|vector| !matches!(vector, 9 | 15 | 20..32)) {
                let is_code = |handler: &_| {
                    cpu.space
                        .walk(*handler)
                        .is_some_and(|page| page.is_executable)
                };
                if let Some(handler) = cpu.handler(vector).filter(is_code) {
                    hooks.install(handler, Site::Entry(vector), &cpu.space)?;
                }
            }
        }
        if !self.catches_returns
            && let Some(text) = entry_text
        {
            self.catches_returns = hook_returns(hooks, cpu, text)?;
        }
        Ok(self.catches_returns)
    }

    pub(super) fn disarm(&mut self, hooks: &Hooks) {
        if std::mem::take(&mut self.is_claimed) {
            hooks.release();
        }
    }
}

/// Returns whether it found any.
fn hook_returns(hooks: &Hooks, cpu: &Cpu, text: Range<u64>) -> Result<bool> {
    let length = text.end.checked_sub(text.start);
    let Some(length @ ..=LONGEST_ENTRY_TEXT) = length else {
        return Ok(false);
    };
    let (start, mut code) = (LinearAddress(text.start), vec![0; length as usize]);
    if hooks.read_unhooked(start, &mut code, &cpu.space).is_none() {
        return Ok(false);
    }
    Instruction::returns_in(&code).try_fold(false, |_, offset| {
        let address = start.plus(offset as u64);
        (hooks.install(address, Site::Return, &cpu.space)).map(|_| true)
    })
}
