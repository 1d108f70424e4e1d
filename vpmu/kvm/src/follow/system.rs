//! SYSCALL, SYSRET and IRET in long mode. A step cannot do the first two, which lose or show its
//! trap flag, and a hook has taken the place of the last two.

use crate::vcpu::Vcpu;
use kvm_bindings::kvm_segment;
use vpmu_core::Vendor;
use vpmu_source::host_vendor;
use vpmu_trace::{Class, Instruction};

use crate::cpu::segment::Descriptor;
use crate::cpu::{Cpu, Frame, RFLAGS_RESUME, RFLAGS_TRAP};
use crate::error::Result;
use crate::msr;

const MSR_LSTAR: u32 = 0xc000_0082;
const MSR_FLAG_MASK: u32 = 0xc000_0084;
const EFER_SYSCALL: u64 = 1;
const RFLAGS_NESTED_TASK: u64 = 1 << 14;

/// The flat segments that these instructions load, whatever the GDT says.
const KERNEL_CODE: Descriptor = Descriptor(0x00af_9b00_0000_ffff);
const KERNEL_DATA: Descriptor = Descriptor(0x00cf_9300_0000_ffff);
const USER_CODE: Descriptor = Descriptor(0x00af_fb00_0000_ffff);
const USER_CODE_32: Descriptor = Descriptor(0x00cf_fb00_0000_ffff);
const USER_DATA: Descriptor = Descriptor(0x00cf_f300_0000_ffff);

const TYPE_CODE: u8 = 1 << 3;
const TYPE_CONFORMING: u8 = 1 << 2;
const TYPE_WRITABLE: u8 = 1 << 1;

#[derive(PartialEq, Eq)]
pub(super) enum Emulated {
    /// It is another instruction or an unusual case, and nothing has changed.
    Not,
    Done,
    EndedAnNmi,
}

pub(super) fn emulate(
    vcpu: &dyn Vcpu,
    cpu: &mut Cpu,
    instruction: Instruction,
) -> Result<Emulated> {
    let has_syscall = cpu.is_long_mode && cpu.sregs.efer & EFER_SYSCALL != 0;
    let is_kernel = cpu.is_64_bit() && cpu.sregs.ss.dpl == 0 && cpu.regs.rflags & RFLAGS_TRAP == 0;
    match instruction.class {
        Class::SystemCall
            if has_syscall && (cpu.is_64_bit() || host_vendor() == Some(Vendor::Amd)) =>
        {
            system_call(vcpu, cpu, instruction.length)?;
        }
        Class::SystemReturn { size }
            if has_syscall && is_kernel && (size == 4 || cpu.is_canonical(cpu.regs.rcx)) =>
        {
            system_return(vcpu, cpu, size == 8)?;
        }
        Class::InterruptReturn { size: 8 } if is_kernel && let Some(frame) = usual_frame(cpu) => {
            let resumes = frame.rflags & RFLAGS_RESUME;
            cpu.resume(frame);
            cpu.regs.rflags |= resumes;
            return unblock_nmis(vcpu);
        }
        _ => return Ok(Emulated::Not),
    }
    Ok(Emulated::Done)
}

fn system_call(vcpu: &dyn Vcpu, cpu: &mut Cpu, length: u8) -> Result<()> {
    let selector = (vcpu.msr(msr::STAR)? >> 32) as u16;
    let rip = vcpu.msr(if cpu.is_64_bit() {
        MSR_LSTAR
    } else {
        msr::CSTAR
    })?;
    cpu.regs.rcx = cpu.regs.rip.wrapping_add(length.into());
    cpu.regs.r11 = cpu.regs.rflags & !RFLAGS_RESUME;
    cpu.resume(Frame {
        rflags: cpu.regs.rflags & !vcpu.msr(MSR_FLAG_MASK)?,
        rsp: cpu.regs.rsp,
        cs: KERNEL_CODE.load(selector & !3),
        ss: KERNEL_DATA.load(selector.wrapping_add(8)),
        rip,
    });
    Ok(())
}

fn system_return(vcpu: &dyn Vcpu, cpu: &mut Cpu, is_64_bit: bool) -> Result<()> {
    let selector = (vcpu.msr(msr::STAR)? >> 48) as u16 | 3;
    let (cs, rip) = match is_64_bit {
        true => (USER_CODE.load(selector.wrapping_add(16)), cpu.regs.rcx),
        false => (USER_CODE_32.load(selector), (cpu.regs.rcx as u32).into()),
    };
    cpu.resume(Frame {
        rflags: cpu.regs.r11,
        rsp: cpu.regs.rsp,
        ss: USER_DATA.load(selector.wrapping_add(8)),
        rip,
        cs,
    });
    Ok(())
}

/// The frame for an IRETQ that will not fault, and will change no other segment.
fn usual_frame(cpu: &Cpu) -> Option<Frame> {
    let [rip, cs, rflags, rsp, ss] = [0, 1, 2, 3, 4].map(|index| cpu.stack_word(index));
    let (rip, cs, ss) = (rip?, cs? as u16, ss? as u16);
    let level = cs as u8 & 3;
    let load = |selector: u16, mask, kind| {
        let is_at_level =
            |segment: &kvm_segment| segment.dpl == level && selector as u8 & 3 == level;
        let is_of_kind = |segment: &kvm_segment| {
            segment.s == 1 && segment.present == 1 && segment.type_ & mask == kind
        };
        cpu.segment(selector)
            .filter(|_| selector > 3)
            .filter(is_at_level)
            .filter(is_of_kind)
    };
    let cs = load(cs, TYPE_CODE | TYPE_CONFORMING, TYPE_CODE)?;
    let ss = match (ss, level, cs.l) {
        (0, 0, 1) => kvm_segment {
            unusable: 1,
            ..Default::default()
        },
        _ => load(ss, TYPE_CODE | TYPE_WRITABLE, TYPE_WRITABLE)?,
    };
    let is_in_reach = match cs.l {
        1 => cs.db == 0 && cpu.is_canonical(rip),
        _ => ss.db == 1 && rip <= cs.limit.into(),
    };
    let data = [cpu.sregs.ds, cpu.sregs.es, cpu.sregs.fs, cpu.sregs.gs];
    let keeps_data = data
        .iter()
        .all(|segment| segment.selector <= 3 || segment.dpl >= level);
    (is_in_reach && keeps_data && cpu.regs.rflags & RFLAGS_NESTED_TASK == 0).then_some(Frame {
        rflags: rflags?,
        rsp: rsp?,
        rip,
        cs,
        ss,
    })
}

fn unblock_nmis(vcpu: &dyn Vcpu) -> Result<Emulated> {
    let mut events = vcpu.events()?;
    if events.nmi.masked == 0 {
        return Ok(Emulated::Done);
    }
    events.nmi.masked = 0;
    vcpu.set_events(events)?;
    Ok(Emulated::EndedAnNmi)
}
