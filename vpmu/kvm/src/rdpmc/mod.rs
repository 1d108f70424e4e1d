//! Serves RDPMC, for which KVM has no exit.
//!
//! With its own PMU off, KVM answers RDPMC with #GP. So we hook the guest's #GP handler, and if the
//! fault was an RDPMC we carry that out and return from the fault.

mod quirk;

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use vm_memory::GuestMemoryMmap;
use vpmu_core::{Layout, Rings};
use vpmu_guest::LinearAddress;

use crate::cpu::{Cpu, Frame, GENERAL_PROTECTION};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::hooks::{self, Hooks, OUT_SIZE, Site};
use crate::msr;
use crate::vcpu::Vcpu;
pub use quirk::kvm_answers_rdpmc;
pub(crate) use quirk::rewrite_after_restore;

/// Of RDPMC, RDMSR and SYSCALL alike.
const INSTRUCTION_SIZE: u64 = 2;
const RDPMC: [u8; 2] = [0x0f, 0x33];
const RDMSR: [u8; 2] = [0x0f, 0x32];
pub(crate) const SYSCALL_PORT: u8 = 0xe5;

const CR4_USER_RDPMC: u64 = 1 << 8;
const INVALID_OPCODE: u8 = 6;

/// Linux changes its handler only by kexec, which takes longer than this.
const LINUX_RECHECK: Duration = Duration::from_millis(50);

/// The MSRs that stand for RDPMC's indices.
///
/// A kernel-mode RDPMC of Linux's that has faulted once becomes an RDMSR, which has the
/// same size and registers and costs one exit, not two. Linux has no other use for these
/// numbers, and gives RDPMC no others; of other guests we cannot know that.
pub(crate) fn aliases(is_linux: bool) -> &'static [RangeInclusive<u32>] {
    match is_linux {
        true => Layout::RDPMC_INDICES,
        false => &[],
    }
}

/// What the trap has to allow for.
#[derive(Clone, Copy)]
pub(crate) struct Quirks {
    pub(crate) is_linux: bool,
    /// Linux leaves CSTAR unset on what it takes for Intel. An AMD CPU would then let any
    /// 32-bit program SYSCALL into ring 0 at address 0.
    pub(crate) guards_cstar: bool,
    /// RDPMC does not fault on this host, so Linux's must be rewritten before they run.
    pub(crate) rewrites_ahead: bool,
}

/// One vCPU's side of the hook on the #GP handler.
pub(crate) struct RdpmcTrap<'a> {
    hooks: &'a Hooks,
    memory: &'a GuestMemoryMmap,
    quirks: Quirks,
    next_check: Option<Instant>,
    handler: Option<LinearAddress>,
    /// What we last made CSTAR. Any other value is the guest's own, and stays.
    pub(crate) cstar: u64,
}

impl<'a> RdpmcTrap<'a> {
    pub(crate) fn new(hooks: &'a Hooks, memory: &'a GuestMemoryMmap, quirks: Quirks) -> Self {
        Self {
            next_check: None,
            handler: None,
            cstar: 0,
            hooks,
            memory,
            quirks,
        }
    }

    pub(crate) fn restore(&mut self, cstar: u64) {
        (self.next_check, self.handler, self.cstar) = (None, None, cstar);
    }

    /// Whether a read of this MSR is a rewritten RDPMC.
    pub(crate) fn stands_for_rdpmc(&self, msr: u32) -> bool {
        aliases(self.quirks.is_linux)
            .iter()
            .any(|msrs| msrs.contains(&msr))
    }

    /// Keeps the hook in place, after any exit.
    ///
    /// Linux is not patched before it touches its PMU, since until then it patches its own
    /// handlers. Other guests change their IDT at will, and get a look at every exit.
    pub(crate) fn maintain(
        &mut self,
        vcpu: &dyn Vcpu,
        touched_pmu: bool,
        now: Instant,
    ) -> Result<()> {
        // The later vCPUs need not ever touch their PMU, but each exits once as it starts.
        if self.quirks.guards_cstar && self.cstar == 0 {
            self.guard_cstar(vcpu)?;
        }
        if self.quirks.is_linux && !(touched_pmu && self.next_check.is_none_or(|due| now > due)) {
            return Ok(());
        }
        self.next_check = Some(now + LINUX_RECHECK);
        self.check(vcpu)
    }

    /// While the hook is where this vCPU last saw it, that takes no lock.
    fn check(&mut self, vcpu: &dyn Vcpu) -> Result<()> {
        let cpu = Cpu::read(vcpu, self.memory)?;
        if let Some(handler) = cpu.handler(GENERAL_PROTECTION) {
            if self.handler.replace(handler) == Some(handler)
                && hooks::is_hooked(handler, &cpu.space)
            {
                return Ok(());
            }
            let site = Site::Rdpmc(self.quirks.guards_cstar.then_some(SYSCALL_PORT));
            let is_new = self.hooks.install(handler, site, &cpu.space)?;
            if is_new && self.quirks.rewrites_ahead && !quirk::rewrite_rdpmcs(&cpu.space, handler) {
                return Err(Error::KvmAnswersRdpmc);
            }
        }
        self.guard_cstar(vcpu)
    }

    fn guard_cstar(&mut self, vcpu: &dyn Vcpu) -> Result<()> {
        if self.quirks.guards_cstar
            && let Some(hook) = self.hooks.for_rdpmc()
            && [0, self.cstar].contains(&vcpu.msr(msr::CSTAR)?)
        {
            self.cstar = hook.address.plus(OUT_SIZE).0;
            vcpu.set_msr(msr::CSTAR, self.cstar)?;
        }
        Ok(())
    }

    /// Returns whether the exit came from the OUT that CSTAR points to.
    pub(crate) fn port_exit(&self, vcpu: &dyn Vcpu, port: u16) -> Result<bool> {
        if port != u16::from(SYSCALL_PORT) {
            return Ok(false);
        }
        let cpu = Cpu::read(vcpu, self.memory)?;
        match cpu.pc().0 == self.cstar {
            true => refuse_syscall(vcpu, cpu).map(|()| true),
            false => Ok(false),
        }
    }

    /// At the hook. `None` if the fault is anything but an RDPMC that should have worked.
    pub(crate) fn serve(&self, cpu: &mut Cpu, vpmu: &mut dyn Engine) -> Option<()> {
        let frame = cpu.fault_frame()?;
        let ring = Rings::of(frame.cs.selector as u8 & 3);
        let site = cpu.code_address(&frame.cs, frame.rip);
        let rewrites = self.quirks.is_linux && ring == Rings::KERNEL;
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
fn refuse_syscall(vcpu: &dyn Vcpu, mut cpu: Cpu) -> Result<()> {
    let user_code = (vcpu.msr(msr::STAR)? >> 48) as u16 | 3;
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
    vcpu.raise_exception(INVALID_OPCODE)
}
