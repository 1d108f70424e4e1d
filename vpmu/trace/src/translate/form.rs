//! Decides how each instruction is translated.

use iced_x86::{
    Code, CpuidFeature, Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic as M, OpKind,
    Register,
};
use vpmu_core::BranchKind;

/// Code is translated only below this, so that no edge leads to an address that is not canonical.
pub(super) const CODE_LIMIT: u64 = (1 << 47) - 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    /// It is copied, with any address that is relative to RIP made absolute.
    Plain,
    /// Jcc, by the low bits of its opcode.
    JumpIf(u8),
    /// LOOP, JRCXZ and their kin, which reach only 127 bytes.
    ShortJumpIf,
    Direct(BranchKind),
    Indirect(BranchKind),
}

/// Where the vendors differ, AMD's reading gives a 16-bit branch, which has no form.
pub(super) fn decoder(code: &[u8], address: u64) -> Decoder<'_> {
    Decoder::with_ip(64, code, address, DecoderOptions::AMD)
}

/// `None` if it must run at its own address, on the guest's own tables.
pub(super) fn form(instruction: &Instruction) -> Option<Form> {
    let is_near = instruction.op0_kind() == OpKind::NearBranch64;
    Some(match instruction.code() {
        _ if instruction.near_branch_target() >= CODE_LIMIT => return None,
        Code::Jmp_rel8_64 | Code::Jmp_rel32_64 => Form::Direct(BranchKind::Jump),
        Code::Call_rel32_64 => Form::Direct(BranchKind::Call),
        Code::Jmp_rm64 => Form::Indirect(BranchKind::Jump),
        Code::Call_rm64 => Form::Indirect(BranchKind::Call),
        Code::Retnq => Form::Indirect(BranchKind::Return),
        // The conditions are numbered from one, in the order of their opcodes.
        _ if is_near && instruction.is_jcc_short_or_near() => {
            Form::JumpIf(instruction.condition_code() as u8 - 1)
        }
        _ if is_near
            && (instruction.is_jcx_short() || instruction.is_loop() || instruction.is_loopcc()) =>
        {
            Form::ShortJumpIf
        }
        _ if instruction.flow_control() != FlowControl::Next => return None,
        _ if instruction.is_privileged() || could_tell(instruction) => return None,
        _ => Form::Plain,
    })
}

/// Whether it would act differently in the code cache.
fn could_tell(instruction: &Instruction) -> bool {
    match instruction.mnemonic() {
        // The cache has its own I/O privilege level, and its own descriptor tables.
        M::Pushf | M::Pushfq | M::Popf | M::Popfq => true,
        M::Sgdt | M::Sidt | M::Sldt | M::Str | M::Lar | M::Lsl | M::Verr | M::Verw => true,
        M::Lfs | M::Lgs | M::Lss => true,
        M::Mov | M::Pop => instruction.op0_register().is_segment_register(),
        // These store the address of the last x87 instruction.
        M::Fnstenv | M::Fnsave | M::Fxsave | M::Fxsave64 | M::Xsave | M::Xsave64 => true,
        M::Xsavec | M::Xsavec64 | M::Xsaveopt | M::Xsaveopt64 => true,
        // After these, code that has been changed in any way must run in its new form.
        M::Cpuid | M::Serialize => true,
        // The counts must be up to date.
        M::Rdpmc => true,
        M::Enclu => true,
        _ => false,
    }
}

pub(super) fn is_x87(instruction: &Instruction) -> bool {
    use CpuidFeature::{FPU, FPU287, FPU387};
    (instruction.cpuid_features().iter()).any(|feature| matches!(feature, FPU | FPU287 | FPU387))
}

/// Makes a RIP-relative operand's address that of a register which the instruction does not
/// otherwise use, and returns that register's number. `displacement` is that field's offset.
pub(super) fn rebase(instruction: &Instruction, bytes: &mut [u8], displacement: usize) -> u8 {
    bytes[displacement..][..4].fill(0);
    // RSI, RDI and RBP are never implied beside such an operand, which leaves room for only two
    // more. A prefix may turn them into R14, R15 and R13.
    let free = [6, 7, 5].into_iter().find_map(|number| {
        let modrm = &mut bytes[displacement - 1];
        *modrm = *modrm & 0x38 | 0x80 | number;
        let base = decoder(bytes, 0).decode().memory_base().full_register();
        let is_base = |place| instruction.op_register(place).full_register() == base;
        (!(0..instruction.op_count()).any(is_base)).then_some(base)
    });
    free.map_or(0, Register::number) as u8
}
