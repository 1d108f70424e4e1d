//! The instructions that handlers usually start with, which we can carry out in their place.

use super::{HOOK_PORT, OUT};
use crate::cpu::Cpu;

const RFLAGS_DIRECTION: u64 = 1 << 10;
const RFLAGS_ALIGNMENT_CHECK: u64 = 1 << 18;

/// What the first instructions of a handler do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Prologue {
    pub(crate) instructions: u8,
    length: usize,
    cleared_flags: u64,
    pushed: Option<i8>,
}

impl Prologue {
    /// The instructions that cover the first `covered` bytes of `code`, if we know them all.
    pub(crate) fn decode(code: &[u8], covered: usize) -> Option<Self> {
        let mut prologue = Self::default();
        while prologue.length < covered {
            let (length, cleared) = match code[prologue.length..] {
                // ENDBR64 and ENDBR32, then the NOPs.
                [0xf3, 0x0f, 0x1e, 0xfa | 0xfb, ..] => (4, 0),
                [0x90, ..] => (1, 0),
                [0x66, 0x90, ..] => (2, 0),
                [0x0f, 0x1f, 0x00, ..] => (3, 0),
                // The guest's own, to a port with no device. A step would take it for the hook.
                [OUT, HOOK_PORT, ..] => (2, 0),
                // CLAC and CLD.
                [0x0f, 0x01, 0xca, ..] => (3, RFLAGS_ALIGNMENT_CHECK),
                [0xfc, ..] => (1, RFLAGS_DIRECTION),
                // PUSH of a byte, usually the vector.
                [0x6a, value, ..] if prologue.pushed.is_none() => {
                    prologue.pushed = Some(value as i8);
                    (2, 0)
                }
                _ => return None,
            };
            prologue.instructions += 1;
            prologue.length += length;
            prologue.cleared_flags |= cleared;
        }
        Some(prologue)
    }

    pub(crate) fn execute(self, cpu: &mut Cpu) {
        cpu.regs.rflags &= !self.cleared_flags;
        cpu.regs.rip = cpu.regs.rip.wrapping_add(self.length as u64);
        if let Some(value) = self.pushed {
            cpu.push(i64::from(value) as u64);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn knows_linux_with_and_without_branch_tracking() {
        let with = Prologue::decode(&[0xf3, 0x0f, 0x1e, 0xfa, 0x0f, 0x01, 0xca, 0xfc], 4).unwrap();
        assert_eq!((with.length, with.cleared_flags), (4, 0));
        let without = Prologue::decode(&[0x0f, 0x01, 0xca, 0xfc, 0xe8], 4).unwrap();
        assert_eq!(without.length, 4);
        assert_eq!(
            without.cleared_flags,
            RFLAGS_ALIGNMENT_CHECK | RFLAGS_DIRECTION
        );
    }

    #[test]
    fn gives_up_on_anything_else() {
        assert_eq!(Prologue::decode(&[0x90, 0x55, 0x48, 0x89], 2), None);
    }
}
