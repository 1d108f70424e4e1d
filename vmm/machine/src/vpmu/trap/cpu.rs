//! A stopped vCPU's registers and tables, and the few things that the CPU does with them
//! which the trap must do or undo by hand.

use kvm_bindings::{kvm_regs, kvm_segment, kvm_sregs};
use kvm_ioctls::VcpuFd;
use vm_memory::GuestMemoryMmap;
use vpmu_core::Rings;
use vpmu_guest::{AddressSpace, LinearAddress};

use crate::error::{Context, Result};
use crate::vcpu::segment::{self, Descriptor};

const CR0_PROTECTED: u64 = 1;
const RFLAGS_VIRTUAL_8086: u64 = 1 << 17;
const SELECTOR_IN_LDT: u16 = 1 << 2;
const GENERAL_PROTECTION: u64 = 13;

/// Where an exception came from, with its segments loaded.
pub(super) struct Frame {
    pub(super) rip: u64,
    pub(super) rflags: u64,
    pub(super) rsp: u64,
    pub(super) cs: kvm_segment,
    pub(super) ss: kvm_segment,
}

pub(crate) struct Cpu<'a> {
    pub(super) regs: kvm_regs,
    pub(super) sregs: kvm_sregs,
    pub(super) space: AddressSpace<'a>,
    is_long_mode: bool,
    segments_changed: bool,
}

impl<'a> Cpu<'a> {
    pub(crate) fn read(vcpu: &VcpuFd, memory: &'a GuestMemoryMmap) -> Result<Self> {
        let sregs = vcpu.get_sregs().to("read a vCPU's registers")?;
        let paging = segment::paging(&sregs);
        Ok(Self {
            regs: vcpu.get_regs().to("read a vCPU's registers")?,
            sregs,
            space: AddressSpace::new(memory, paging),
            is_long_mode: paging.is_long_mode(),
            segments_changed: false,
        })
    }

    pub(super) fn write_back(&self, vcpu: &VcpuFd) -> Result<()> {
        if self.segments_changed {
            vcpu.set_sregs(&self.sregs).to("set a vCPU's segments")?;
        }
        vcpu.set_regs(&self.regs).to("set a vCPU's registers")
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

    pub(super) fn pc(&self) -> LinearAddress {
        self.code_address(&self.sregs.cs, self.regs.rip)
    }

    pub(super) fn code_address(&self, cs: &kvm_segment, offset: u64) -> LinearAddress {
        match self.is_long_mode && cs.l == 1 {
            true => LinearAddress(offset),
            false => LinearAddress(cs.base.wrapping_add(offset) & u64::from(u32::MAX)),
        }
    }

    /// The size of a stack slot in a handler.
    fn word_size(&self) -> u64 {
        if self.is_long_mode { 8 } else { 4 }
    }

    fn stack_top(&self) -> LinearAddress {
        let base = if self.is_long_mode {
            0
        } else {
            self.sregs.ss.base
        };
        LinearAddress(base).plus(self.regs.rsp)
    }

    fn stack_word(&self, index: u64) -> Option<u64> {
        let mut word = [0; 8];
        let place = self.stack_top().plus(index * self.word_size());
        self.space
            .read_into(place, &mut word[..self.word_size() as usize])?;
        Some(u64::from_le_bytes(word))
    }

    pub(super) fn push(&mut self, value: u64) {
        self.regs.rsp = self.regs.rsp.wrapping_sub(self.word_size());
        // A guest whose handler has no stack is about to fault anyway.
        self.space.write(
            self.stack_top(),
            &value.to_le_bytes()[..self.word_size() as usize],
        );
    }

    /// The segment register as loading `selector` would leave it.
    pub(super) fn segment(&self, selector: u16) -> Option<kvm_segment> {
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

    /// The first instruction of the #GP handler, if the IDT has an interrupt or trap gate for it.
    pub(super) fn general_protection_handler(&self) -> Option<LinearAddress> {
        const PRESENT_GATE: u8 = 0x8e;
        let size = 2 * self.word_size();
        let in_table = (GENERAL_PROTECTION + 1) * size - 1 <= self.sregs.idt.limit.into();
        if self.sregs.cr0 & CR0_PROTECTED == 0 || !in_table {
            return None;
        }
        let mut gate = [0; 16];
        let place = LinearAddress(self.sregs.idt.base).plus(GENERAL_PROTECTION * size);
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
    pub(super) fn fault_frame(&self) -> Option<Frame> {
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

    /// Goes back to `frame`. Unlike IRET this leaves NMIs blocked, which matters, since
    /// Linux reads its counters in its NMI handler.
    pub(super) fn resume(&mut self, frame: Frame) {
        // The flags that IRET restores, less the resume flag that the fault set.
        const RESTORED: u64 = 0x003c_7fd5;
        const ALWAYS_SET: u64 = 2;
        self.segments_changed |= frame.cs != self.sregs.cs || frame.ss != self.sregs.ss;
        (self.sregs.cs, self.sregs.ss) = (frame.cs, frame.ss);
        (self.regs.rip, self.regs.rsp) = (frame.rip, frame.rsp);
        self.regs.rflags = frame.rflags & RESTORED | ALWAYS_SET;
    }
}
