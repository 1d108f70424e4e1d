//! Steps from a kernel frame to its caller's, through interrupts and down to user mode.

use super::image::KERNEL_MAP;
use super::orc::{Base, Kind, Rule};
use crate::reader::{Reader, u64_at};
use crate::{Registers, VcpuState};

// Offsets in `struct pt_regs`, which ends with the frame that the CPU pushes.
const SAVED_R13: u64 = 16;
const SAVED_BP: u64 = 32;
const SAVED_R10: u64 = 56;
const SAVED_DX: u64 = 96;
const SAVED_DI: u64 = 112;
const INTERRUPT_FRAME: u64 = 128;
pub(super) const PT_REGS_SIZE: u64 = 168;

/// Where it has each register, in DWARF's order.
const SAVED_REGISTERS: [u64; 16] = [
    80, 96, 88, 40, 104, 112, 32, 152, 72, 64, 56, 48, 24, 16, 8, 0,
];

// Offsets in that frame.
const FRAME_CS: u64 = 8;
const FRAME_SP: u64 = 24;

const USER_CS: u16 = 0x33;
const USER_32_CS: u16 = 0x23;

/// How a frame was left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Left {
    /// By a call: `ip` is a return address, and only `sp` and `bp` are known beside it.
    ByCall,
    /// By an interrupt, or by stopping the vCPU.
    InKernel,
    InUserMode {
        is_64_bit: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Cursor {
    pub(super) registers: Registers,
    pub(super) left: Left,
    /// The `struct pt_regs` that this frame was read from.
    saved_at: Option<u64>,
}

impl Cursor {
    pub(super) fn of(state: &VcpuState) -> Self {
        let (registers, is_64_bit) = (state.registers, state.is_64_bit);
        let left = match state.in_kernel {
            true => Left::InKernel,
            false => Left::InUserMode { is_64_bit },
        };
        Self {
            registers,
            left,
            saved_at: None,
        }
    }

    /// Of a task that has been switched out, by the `struct inactive_task_frame` at its saved SP.
    pub(super) fn switched_out(reader: &Reader, sp: u64) -> Option<Self> {
        const BP: u64 = 40;
        const RETURN_ADDRESS: u64 = 48;
        let registers = Registers {
            ip: reader.word(sp, RETURN_ADDRESS)?,
            sp: sp.wrapping_add(RETURN_ADDRESS + 8),
            bp: reader.word(sp, BP)?,
            ..Default::default()
        };
        Some(Self {
            registers,
            left: Left::ByCall,
            saved_at: None,
        })
    }

    /// All the registers, if entry code has saved them.
    pub(super) fn saved_registers(&self, reader: &Reader) -> Option<[u64; 16]> {
        let mut saved = [0; PT_REGS_SIZE as usize];
        (reader.fill(self.saved_at?, &mut saved) == saved.len())
            .then(|| SAVED_REGISTERS.map(|at| u64_at(&saved, at as usize).unwrap_or_default()))
    }

    pub(super) fn is_in_user_mode(&self) -> bool {
        matches!(self.left, Left::InUserMode { .. })
    }

    /// All of the kernel's code, its modules' included, lies in the last 2 GiB.
    pub(super) fn is_plausible(&self) -> bool {
        self.is_in_user_mode() || self.registers.ip >= KERNEL_MAP.start
    }

    /// An address within the instruction that the frame is at.
    pub(super) fn address(&self) -> u64 {
        let ip = self.registers.ip;
        ip.wrapping_sub((self.left == Left::ByCall).into())
    }

    /// The frame that `struct pt_regs` at this address was saved from.
    pub(super) fn from_saved(reader: &Reader, at: u64) -> Option<Self> {
        let others = Registers {
            bp: reader.word(at, SAVED_BP)?,
            dx: reader.word(at, SAVED_DX)?,
            di: reader.word(at, SAVED_DI)?,
            r10: reader.word(at, SAVED_R10)?,
            r13: reader.word(at, SAVED_R13)?,
            ..Default::default()
        };
        let frame = Self::interrupted(reader, at.wrapping_add(INTERRUPT_FRAME), others)?;
        Some(Self {
            saved_at: Some(at),
            ..frame
        })
    }

    fn interrupted(reader: &Reader, frame: u64, others: Registers) -> Option<Self> {
        let registers = Registers {
            ip: reader.word(frame, 0)?,
            sp: reader.word(frame, FRAME_SP)?,
            ..others
        };
        let left = match reader.field(frame, FRAME_CS)? {
            USER_CS => Left::InUserMode { is_64_bit: true },
            USER_32_CS => Left::InUserMode { is_64_bit: false },
            _ => Left::InKernel,
        };
        Some(Self {
            registers,
            left,
            saved_at: None,
        })
    }

    /// The caller by frame pointers. Entry code marks a pointer to saved registers with bit 0.
    pub(super) fn follow_frame_pointer(&self, reader: &Reader) -> Option<Self> {
        match self.registers.bp {
            bp if bp & 1 != 0 => Self::from_saved(reader, bp - 1),
            _ => self.follow(reader, Rule::FRAME_POINTER),
        }
    }

    pub(super) fn follow(&self, reader: &Reader, rule: Rule) -> Option<Self> {
        let own = &self.registers;
        let scratch = |value| (self.left != Left::ByCall).then_some(value);
        let offset = i64::from(rule.frame.1) as u64;
        let frame = match rule.frame.0 {
            Base::Sp => own.sp.wrapping_add(offset),
            Base::Bp => own.bp.wrapping_add(offset),
            Base::SpIndirect => reader.word(own.sp, 0)?.wrapping_add(offset),
            Base::BpIndirect => reader.word(own.bp, offset)?,
            Base::Dx => scratch(own.dx)?.wrapping_add(offset),
            Base::Di => scratch(own.di)?.wrapping_add(offset),
            Base::R10 => scratch(own.r10)?.wrapping_add(offset),
            Base::R13 => scratch(own.r13)?.wrapping_add(offset),
            Base::Undefined | Base::CallersSp => return None,
        };
        let mut caller = match rule.kind {
            Kind::Call => Self {
                registers: Registers {
                    ip: reader.word(frame.wrapping_sub(8), 0)?,
                    sp: frame,
                    ..*own
                },
                left: Left::ByCall,
                saved_at: None,
            },
            Kind::Registers => Self::from_saved(reader, frame)?,
            Kind::InterruptFrame => Self::interrupted(reader, frame, *own)?,
            Kind::End => return None,
        };
        let offset = i64::from(rule.saved_bp.1) as u64;
        match rule.saved_bp.0 {
            Base::CallersSp => caller.registers.bp = reader.word(frame, offset)?,
            Base::Bp => caller.registers.bp = reader.word(own.bp, offset)?,
            _ => {}
        }
        Some(caller).filter(|caller| caller != self)
    }
}
