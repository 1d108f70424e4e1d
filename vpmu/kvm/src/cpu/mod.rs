//! A stopped vCPU's registers and tables, and the few things that the CPU does with them
//! which we must do or undo by hand.

pub(crate) mod segment;

use crate::vcpu::Vcpu;
use kvm_bindings::{kvm_regs, kvm_segment, kvm_sregs};
use vm_memory::GuestMemoryMmap;
use vpmu_core::{BranchKind, LinearMemory, Rings};
use vpmu_guest::{AddressSpace, LinearAddress, PagingRegisters, VcpuState};
use vpmu_trace::Instruction;

use crate::error::Result;
use segment::Descriptor;

const CR0_PROTECTED: u64 = 1;
const RFLAGS_VIRTUAL_8086: u64 = 1 << 17;
const SELECTOR_IN_LDT: u16 = 1 << 2;

const MSR_KERNEL_GS_BASE: u32 = 0xc000_0102;
pub(crate) const RFLAGS_TRAP: u64 = 1 << 8;
pub(crate) const RFLAGS_RESUME: u64 = 1 << 16;
pub(crate) const GENERAL_PROTECTION: u8 = 13;

/// Where an exception came from, with its segments loaded.
pub(crate) struct Frame {
    pub(crate) rip: u64,
    pub(crate) rflags: u64,
    pub(crate) rsp: u64,
    pub(crate) cs: kvm_segment,
    pub(crate) ss: kvm_segment,
}

pub(crate) struct Cpu<'a> {
    pub(crate) regs: kvm_regs,
    pub(crate) sregs: kvm_sregs,
    pub(crate) space: AddressSpace<'a>,
    pub(crate) is_long_mode: bool,
    pub(crate) segments_changed: bool,
}

impl<'a> Cpu<'a> {
    pub(crate) fn read(vcpu: &dyn Vcpu, memory: &'a GuestMemoryMmap) -> Result<Self> {
        Ok(Self::new((vcpu.regs()?, vcpu.sregs()?), memory))
    }

    pub(crate) fn new((regs, sregs): (kvm_regs, kvm_sregs), memory: &'a GuestMemoryMmap) -> Self {
        let paging = segment::paging(&sregs);
        Self {
            space: AddressSpace::new(memory, paging),
            is_long_mode: paging.is_long_mode(),
            segments_changed: false,
            regs,
            sregs,
        }
    }

    pub(crate) fn write_back(&self, vcpu: &dyn Vcpu) -> Result<()> {
        if self.segments_changed {
            vcpu.set_sregs(&self.sregs)?;
        }
        vcpu.set_regs(&self.regs)
    }

    pub(crate) fn ring(&self) -> Rings {
        Rings::of(self.sregs.ss.dpl)
    }

    /// Whether the next instruction is IN or OUT. KVM itself steps over their string forms,
    /// which exit once for each item.
    pub(crate) fn is_at_port_instruction(&self) -> bool {
        const OPERAND_SIZE: u8 = 0x66;
        let byte = |offset| self.space.read(self.pc().plus(offset)).map(|[byte]| byte);
        let opcode = byte(u64::from(byte(0) == Some(OPERAND_SIZE)));
        matches!(opcode, Some(0xe4..=0xe7 | 0xec..=0xef))
    }

    pub(crate) fn is_64_bit(&self) -> bool {
        self.is_long_mode && self.sregs.cs.l == 1
    }

    pub(crate) fn paging(&self) -> PagingRegisters {
        segment::paging(&self.sregs)
    }

    pub(crate) fn is_canonical(&self, address: u64) -> bool {
        self.paging().is_canonical(address)
    }

    fn linear(&self, segment: &kvm_segment, offset: u64) -> LinearAddress {
        match self.is_64_bit() {
            true => LinearAddress(offset),
            false => LinearAddress(segment.base.wrapping_add(offset) & u64::from(u32::MAX)),
        }
    }

    /// The next instruction.
    pub(crate) fn instruction(&self) -> Instruction {
        Instruction::decode(&self.code_at(self.pc()), self.code_bits())
    }

    /// The kind of the near branch at `address`, if it has one.
    pub(crate) fn branch_kind_at(&self, address: LinearAddress) -> Option<BranchKind> {
        Instruction::branch_kind(&self.code_at(address), self.code_bits())
    }

    fn code_at(&self, address: LinearAddress) -> [u8; Instruction::LONGEST] {
        let mut code = [0; Instruction::LONGEST];
        // Those bytes that are on an absent page stay zero.
        self.space.read_into(address, &mut code);
        code
    }

    fn code_bits(&self) -> u32 {
        if self.is_64_bit() {
            64
        } else {
            16 << self.sregs.cs.db
        }
    }

    /// The registers that are needed to read the guest from outside.
    pub(crate) fn state(&self, vcpu: &dyn Vcpu) -> Result<VcpuState> {
        let Self { regs, sregs, .. } = self;
        let in_kernel = sregs.ss.dpl == 0;
        Ok(VcpuState {
            registers: vpmu_guest::Registers {
                ip: self.pc().0,
                sp: self.stack_top().0,
                bp: self.linear(&sregs.ss, regs.rbp).0,
                dx: regs.rdx,
                di: regs.rdi,
                r10: regs.r10,
                r13: regs.r13,
            },
            // Entry code runs for a while before it swaps the kernel's base in.
            kernel_gs_base: match in_kernel && (sregs.gs.base as i64) < 0 {
                true => sregs.gs.base,
                false => vcpu.msr(MSR_KERNEL_GS_BASE)?,
            },
            idt: sregs.idt.base,
            paging: segment::paging(sregs),
            is_64_bit: self.is_64_bit(),
            in_kernel,
        })
    }

    /// `None` in a mode that the interpreter does not have.
    pub(crate) fn interpreter_context(&self) -> Option<vpmu_trace::Context> {
        let sregs = &self.sregs;
        let is_flat = |segment: &kvm_segment, kind| {
            (
                segment.base,
                segment.limit,
                segment.db,
                segment.unusable,
                segment.type_ & 0xe,
            ) == (0, u32::MAX, 1, 0, kind)
        };
        let is_flat = is_flat(&sregs.cs, 0xa)
            && [sregs.ds, sregs.es, sregs.ss]
                .iter()
                .all(|data| is_flat(data, 2));
        let is_plain = self.regs.rflags & (RFLAGS_TRAP | RFLAGS_VIRTUAL_8086) == 0
            && sregs.cr0 & CR0_PROTECTED != 0;
        (is_plain && (self.is_64_bit() || is_flat)).then(|| vpmu_trace::Context {
            paging: segment::paging(sregs),
            is_64_bit: self.is_64_bit(),
            level: sregs.ss.dpl,
            fs_base: sregs.fs.base,
            gs_base: sregs.gs.base,
        })
    }

    pub(crate) fn registers(&self) -> vpmu_trace::Registers {
        let mut regs = self.regs;
        vpmu_trace::Registers {
            general: general(&mut regs).map(|register| *register),
            rip: regs.rip,
            rflags: regs.rflags,
        }
    }

    pub(crate) fn set_registers(&mut self, new: &vpmu_trace::Registers) {
        for (register, value) in general(&mut self.regs).into_iter().zip(new.general) {
            *register = value;
        }
        (self.regs.rip, self.regs.rflags) = (new.rip, new.rflags);
    }

    pub(crate) fn pc(&self) -> LinearAddress {
        self.code_address(&self.sregs.cs, self.regs.rip)
    }

    pub(crate) fn code_address(&self, cs: &kvm_segment, offset: u64) -> LinearAddress {
        match self.is_long_mode && cs.l == 1 {
            true => LinearAddress(offset),
            false => LinearAddress(cs.base.wrapping_add(offset) & u64::from(u32::MAX)),
        }
    }

    /// The size of a stack slot in a handler.
    pub(crate) fn word_size(&self) -> u64 {
        if self.is_long_mode { 8 } else { 4 }
    }

    fn stack_top(&self) -> LinearAddress {
        self.linear(&self.sregs.ss, self.regs.rsp)
    }

    /// Whether the flags at this offset from the top of the stack have the trap flag.
    pub(crate) fn has_trap_flag_on_stack(&self, offset: u64) -> bool {
        matches!(self.space.read(self.stack_top().plus(offset + 1)), Some([byte]) if byte & 1 != 0)
    }

    pub(crate) fn clear_trap_flag_on_stack(&self, offset: u64) {
        let place = self.stack_top().plus(offset + 1);
        if let Some([byte]) = self.space.read(place) {
            self.space.write(place, &[byte & !1]);
        }
    }

    pub(crate) fn stack_word(&self, index: u64) -> Option<u64> {
        let mut word = [0; 8];
        let place = self.stack_top().plus(index * self.word_size());
        self.space
            .read_into(place, &mut word[..self.word_size() as usize])?;
        Some(u64::from_le_bytes(word))
    }

    pub(crate) fn push(&mut self, value: u64) {
        self.regs.rsp = self.regs.rsp.wrapping_sub(self.word_size());
        // A guest whose handler has no stack is about to fault anyway.
        self.space.write(
            self.stack_top(),
            &value.to_le_bytes()[..self.word_size() as usize],
        );
    }

    /// The segment register as loading `selector` would leave it.
    pub(crate) fn segment(&self, selector: u16) -> Option<kvm_segment> {
        let (base, limit) = match selector & SELECTOR_IN_LDT {
            0 => (self.sregs.gdt.base, self.sregs.gdt.limit.into()),
            _ => (self.sregs.ldt.base, self.sregs.ldt.limit),
        };
        let place = LinearAddress(base).plus((selector & !7).into());
        let descriptor = self
            .space
            .read(place)
            .filter(|_| u32::from(selector | 7) <= limit)?;
        Some(Descriptor(u64::from_le_bytes(descriptor)).load(selector))
    }

    /// The first instruction of a vector's handler, if the IDT has an interrupt or trap gate for it.
    pub(crate) fn handler(&self, vector: u8) -> Option<LinearAddress> {
        const PRESENT_GATE: u8 = 0x8e;
        let size = 2 * self.word_size();
        let in_table = (u64::from(vector) + 1) * size - 1 <= self.sregs.idt.limit.into();
        if self.sregs.cr0 & CR0_PROTECTED == 0 || !in_table {
            return None;
        }
        let mut gate = [0; 16];
        let place = LinearAddress(self.sregs.idt.base).plus(u64::from(vector) * size);
        self.space.read_into(place, &mut gate[..size as usize])?;
        // Neither the gate's privilege level matters, nor whether it masks interrupts.
        if gate[5] & 0x9e != PRESENT_GATE {
            return None;
        }
        let cs = self.segment(u16::from_le_bytes([gate[2], gate[3]]))?;
        let offset = u64::from_le_bytes([0, 1, 6, 7, 8, 9, 10, 11].map(|index| gate[index]));
        Some(self.code_address(&cs, offset))
    }

    /// The frame of the exception whose handler is about to start, if its error code is zero.
    pub(crate) fn fault_frame(&self) -> Option<Frame> {
        let [error, rip, cs, rflags] = [0, 1, 2, 3].map(|index| self.stack_word(index));
        let (cs, rflags) = (cs? as u16, rflags?);
        if error? != 0 || rflags & RFLAGS_VIRTUAL_8086 != 0 {
            return None;
        }
        let keep_or_load = |current: kvm_segment, selector| match current.selector == selector {
            true => Some(current),
            false => self.segment(selector),
        };
        let (rsp, ss) = if self.is_long_mode || cs & 3 != self.sregs.cs.selector & 3 {
            (
                self.stack_word(4)?,
                keep_or_load(self.sregs.ss, self.stack_word(5)? as u16)?,
            )
        } else {
            (
                self.regs.rsp.wrapping_add(4 * self.word_size()),
                self.sregs.ss,
            )
        };
        let cs = keep_or_load(self.sregs.cs, cs)?;
        Some(Frame {
            rip: rip?,
            rflags,
            rsp,
            cs,
            ss,
        })
    }

    /// At the start of a long-mode handler that has no error code: the kernel that it interrupted.
    pub(crate) fn before_event<'m>(&self, memory: &'m GuestMemoryMmap) -> Option<Cpu<'m>> {
        let (rip, rsp) = (self.stack_word(0)?, self.stack_word(3)?);
        let regs = kvm_regs {
            rip,
            rsp,
            ..self.regs
        };
        self.is_long_mode
            .then(|| Cpu::new((regs, self.sregs), memory))
    }

    /// At the start of an interrupt's `handler`: pops the frame of a second delivery, which no CPU
    /// makes with interrupts masked, but the plain lab's QEMU can. Returns whether there was one.
    pub(crate) fn undo_repeated_interrupt(&mut self, handler: LinearAddress) -> bool {
        const INTERRUPTS_ENABLED: u64 = 1 << 9;
        match [0, 2, 3].map(|index| self.stack_word(index)) {
            [Some(rip), Some(rflags), Some(rsp)]
                if self.is_long_mode && rip == handler.0 && rflags & INTERRUPTS_ENABLED == 0 =>
            {
                self.regs.rsp = rsp;
                true
            }
            _ => false,
        }
    }

    /// Goes back to `frame`. Unlike IRET this leaves NMIs blocked, which matters, since
    /// Linux reads its counters in its NMI handler.
    pub(crate) fn resume(&mut self, frame: Frame) {
        // The flags that IRET restores, less the resume flag that the fault set.
        const RESTORED: u64 = 0x003c_7fd5;
        const ALWAYS_SET: u64 = 2;
        self.segments_changed |= frame.cs != self.sregs.cs || frame.ss != self.sregs.ss;
        (self.sregs.cs, self.sregs.ss) = (frame.cs, frame.ss);
        (self.regs.rip, self.regs.rsp) = (frame.rip, frame.rsp);
        self.regs.rflags = frame.rflags & RESTORED | ALWAYS_SET;
    }
}

/// In the order of their encodings.
#[rustfmt::skip]
fn general(regs: &mut kvm_regs) -> [&mut u64; 16] {
    let kvm_regs { rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15, .. } = regs;
    [rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15]
}

impl LinearMemory for Cpu<'_> {
    fn is_long_mode(&self) -> bool {
        self.is_long_mode
    }

    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        self.space.read_into(LinearAddress(address), into)
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Option<()> {
        self.space.write(LinearAddress(address), bytes)
    }
}
