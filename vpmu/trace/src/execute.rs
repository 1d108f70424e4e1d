//! Runs one op. One that gives up has changed nothing, bar a string's finished repetitions.

use crate::alu::{self, CARRY, DIRECTION, INTERRUPTS, Outcome, STATUS, ZERO_FLAG, flag};
use crate::mmu::Mmu;
use crate::op::{Bit, Kind, Op, Operand, SLOTS, Size};

const RAX: u8 = 0;
const RCX: u8 = 1;
const RDX: u8 = 2;
const RSP: u8 = 4;
const RBP: u8 = 5;
const RSI: u8 = 6;
const RDI: u8 = 7;

/// The CPU does the next one, which lets interrupts in.
const MOST_REPETITIONS: usize = 16 << 10;

/// Where to go on.
#[derive(Clone, Copy)]
pub(crate) enum Flow {
    Next,
    /// To the next instruction, with interrupts held off until that is done.
    NextInShadow,
    NotTaken,
    Taken(u64),
}

pub(crate) struct Core<'m> {
    pub(crate) slots: [u64; SLOTS],
    pub(crate) flags: u64,
    /// The size of addresses and stack slots.
    pub(crate) word: Size,
    pub(crate) is_ring_0: bool,
    pub(crate) mmu: Mmu<'m>,
}

impl Core<'_> {
    #[inline(always)]
    fn get(&self, slot: u8) -> u64 {
        self.slots[usize::from(slot) % SLOTS]
    }

    #[inline(always)]
    fn set(&mut self, slot: u8, size: Size, value: u64) {
        let place = &mut self.slots[usize::from(slot) % SLOTS];
        *place = match size {
            Size::Quad | Size::Double => size.cut(value),
            Size::Word | Size::Byte => *place ^ size.cut(*place ^ value),
        };
    }

    #[inline(always)]
    fn offset(&self, Op { address, .. }: &Op) -> u64 {
        let sum = self
            .get(address.base)
            .wrapping_add(self.get(address.index) << address.scale);
        address.size.cut(sum.wrapping_add(address.displacement))
    }

    #[inline(always)]
    fn address(&self, op: &Op) -> u64 {
        self.offset(op).wrapping_add(self.get(op.address.segment))
    }

    #[inline(always)]
    fn read(&mut self, op: &Op, operand: Operand, size: Size) -> Option<u64> {
        match operand {
            Operand::Register(slot) => Some(size.cut(self.get(slot))),
            Operand::HighByte(slot) => Some(self.get(slot) >> 8 & 0xff),
            Operand::Immediate => Some(size.cut(op.immediate)),
            Operand::Memory => self.mmu.load(self.address(op), size),
        }
    }

    #[inline(always)]
    fn source(&mut self, op: &Op) -> Option<u64> {
        self.read(op, op.from, op.from_size)
    }

    #[inline(always)]
    fn write(&mut self, op: &Op, operand: Operand, value: u64) -> Option<()> {
        match operand {
            Operand::Register(slot) => self.set(slot, op.size, value),
            Operand::HighByte(slot) => {
                self.set(slot, Size::Word, value << 8 | self.get(slot) & 0xff)
            }
            Operand::Memory => self.mmu.store(self.address(op), op.size, value)?,
            Operand::Immediate => return None,
        }
        Some(())
    }

    #[inline(always)]
    fn set_status(&mut self, status: u64) {
        self.flags = self.flags & !STATUS | status;
    }

    /// Sets the flags by what `compute` makes of both operands.
    #[inline(always)]
    fn compare(&mut self, op: &Op, compute: impl FnOnce(u64, u64) -> Outcome) -> Option<()> {
        let (_, status) = compute(self.read(op, op.to, op.size)?, self.source(op)?);
        self.set_status(status);
        Some(())
    }

    /// The same, and keeps the result.
    #[inline(always)]
    fn combine(&mut self, op: &Op, compute: impl FnOnce(u64, u64) -> Outcome) -> Option<()> {
        let (value, status) = compute(self.read(op, op.to, op.size)?, self.source(op)?);
        self.write(op, op.to, value)?;
        self.set_status(status);
        Some(())
    }

    #[inline(always)]
    fn push(&mut self, value: u64) -> Option<()> {
        let top = self.word.cut(self.get(RSP).wrapping_sub(self.word.bytes()));
        self.mmu.store(top, self.word, value)?;
        self.set(RSP, self.word, top);
        Some(())
    }

    /// Pops the slot that `register` points to, if `accept` takes it.
    #[inline(always)]
    fn pop(&mut self, register: u8, accept: impl FnOnce(&Self, u64) -> bool) -> Option<u64> {
        let top = self.word.cut(self.get(register));
        let value = self
            .mmu
            .load(top, self.word)
            .filter(|&value| accept(self, value))?;
        self.set(RSP, self.word, top.wrapping_add(self.word.bytes()));
        Some(value)
    }

    #[inline(always)]
    pub(crate) fn execute(&mut self, op: &Op) -> Option<Flow> {
        // The usual sizes each get a copy of the code, in which they are constants.
        match (op.size, op.from_size) {
            (Size::Quad, Size::Quad) => self.execute_sized(op, Size::Quad, Size::Quad),
            (Size::Double, Size::Double) => self.execute_sized(op, Size::Double, Size::Double),
            (size, from_size) => self.execute_sized(op, size, from_size),
        }
    }

    #[inline(always)]
    fn execute_sized(&mut self, decoded: &Op, size: Size, from_size: Size) -> Option<Flow> {
        let op = &Op {
            size,
            from_size,
            ..*decoded
        };
        let flags = self.flags;
        let keeping_carry = |(value, status): Outcome| (value, status & !CARRY | flags & CARRY);
        match op.kind {
            Kind::Nothing => {}
            Kind::Move => {
                let value = self.source(op)?;
                self.write(op, op.to, value)?;
            }
            Kind::MoveSigned => {
                let value = op.from_size.signed(self.source(op)?);
                self.write(op, op.to, value as u64)?;
            }
            Kind::MoveIf(condition) => self.combine(op, |old, new| {
                (
                    if alu::holds(condition, flags) {
                        new
                    } else {
                        old
                    },
                    flags & STATUS,
                )
            })?,
            Kind::SetIf(condition) => self.write(op, op.to, alu::holds(condition, flags).into())?,
            Kind::LoadAddress => self.write(op, op.to, self.offset(op))?,
            Kind::Add => self.combine(op, |a, b| alu::add(size, a, b, 0))?,
            Kind::Subtract => self.combine(op, |a, b| alu::subtract(size, a, b, 0))?,
            Kind::Compare => self.compare(op, |a, b| alu::subtract(size, a, b, 0))?,
            Kind::And => self.combine(op, |a, b| alu::logic(size, a & b))?,
            Kind::Or => self.combine(op, |a, b| alu::logic(size, a | b))?,
            Kind::Xor => self.combine(op, |a, b| alu::logic(size, a ^ b))?,
            Kind::Test => self.compare(op, |a, b| alu::logic(size, a & b))?,
            Kind::Increment => self.combine(op, |a, _| keeping_carry(alu::add(size, a, 1, 0)))?,
            Kind::Decrement => {
                self.combine(op, |a, _| keeping_carry(alu::subtract(size, a, 1, 0)))?
            }
            Kind::Shift(kind) => {
                self.combine(op, |a, count| alu::shift(kind, size, a, count, flags))?
            }
            Kind::Push => {
                let value = self.source(op)?;
                self.push(value)?;
            }
            Kind::Pop => {
                let value = self.pop(RSP, |_, _| true)?;
                self.write(op, op.to, value)?;
            }
            Kind::JumpIf(condition) if alu::holds(condition, flags) => {
                return Some(Flow::Taken(op.immediate));
            }
            Kind::JumpIf(_) => return Some(Flow::NotTaken),
            Kind::Jump | Kind::Call => {
                let target = self
                    .source(op)
                    .filter(|&target| self.mmu.is_canonical(target))?;
                if op.kind == Kind::Call {
                    self.push(op.next)?;
                }
                return Some(Flow::Taken(target));
            }
            Kind::Return => {
                return self
                    .pop(RSP, |core, target| core.mmu.is_canonical(target))
                    .map(Flow::Taken);
            }
            _ => return self.execute_rare(decoded),
        }
        Some(Flow::Next)
    }

    /// Apart, to keep the loop over the common ones small.
    #[inline(never)]
    fn execute_rare(&mut self, op: &Op) -> Option<Flow> {
        let (size, flags) = (op.size, self.flags);
        let status = flags & STATUS;
        match op.kind {
            Kind::Exchange => {
                let (first, second) = (self.read(op, op.to, size)?, self.source(op)?);
                self.write(op, op.to, second)?;
                self.write(op, op.from, first)?;
            }
            Kind::SwapBytes => self.combine(op, |a, _| (size.raise(a).swap_bytes(), status))?,
            Kind::SpreadSign => self.set(RDX, size, (size.signed(self.get(RAX)) >> 63) as u64),
            Kind::AddWithCarry => self.combine(op, |a, b| alu::add(size, a, b, flags & CARRY))?,
            Kind::SubtractWithBorrow => {
                self.combine(op, |a, b| alu::subtract(size, a, b, flags & CARRY))?
            }
            Kind::Negate => self.combine(op, |a, _| alu::subtract(size, 0, a, 0))?,
            Kind::Not => self.combine(op, |a, _| (!a, status))?,
            Kind::Bit(change) => {
                let compute = |value: u64, place: u64| {
                    let bit = 1 << (place % u64::from(size.bits()));
                    let changed = match change {
                        Bit::Test | Bit::Set => value | bit,
                        Bit::Reset => value & !bit,
                        Bit::Complement => value ^ bit,
                    };
                    (changed, status & !CARRY | flag(CARRY, value & bit != 0))
                };
                match change {
                    Bit::Test => self.compare(op, compute)?,
                    _ => self.combine(op, compute)?,
                }
            }
            Kind::ScanForward | Kind::ScanReverse => {
                // What a zero does to the result differs between CPUs.
                let value = self.source(op).filter(|&value| value != 0)?;
                let place = if op.kind == Kind::ScanForward {
                    value.trailing_zeros()
                } else {
                    value.ilog2()
                };
                self.combine(op, |_, _| (place.into(), 0))?;
            }
            Kind::TrailingZeros => self.combine(op, |_, value| {
                let zeros = value.trailing_zeros().min(size.bits());
                (
                    zeros.into(),
                    flag(CARRY, value == 0) | flag(ZERO_FLAG, zeros == 0),
                )
            })?,
            Kind::CountOnes => self.combine(op, |_, value| {
                (value.count_ones().into(), flag(ZERO_FLAG, value == 0))
            })?,
            Kind::Multiply => self.combine(op, |a, b| alu::multiply(size, a, b, true).0)?,
            Kind::MultiplyByImmediate => {
                self.combine(op, |_, b| alu::multiply(size, op.immediate, b, true).0)?
            }
            Kind::WideMultiply { is_signed } => {
                let ((low, status), high) =
                    alu::multiply(size, self.get(RAX), self.source(op)?, is_signed);
                self.set(RAX, size, low);
                self.set(RDX, size, high);
                self.set_status(status);
            }
            Kind::Divide { is_signed } => {
                let [high, low] = [RDX, RAX].map(|half| size.cut(self.get(half)));
                let (quotient, remainder) =
                    alu::divide(size, high, low, self.source(op)?, is_signed)?;
                self.set(RAX, size, quotient);
                self.set(RDX, size, remainder);
            }
            Kind::Leave => {
                let frame = self.pop(RBP, |_, _| true)?;
                self.set(RBP, size, frame);
            }
            Kind::PushFlags => self.push(flags)?,
            Kind::PopFlags => {
                let ours = STATUS | DIRECTION | flag(INTERRUPTS, self.is_ring_0);
                self.flags = self.pop(RSP, |_, popped| (popped ^ flags) & !ours == 0)?;
            }
            Kind::ClearFlag | Kind::SetFlag if op.immediate == INTERRUPTS && !self.is_ring_0 => {
                return None;
            }
            Kind::ClearFlag => self.flags &= !op.immediate,
            Kind::SetFlag => {
                self.flags |= op.immediate;
                if op.immediate == INTERRUPTS {
                    return Some(Flow::NextInShadow);
                }
            }
            Kind::String { repeats: false } => self.move_element(op)?,
            Kind::String { repeats: true } => self.repeat(op)?,
            _ => return None,
        }
        Some(Flow::Next)
    }

    fn repeat(&mut self, op: &Op) -> Option<()> {
        for _ in 0..MOST_REPETITIONS {
            let Some(left) = self.word.cut(self.get(RCX)).checked_sub(1) else {
                return Some(());
            };
            self.move_element(op)?;
            self.set(RCX, self.word, left);
        }
        None
    }

    fn move_element(&mut self, op: &Op) -> Option<()> {
        let [from, to] = [RSI, RDI].map(|pointer| self.word.cut(self.get(pointer)));
        let is_copy = op.from == Operand::Memory;
        let value = if is_copy {
            self.mmu.load(from, op.size)?
        } else {
            self.get(RAX)
        };
        self.mmu.store(to, op.size, value)?;
        let stride = match self.flags & DIRECTION {
            0 => op.size.bytes(),
            _ => op.size.bytes().wrapping_neg(),
        };
        self.set(RDI, self.word, to.wrapping_add(stride));
        if is_copy {
            self.set(RSI, self.word, from.wrapping_add(stride));
        }
        Some(())
    }
}
