//! Writes translations.
//!
//! A block is a copy of the program's instructions, up to an unconditional branch. Each way out of
//! it is an edge, which logs and counts what has run, and then jumps to the next block. Edges
//! change no flag, and write nothing to the program's memory but a call's return address.
//!
//! An instruction's effect on the program is one instruction here too. A vCPU that stops before
//! that is put back at the instruction, and one that stops after it has the rest of its edge done
//! by the VMM.

use iced_x86::{Code, Instruction};
use vpmu_core::BranchKind;

use super::form::{Form, decoder, form, is_x87, rebase};
use super::layout::{
    BORROWED, BUDGET, BUDGET_BITS, CODE, EDGE_COUNTS, LOG_HEAD, LOOKUP, OUT, RECORD_SIZE, SITE,
    TAKEN, TARGET,
};
use super::point::{Point, Points, Purpose, Resume};
use crate::Outputs;
use crate::instruction::LONGEST;

/// The most instructions in a block.
pub(super) const BLOCK_LENGTH: u8 = 64;
/// More than any block and its lookup check can take.
pub(super) const BLOCK_SIZE: u32 = 16 << 10;

const RAX: u8 = 0;
const RCX: u8 = 1;
const JMP: u8 = 0xe9;
const JRCXZ: u8 = 0xe3;
const JMP_SIZE: u32 = 5;

/// A `JMP` that is to be put at the offset `from`.
pub(super) fn jump(from: u32, to: u32) -> [u8; JMP_SIZE as usize] {
    let [a, b, c, d] = to.wrapping_sub(from + JMP_SIZE).to_le_bytes();
    [JMP, a, b, c, d]
}

pub(super) struct Emitter<'a> {
    /// The offset in the arena at which `code` will be.
    start: u32,
    pub(super) code: Vec<u8>,
    points: &'a mut Points,
    /// What holds at the end of `code`.
    state: Point,
    port: u8,
    outputs: Outputs,
    pub(super) has_x87: bool,
}

impl<'a> Emitter<'a> {
    pub(super) fn new(start: u32, points: &'a mut Points, port: u8, outputs: Outputs) -> Self {
        Self {
            code: Vec::with_capacity(1024),
            state: Point::new(Resume::InData),
            has_x87: false,
            start,
            points,
            port,
            outputs,
        }
    }

    /// The block at the start of `source`, which the program has at `address`. Returns the address
    /// of its end.
    pub(super) fn block(&mut self, source: &[u8], address: u64) -> u64 {
        let mut decoder = decoder(source, address);
        // For each conditional branch: where its jump ends, and the state once it is taken.
        let mut taken = Vec::new();
        self.mark(|state| {
            *state = Point {
                block: address,
                ..Point::new(Resume::At(address))
            }
        });
        let end = loop {
            let (position, instruction) = (decoder.position(), decoder.decode());
            let bytes = &source[position..decoder.position()];
            let target = Resume::At(instruction.near_branch_target());
            match form(&instruction).filter(|_| self.state.instructions < BLOCK_LENGTH) {
                None => break address + position as u64,
                Some(Form::Plain) => {
                    let displacement = decoder
                        .get_constant_offsets(&instruction)
                        .displacement_offset();
                    self.plain(&instruction, bytes, displacement);
                }
                Some(form @ (Form::JumpIf(_) | Form::ShortJumpIf)) => {
                    self.state.conditional += 1;
                    let if_taken = self.after_branch(&instruction, BranchKind::Conditional, target);
                    if let Form::JumpIf(condition) = form {
                        self.put(&[0x0f, 0x80 | condition, 0, 0, 0, 0]);
                        self.finish(&instruction);
                    } else {
                        // Over a jump that goes over the jump to the edge.
                        self.put(&bytes[..bytes.len() - 1]);
                        self.put(&[2]);
                        self.finish(&instruction);
                        let if_not_taken = self.state;
                        self.put(&[0xeb, JMP_SIZE as u8]);
                        self.mark(|state| *state = if_taken);
                        self.put(&jump(0, 0));
                        self.mark(|state| *state = if_not_taken);
                    }
                    taken.push((self.code.len(), if_taken));
                }
                Some(Form::Direct(kind)) => {
                    if kind == BranchKind::Call {
                        self.push_return_address(&instruction);
                    }
                    let after = self.after_branch(&instruction, kind, target);
                    self.mark(|state| *state = after);
                    break instruction.next_ip();
                }
                Some(Form::Indirect(kind)) => {
                    self.indirect(&instruction, bytes, kind);
                    break instruction.next_ip();
                }
            }
        };
        self.edge();
        for (end, after) in taken {
            let distance = (self.code.len() - end) as u32;
            self.code[end - 4..end].copy_from_slice(&distance.to_le_bytes());
            self.mark(|state| *state = after);
            self.edge();
        }
        end
    }

    /// The end of every chain of checks.
    pub(super) fn miss(&mut self) {
        self.mark(|state| {
            *state = Point::new(Resume::InData);
            (state.borrowed, state.purpose) = ([Some(RCX), Some(RAX)], Purpose::Miss);
        });
        self.put(&[OUT, self.port]);
    }

    /// Goes to `block` if the indirect branch is to `target`, and otherwise to the `next` check.
    pub(super) fn check(&mut self, target: u64, block: u32, next: u32) {
        self.mark(|state| {
            *state = Point::new(Resume::InData);
            state.borrowed = [Some(RCX), Some(RAX)];
        });
        self.load(RCX, TARGET);
        self.set(RAX, target.wrapping_neg());
        self.add_rax_to_rcx();
        self.put(&[JRCXZ, JMP_SIZE as u8]);
        self.put(&jump(self.here(), next));
        self.load(RCX, BORROWED[0]);
        self.load(RAX, BORROWED[1]);
        self.put(&jump(self.here(), block));
    }

    fn plain(&mut self, instruction: &Instruction, bytes: &[u8], displacement: usize) {
        self.has_x87 |= is_x87(instruction);
        let address = instruction.memory_displacement64();
        if !instruction.is_ip_rel_memory_operand() {
            self.put(bytes);
        } else if instruction.code() == Code::Lea_r64_m {
            self.set(instruction.op0_register().number() as u8, address);
        } else {
            let mut copy = [0; LONGEST];
            let copy = &mut copy[..bytes.len()];
            copy.copy_from_slice(bytes);
            let base = rebase(instruction, copy, displacement);
            self.borrow(0, base);
            self.set(base, address);
            self.put(copy);
            self.finish(instruction);
            self.load(base, BORROWED[0]);
            return self.mark(|state| state.borrowed[0] = None);
        }
        self.finish(instruction);
    }

    fn indirect(&mut self, instruction: &Instruction, bytes: &[u8], kind: BranchKind) {
        self.points.push_site(self.here(), instruction.ip(), kind);
        self.on_data(&[0xc7], 0, SITE, &self.here().to_le_bytes());
        self.borrow(0, RCX);
        match kind {
            // POP RCX
            BranchKind::Return => self.put(&[0x59]),
            _ => self.load_operand(instruction, bytes),
        }
        if kind != BranchKind::Call {
            let after = self.after_branch(instruction, kind, Resume::InRcx);
            self.mark(|state| *state = after);
        }
        self.store(TARGET, RCX);
        if kind == BranchKind::Call {
            self.push_return_address(instruction);
            self.state = self.after_branch(instruction, kind, Resume::InData);
        }
        self.mark(|state| state.resume = Resume::InData);
    }

    /// Turns an indirect `JMP` or `CALL` into a `MOV` of its operand to RCX.
    fn load_operand(&mut self, instruction: &Instruction, bytes: &[u8]) {
        let opcode = bytes.iter().take_while(|&&byte| byte != 0xff).count();
        let (prefixes, modrm, rest) = (&bytes[..opcode], bytes[opcode + 1], &bytes[opcode + 2..]);
        let is_relative = instruction.is_ip_rel_memory_operand();
        if is_relative {
            self.set(RCX, instruction.memory_displacement64());
        }
        // Segments and the address size still apply. BND does not.
        let is_kept =
            |prefix: &&u8| matches!(prefix, 0x26 | 0x2e | 0x36 | 0x3e | 0x64 | 0x65 | 0x67);
        let mut kept = Vec::from_iter(prefixes.iter().filter(is_kept).copied());
        // A REX prefix must fit into the longest instruction.
        kept.drain(..kept.len().saturating_sub(LONGEST - 3 - rest.len()));
        self.put(&kept);
        if is_relative {
            return self.put(&[0x48, 0x8b, RCX << 3 | RCX]);
        }
        let rex = prefixes.last().filter(|&&prefix| prefix >> 4 == 4);
        self.put(&[
            0x48 | rex.map_or(0, |rex| rex & 3),
            0x8b,
            modrm & !0x38 | RCX << 3,
        ]);
        self.put(rest);
    }

    fn push_return_address(&mut self, instruction: &Instruction) {
        self.borrow(0, RCX);
        self.set(RCX, instruction.next_ip());
        // PUSH RCX
        self.put(&[0x51]);
    }

    /// The state once this branch has been taken.
    fn after_branch(&self, instruction: &Instruction, kind: BranchKind, resume: Resume) -> Point {
        Point {
            instructions: self.state.instructions + 1,
            uncounted: Some(kind),
            unlogged: self.outputs.branches.then_some(instruction.ip()),
            resume,
            ..self.state
        }
    }

    /// The instruction is done, and the next one follows.
    fn finish(&mut self, instruction: &Instruction) {
        self.mark(|state| {
            state.resume = Resume::At(instruction.next_ip());
            state.instructions += 1;
        });
    }

    /// Pays what the state owes, and goes on if the budget lasts for another block.
    fn edge(&mut self) {
        let Point {
            resume,
            instructions,
            conditional,
            uncounted,
            unlogged,
            ..
        } = self.state;
        self.borrow(0, RCX);
        if !matches!(resume, Resume::At(_)) {
            self.borrow(1, RAX);
        }
        if let Some(from) = unlogged {
            self.log(from, resume);
            self.mark(|state| state.unlogged = None);
        }
        if self.outputs.blocks {
            self.add(EDGE_COUNTS + 8 * self.points.edges.len() as u32, 1);
            self.points.edges.push(self.state);
            self.mark(|state| (state.is_profiled, state.uncounted) = (true, None));
        } else if let Some(kind) = uncounted {
            self.add(TAKEN + 8 * kind as u32, 1);
            self.mark(|state| state.uncounted = None);
        }
        self.add(
            BUDGET,
            (i32::from(conditional) << BUDGET_BITS) - i32::from(instructions),
        );
        self.mark(|state| (state.instructions, state.conditional) = (0, 0));

        // MOVZX of the budget's third byte.
        self.on_data(&[0x0f, 0xb6], RCX, BUDGET + 2, &[]);
        self.put(&[JRCXZ, 0]);
        let skipped = self.code.len();
        if matches!(resume, Resume::At(_)) {
            self.load(RCX, BORROWED[0]);
            self.mark(|state| state.purpose = Purpose::Link);
            self.put(&[OUT, self.port, 0xcc, 0xcc, 0xcc]);
            self.mark(|state| state.purpose = Purpose::Other);
        } else {
            self.look_up();
        }
        self.code[skipped - 1] = (self.code.len() - skipped) as u8;
        self.put(&[OUT, self.port]);
    }

    fn log(&mut self, from: u64, to: Resume) {
        self.load(RCX, LOG_HEAD);
        self.store_at_rcx(0, from);
        if let Resume::At(to) = to {
            self.store_at_rcx(8, to);
        } else {
            self.load(RAX, TARGET);
            // MOV [RCX + 8], RAX
            self.put(&[0x48, 0x89, 0x41, 8]);
        }
        self.add_to_rcx(RECORD_SIZE as i32);
        self.store(LOG_HEAD, RCX);
    }

    /// Jumps to the first check for the target's low 16 bits.
    fn look_up(&mut self) {
        // MOVZX ECX, WORD [TARGET]; LEA RAX, [CODE]; MOV ECX, [RAX + 4 * RCX + LOOKUP - CODE]
        self.on_data(&[0x0f, 0xb7], RCX, TARGET, &[]);
        self.on_data(&[0x48, 0x8d], RAX, CODE, &[]);
        self.put(&[0x8b, 0x8c, 0x88]);
        self.put(&LOOKUP.wrapping_sub(CODE).to_le_bytes());
        self.add_rax_to_rcx();
        // JMP RCX
        self.put(&[0xff, 0xe1]);
    }

    fn borrow(&mut self, slot: usize, register: u8) {
        if self.state.borrowed[slot].is_none() {
            self.store(BORROWED[slot], register);
            self.mark(|state| state.borrowed[slot] = Some(register));
        }
    }

    fn mark(&mut self, change: impl FnOnce(&mut Point)) {
        change(&mut self.state);
        self.state.offset = self.here();
        self.points.push(self.state);
    }

    pub(super) fn here(&self) -> u32 {
        self.start + self.code.len() as u32
    }

    fn put(&mut self, bytes: &[u8]) {
        self.code.extend_from_slice(bytes);
    }

    /// An instruction whose memory operand is at this offset of the arena.
    fn on_data(&mut self, opcode: &[u8], register: u8, offset: u32, immediate: &[u8]) {
        self.put(opcode);
        self.put(&[(register & 7) << 3 | 5]);
        let end = self.here() + 4 + immediate.len() as u32;
        self.put(&offset.wrapping_sub(end).to_le_bytes());
        self.put(immediate);
    }

    fn load(&mut self, register: u8, offset: u32) {
        self.on_data(&[0x48 | register >> 3 << 2, 0x8b], register, offset, &[]);
    }

    fn store(&mut self, offset: u32, register: u8) {
        self.on_data(&[0x48 | register >> 3 << 2, 0x89], register, offset, &[]);
    }

    fn set(&mut self, register: u8, value: u64) {
        self.put(&[0x48 | register >> 3, 0xb8 | register & 7]);
        self.put(&value.to_le_bytes());
    }

    /// It takes effect with its last instruction.
    fn add(&mut self, offset: u32, amount: i32) {
        self.load(RCX, offset);
        self.add_to_rcx(amount);
        self.store(offset, RCX);
    }

    /// With `LEA`, which keeps the flags.
    fn add_to_rcx(&mut self, amount: i32) {
        self.put(&[0x48, 0x8d, 0x89]);
        self.put(&amount.to_le_bytes());
    }

    fn add_rax_to_rcx(&mut self) {
        self.put(&[0x48, 0x8d, 0x0c, 0x01]);
    }

    /// In two halves, which needs no register.
    fn store_at_rcx(&mut self, offset: u8, value: u64) {
        for (offset, half) in [(offset, value as u32), (offset + 4, (value >> 32) as u32)] {
            self.put(&[0xc7, 0x41, offset]);
            self.put(&half.to_le_bytes());
        }
    }
}
