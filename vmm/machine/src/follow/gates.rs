//! Hooks every way by which a vCPU could get away from its follower, or back to user mode.

use std::ops::Range;

use vpmu_guest::LinearAddress;
use vpmu_trace::Instruction;

use crate::patch::{Hooks, Site};
use crate::vcpu::cpu::Cpu;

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
    pub(super) fn arm(&mut self, hooks: &Hooks, cpu: &Cpu, entry_text: Option<Range<u64>>) -> bool {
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
                    hooks.install(handler, Site::Entry(vector), &cpu.space);
                }
            }
        }
        if !self.catches_returns
            && let Some(text) = entry_text
        {
            self.catches_returns = hook_returns(hooks, cpu, text).is_some();
        }
        self.catches_returns
    }

    pub(super) fn disarm(&mut self, hooks: &Hooks) {
        if std::mem::take(&mut self.is_claimed) {
            hooks.release();
        }
    }
}

fn hook_returns(hooks: &Hooks, cpu: &Cpu, text: Range<u64>) -> Option<()> {
    let length = text
        .end
        .checked_sub(text.start)
        .filter(|&length| length <= LONGEST_ENTRY_TEXT)?;
    let mut code = vec![0; length as usize];
    let start = LinearAddress(text.start);
    hooks.read_unhooked(start, &mut code, &cpu.space)?;
    let mut returns = Instruction::returns_in(&code).peekable();
    returns.peek()?;
    returns
        .try_for_each(|offset| hooks.install(start.plus(offset as u64), Site::Return, &cpu.space))
}
