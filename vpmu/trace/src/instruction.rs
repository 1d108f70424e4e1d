//! What a VMM must know of an instruction that it has the CPU run.

use iced_x86::{Code, Decoder, DecoderOptions, Mnemonic};
use vpmu_core::BranchKind;

/// The longest instruction.
pub(crate) const LONGEST: usize = 15;

/// One decoded instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instruction {
    /// In bytes.
    pub length: u8,
    /// What sets it apart.
    pub class: Class,
}

/// Kinds of instruction. A size is that of the operand, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "most are named after their instruction")]
pub enum Class {
    /// A near jump, call or return.
    Branch {
        is_conditional: bool,
    },
    /// INT and its kin.
    Interrupt,
    /// A string instruction that traps after each repetition.
    Repeated,
    PushFlags,
    PopFlags,
    InterruptReturn {
        size: u8,
    },
    SystemCall,
    SystemReturn {
        size: u8,
    },
    /// Any other that can change CS.
    Far,
    /// STI, and loads of SS.
    DelaysInterrupts,
    Halt,
    SetsDebugRegister,
    Other,
}

impl Instruction {
    /// How many bytes [`decode`](Self::decode) may need.
    pub const LONGEST: usize = LONGEST;

    /// The first in `code`, which has 16, 32 or 64 `bits`. One that is not valid is `Other`.
    pub fn decode(code: &[u8], bits: u32) -> Self {
        let decoded = Decoder::new(bits, code, DecoderOptions::NONE).decode();
        Self {
            length: decoded.len() as u8,
            class: classify(&decoded),
        }
    }

    /// The same instruction's kind, if it is a near branch.
    pub fn branch_kind(code: &[u8], bits: u32) -> Option<BranchKind> {
        let decoded = Decoder::new(bits, code, DecoderOptions::NONE).decode();
        let Class::Branch { is_conditional } = classify(&decoded) else {
            return None;
        };
        Some(match decoded.mnemonic() {
            _ if is_conditional => BranchKind::Conditional,
            Mnemonic::Call => BranchKind::Call,
            Mnemonic::Ret => BranchKind::Return,
            _ => BranchKind::Jump,
        })
    }

    /// The offsets of the instructions in 64-bit `code` by which a kernel can return to user mode.
    pub fn returns_in(code: &[u8]) -> impl Iterator<Item = usize> {
        let is_return = |decoded: &iced_x86::Instruction| {
            matches!(
                classify(decoded),
                Class::InterruptReturn { .. } | Class::SystemReturn { .. }
            )
        };
        let instructions = Decoder::new(64, code, DecoderOptions::NONE).into_iter();
        instructions
            .filter(is_return)
            .map(|decoded| decoded.ip() as usize)
    }
}

fn classify(decoded: &iced_x86::Instruction) -> Class {
    use Mnemonic as M;
    let is_far = decoded.is_call_far()
        || decoded.is_call_far_indirect()
        || decoded.is_jmp_far()
        || decoded.is_jmp_far_indirect();
    let is_conditional = decoded.is_jcc_short_or_near()
        || decoded.is_jcx_short()
        || decoded.is_loop()
        || decoded.is_loopcc();
    match decoded.mnemonic() {
        _ if is_far => Class::Far,
        _ if is_conditional => Class::Branch { is_conditional },
        M::Jmp | M::Call | M::Ret => Class::Branch { is_conditional },
        M::Int | M::Int1 | M::Int3 | M::Into => Class::Interrupt,
        M::Retf | M::Sysenter | M::Sysexit | M::Sysexitq => Class::Far,
        M::Pushf | M::Pushfd | M::Pushfq => Class::PushFlags,
        M::Popf | M::Popfd | M::Popfq => Class::PopFlags,
        M::Iret => Class::InterruptReturn { size: 2 },
        M::Iretd => Class::InterruptReturn { size: 4 },
        M::Iretq => Class::InterruptReturn { size: 8 },
        M::Syscall => Class::SystemCall,
        M::Sysret => Class::SystemReturn { size: 4 },
        M::Sysretq => Class::SystemReturn { size: 8 },
        M::Sti => Class::DelaysInterrupts,
        M::Mov | M::Pop if decoded.op0_register() == iced_x86::Register::SS => {
            Class::DelaysInterrupts
        }
        M::Hlt => Class::Halt,
        _ if matches!(decoded.code(), Code::Mov_dr_r32 | Code::Mov_dr_r64) => {
            Class::SetsDebugRegister
        }
        _ if decoded.is_string_instruction()
            && (decoded.has_rep_prefix() || decoded.has_repne_prefix()) =>
        {
            Class::Repeated
        }
        _ => Class::Other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_within_another_instruction_are_no_return() {
        // mov $0xcf48, %eax; iretq; ret; sysretq
        let code = [0xb8, 0x48, 0xcf, 0, 0, 0x48, 0xcf, 0xc3, 0x48, 0x0f, 0x07];
        assert_eq!(Vec::from_iter(Instruction::returns_in(&code)), [5, 8]);
    }
}
