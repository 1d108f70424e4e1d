//! Instructions, decoded into what is quick to run.

use iced_x86::ConditionCode;
use vpmu_core::BranchKind;

/// Slots after the general registers, which addresses use.
pub(crate) const ZERO: u8 = 16;
pub(crate) const FS_BASE: u8 = 17;
pub(crate) const GS_BASE: u8 = 18;
/// A power of two, so that a mask does for a bounds check.
pub(crate) const SLOTS: usize = 32;

/// The size of an operand, as the number of a 64-bit value's bits that it leaves unused.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Size {
    Byte = 56,
    Word = 48,
    Double = 32,
    Quad = 0,
}

impl Size {
    pub(crate) fn of(bytes: usize) -> Option<Self> {
        [Self::Byte, Self::Word, Self::Double, Self::Quad]
            .into_iter()
            .find(|size| size.bytes() == bytes as u64)
    }

    #[inline(always)]
    pub(crate) fn bits(self) -> u32 {
        64 - self as u32
    }

    #[inline(always)]
    pub(crate) fn bytes(self) -> u64 {
        u64::from(self.bits() / 8)
    }

    #[inline(always)]
    pub(crate) fn cut(self, value: u64) -> u64 {
        value & u64::MAX >> self as u32
    }

    #[inline(always)]
    pub(crate) fn signed(self, value: u64) -> i64 {
        (value as i64) << self as u32 >> self as u32
    }

    /// Moves the value's sign to bit 63.
    #[inline(always)]
    pub(crate) fn raise(self, value: u64) -> u64 {
        value << self as u32
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Operand {
    Register(u8),
    /// AH, CH, DH or BH.
    HighByte(u8),
    Memory,
    Immediate,
}

/// The sum of three slots, one of them scaled, and a displacement.
#[derive(Clone, Copy)]
pub(crate) struct Address {
    pub(crate) segment: u8,
    pub(crate) base: u8,
    pub(crate) index: u8,
    pub(crate) scale: u8,
    pub(crate) size: Size,
    pub(crate) displacement: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Shift {
    Left,
    Right,
    Arithmetic,
    RotateLeft,
    RotateRight,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Bit {
    Test,
    Set,
    Reset,
    Complement,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Nothing,
    Move,
    MoveSigned,
    MoveIf(ConditionCode),
    SetIf(ConditionCode),
    LoadAddress,
    Exchange,
    SwapBytes,
    /// CWD, CDQ and CQO.
    SpreadSign,
    Add,
    AddWithCarry,
    Subtract,
    SubtractWithBorrow,
    Compare,
    And,
    Or,
    Xor,
    Test,
    Increment,
    Decrement,
    Negate,
    Not,
    Shift(Shift),
    Bit(Bit),
    ScanForward,
    ScanReverse,
    TrailingZeros,
    CountOnes,
    Multiply,
    MultiplyByImmediate,
    WideMultiply {
        is_signed: bool,
    },
    Divide {
        is_signed: bool,
    },
    Push,
    Pop,
    Leave,
    PushFlags,
    PopFlags,
    ClearFlag,
    SetFlag,
    /// MOVS if its source is memory, and otherwise STOS.
    String {
        repeats: bool,
    },
    Jump,
    JumpIf(ConditionCode),
    Call,
    Return,
}

#[derive(Clone, Copy)]
pub(crate) struct Op {
    pub(crate) kind: Kind,
    pub(crate) to: Operand,
    pub(crate) from: Operand,
    pub(crate) size: Size,
    pub(crate) from_size: Size,
    pub(crate) length: u8,
    pub(crate) address: Address,
    pub(crate) immediate: u64,
    /// The address after it.
    pub(crate) next: u64,
}

impl Op {
    /// For one that has branched.
    pub(crate) fn branch_kind(&self) -> BranchKind {
        match self.kind {
            Kind::Jump => BranchKind::Jump,
            Kind::Call => BranchKind::Call,
            Kind::Return => BranchKind::Return,
            _ => BranchKind::Conditional,
        }
    }

    /// Whether the next instruction need not run after it.
    pub(crate) fn ends_a_block(&self) -> bool {
        matches!(self.kind, Kind::Jump | Kind::Call | Kind::Return)
    }
}
