//! Serves RDPMC, for which KVM has no exit.
//!
//! With its own PMU off, KVM answers RDPMC with #GP. So we hook the guest's #GP handler, and if the
//! fault was an RDPMC we carry that out and return from the fault.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use kvm_ioctls::VcpuFd;
use vpmu_core::{Rings, Vpmu};
use vpmu_guest::LinearAddress;

use super::lenient;
use crate::board::Board;
use crate::error::Result;
use crate::patch::{self, OUT_SIZE, Site};
use crate::vcpu::cpu::{Cpu, Frame, GENERAL_PROTECTION};
use crate::vcpu::{MSR_CSTAR, MSR_STAR, get_msr, raise_exception, set_msr};

/// Of RDPMC, RDMSR and SYSCALL alike.
const INSTRUCTION_SIZE: u64 = 2;
pub(super) const RDPMC: [u8; 2] = [0x0f, 0x33];
pub(super) const RDMSR: [u8; 2] = [0x0f, 0x32];
const SYSCALL_PORT: u8 = 0xe5;

const CR4_USER_RDPMC: u64 = 1 << 8;
const INVALID_OPCODE: u8 = 6;

/// Linux changes its handler only by kexec, which takes longer than this.
const LINUX_RECHECK: Duration = Duration::from_millis(50);

/// The MSRs that stand for RDPMC's indices.
///
/// A kernel-mode RDPMC of Linux's that has faulted once becomes an RDMSR, which has the
/// same size and registers and costs one exit, not two. Linux has no other use for these
/// numbers, and gives RDPMC no others; of other guests we cannot know that.
pub(super) fn rdpmc_aliases(is_linux: bool) -> &'static [RangeInclusive<u32>] {
    match is_linux {
        true => &[0..=7, 0x4000_0000..=0x4000_0002],
        false => &[],
    }
}

/// One vCPU's side of the hook.
pub(super) struct Trap<'a> {
    board: &'a Board,
    /// Linux leaves CSTAR unset on what it takes for Intel. An AMD CPU would then let any
    /// 32-bit program SYSCALL into ring 0 at address 0.
    guards_cstar: bool,
    next_check: Option<Instant>,
    handler: Option<LinearAddress>,
    /// What we last made CSTAR. Any other value is the guest's own, and stays.
    pub(super) cstar: u64,
}

impl<'a> Trap<'a> {
    pub(super) fn new(board: &'a Board, is_intel_on_amd: bool) -> Self {
        Self {
            guards_cstar: board.is_linux && is_intel_on_amd,
            next_check: None,
            handler: None,
            cstar: 0,
            board,
        }
    }

    pub(super) fn restore(&mut self, cstar: u64) {
        (self.next_check, self.handler, self.cstar) = (None, None, cstar);
    }

    /// Whether a read of this MSR is a rewritten RDPMC.
    pub(super) fn stands_for_rdpmc(&self, msr: u32) -> bool {
        rdpmc_aliases(self.board.is_linux)
            .iter()
            .any(|msrs| msrs.contains(&msr))
    }

    /// Keeps the hook in place, after any exit.
    ///
    /// Linux is not patched before it touches its PMU, since until then it patches its own
    /// handlers. Other guests change their IDT at will, and get a look at every exit.
    pub(super) fn maintain(
        &mut self,
        vcpu: &VcpuFd,
        touched_pmu: bool,
        now: Instant,
    ) -> Result<()> {
        // The later vCPUs need not ever touch their PMU, but each exits once as it starts.
        if self.guards_cstar && self.cstar == 0 {
            self.guard_cstar(vcpu)?;
        }
        if self.board.is_linux && !(touched_pmu && self.next_check.is_none_or(|due| now > due)) {
            return Ok(());
        }
        self.next_check = Some(now + LINUX_RECHECK);
        self.check(vcpu)
    }

    /// While the hook is where this vCPU last saw it, that takes no lock.
    fn check(&mut self, vcpu: &VcpuFd) -> Result<()> {
        let cpu = Cpu::read(vcpu, &self.board.memory)?;
        if let Some(handler) = cpu.handler(GENERAL_PROTECTION) {
            if self.handler.replace(handler) == Some(handler)
                && patch::is_hooked(handler, &cpu.space)
            {
                return Ok(());
            }
            let site = Site::Rdpmc(self.guards_cstar.then_some(SYSCALL_PORT));
            let is_new = self.board.hooks.install(handler, site, &cpu.space)?;
            if is_new
                && lenient::applies(self.board)
                && !lenient::rewrite_rdpmcs(&cpu.space, handler)
            {
                return Err(super::Error::LenientKvm.into());
            }
        }
        self.guard_cstar(vcpu)
    }

    fn guard_cstar(&mut self, vcpu: &VcpuFd) -> Result<()> {
        if self.guards_cstar
            && let Some(hook) = self.board.hooks.for_rdpmc()
            && [0, self.cstar].contains(&get_msr(vcpu, MSR_CSTAR)?)
        {
            self.cstar = hook.address.plus(OUT_SIZE).0;
            set_msr(vcpu, MSR_CSTAR, self.cstar)?;
        }
        Ok(())
    }

    /// Returns whether the exit came from the OUT that CSTAR points to.
    pub(super) fn port_exit(&self, vcpu: &VcpuFd, port: u16) -> Result<bool> {
        if port != u16::from(SYSCALL_PORT) {
            return Ok(false);
        }
        let cpu = Cpu::read(vcpu, &self.board.memory)?;
        match cpu.pc().0 == self.cstar {
            true => refuse_syscall(vcpu, cpu).map(|()| true),
            false => Ok(false),
        }
    }

    /// At the hook. `None` if the fault is anything but an RDPMC that should have worked.
    pub(super) fn serve_rdpmc(&self, cpu: &mut Cpu, vpmu: &mut Vpmu) -> Option<()> {
        let frame = cpu.fault_frame()?;
        let ring = Rings::of(frame.cs.selector as u8 & 3);
        let site = cpu.code_address(&frame.cs, frame.rip);
        let rewrites = self.board.is_linux && ring == Rings::KERNEL;
        let is_rdpmc = match cpu.space.read(site)? {
            RDPMC => ring == Rings::KERNEL || cpu.sregs.cr4 & CR4_USER_RDPMC != 0,
            // Another vCPU rewrote it after this one had faulted.
            RDMSR => rewrites,
            _ => false,
        };
        let value = is_rdpmc.then(|| vpmu.rdpmc(cpu.regs.rcx as u32))?.ok()?;
        vpmu.retire(ring);
        if rewrites {
            cpu.space.write(site, &RDMSR);
        }
        (cpu.regs.rdx, cpu.regs.rax) = (value >> 32, value & u64::from(u32::MAX));
        let rip = frame.rip.wrapping_add(INSTRUCTION_SIZE);
        cpu.resume(Frame { rip, ..frame });
        Some(())
    }
}

/// Undoes a SYSCALL from 32-bit code and raises #UD in its place, as an Intel CPU would have.
fn refuse_syscall(vcpu: &VcpuFd, mut cpu: Cpu) -> Result<()> {
    let user_code = (get_msr(vcpu, MSR_STAR)? >> 48) as u16 | 3;
    // Without user segments the fault is raised where it is, in the kernel.
    if let (Some(cs), Some(ss)) = (
        cpu.segment(user_code),
        cpu.segment(user_code.wrapping_add(8)),
    ) {
        let rip = (cpu.regs.rcx as u32)
            .wrapping_sub(INSTRUCTION_SIZE as u32)
            .into();
        let (rflags, rsp) = (cpu.regs.r11, cpu.regs.rsp);
        cpu.resume(Frame {
            rip,
            rflags,
            rsp,
            cs,
            ss,
        });
        cpu.write_back(vcpu)?;
    }
    raise_exception(vcpu, INVALID_OPCODE)
}
