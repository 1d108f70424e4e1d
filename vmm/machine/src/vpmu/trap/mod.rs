//! Serves RDPMC, for which KVM has no exit.
//!
//! With its own PMU off, KVM answers RDPMC with #GP. So we put an OUT over the first bytes
//! of the guest's #GP handler. When it exits, either the fault was an RDPMC, which we carry
//! out and return from, or we do the work of the displaced bytes and let the handler go on.
//! Unlike a breakpoint, this leaves the guest its debug registers and its own INT3s.

mod cpu;
mod hooks;
mod prologue;

use std::ops::Range;
use std::time::{Duration, Instant};

use kvm_bindings::{
    KVM_GUESTDBG_BLOCKIRQ, KVM_GUESTDBG_ENABLE, KVM_GUESTDBG_SINGLESTEP, kvm_guest_debug,
};
use kvm_ioctls::VcpuFd;
use vm_memory::GuestMemoryMmap;
use vpmu_core::{Cpuid, Rings, Vpmu};

pub(super) use cpu::Cpu;
use cpu::Frame;
pub(super) use hooks::Hooks;
use hooks::{FAULT_PORT, Hook, SYSCALL_PORT};

use crate::error::{Context, Result};
use crate::vcpu::{get_msr, set_msr};

/// Of OUT, RDPMC, RDMSR and SYSCALL alike.
const INSTRUCTION_SIZE: u64 = 2;
const RDPMC: [u8; 2] = [0x0f, 0x33];
const RDMSR: [u8; 2] = [0x0f, 0x32];

const CR4_USER_RDPMC: u64 = 1 << 8;
const MSR_STAR: u32 = 0xc000_0081;
const MSR_CSTAR: u32 = 0xc000_0083;
const INVALID_OPCODE: u8 = 6;

/// Linux changes its handler only by kexec, which takes longer than this.
const LINUX_RECHECK: Duration = Duration::from_millis(50);

/// Hides what would take faults past the hook, or object to it: FRED, and CET.
pub(super) fn hide_conflicting_features(cpuid: &mut Cpuid) {
    const ECX_SHADOW_STACK: u32 = 1 << 7;
    const EDX_BRANCH_TRACKING: u32 = 1 << 20;
    const EAX_FRED: u32 = 1 << 17;
    for leaf in cpuid.0.iter_mut().filter(|leaf| leaf.function == 7) {
        if leaf.index == Some(1) {
            leaf.eax &= !EAX_FRED;
        } else if leaf.index.unwrap_or(0) == 0 {
            leaf.ecx &= !ECX_SHADOW_STACK;
            leaf.edx &= !EDX_BRANCH_TRACKING;
        }
    }
}

/// One vCPU's side of the hooks.
pub(super) struct Trap<'a> {
    hooks: &'a Hooks,
    memory: &'a GuestMemoryMmap,
    checked_at: Option<Instant>,
    /// The displaced bytes that this vCPU is stepping through.
    stepping: Option<Range<u64>>,
    /// What we last made CSTAR. Any other value is the guest's own, and stays.
    cstar: u64,
}

impl<'a> Trap<'a> {
    pub(super) fn new(hooks: &'a Hooks, memory: &'a GuestMemoryMmap) -> Self {
        Self {
            hooks,
            memory,
            checked_at: None,
            stepping: None,
            cstar: 0,
        }
    }

    /// Whether a read of this MSR is a rewritten RDPMC.
    pub(super) fn stands_for_rdpmc(&self, msr: u32) -> bool {
        self.hooks
            .rdpmc_aliases()
            .iter()
            .any(|msrs| msrs.contains(&msr))
    }

    /// Keeps the hook in place, after any exit.
    ///
    /// Linux is not patched before it touches its PMU, since until then it patches its own
    /// handlers. Other guests change their IDT at will, and get a look at every exit.
    pub(super) fn maintain(&mut self, vcpu: &VcpuFd, touched_pmu: bool) -> Result<()> {
        // The later vCPUs need not ever touch their PMU, but each exits once as it starts.
        if self.cstar == 0 {
            self.guard_cstar(vcpu)?;
        }
        let is_stale = || {
            self.checked_at
                .is_none_or(|at| at.elapsed() > LINUX_RECHECK)
        };
        if self.hooks.is_linux && self.stepping.is_none() && !(touched_pmu && is_stale()) {
            return Ok(());
        }
        let cpu = Cpu::read(vcpu, self.memory)?;
        if let Some(displaced) = &self.stepping {
            let goes_on = displaced.contains(&cpu.pc().0);
            single_step(vcpu, goes_on)?;
            if goes_on {
                return Ok(());
            }
            self.stepping = None;
        }
        self.checked_at = Some(Instant::now());
        self.hooks.install(&cpu);
        self.guard_cstar(vcpu)
    }

    fn guard_cstar(&mut self, vcpu: &VcpuFd) -> Result<()> {
        if self.hooks.guards_cstar
            && let Some(hook) = self.hooks.latest()
            && [0, self.cstar].contains(&get_msr(vcpu, MSR_CSTAR)?)
        {
            self.cstar = hook.handler.plus(INSTRUCTION_SIZE).0;
            set_msr(vcpu, MSR_CSTAR, self.cstar)?;
        }
        Ok(())
    }

    /// Returns whether the exit came from a hook.
    pub(super) fn port_exit(
        &mut self,
        vcpu: &mut VcpuFd,
        port: u16,
        vpmu: &mut Vpmu,
    ) -> Result<bool> {
        let Ok(port @ (FAULT_PORT | SYSCALL_PORT)) = u8::try_from(port) else {
            return Ok(false);
        };
        // KVM steps over the OUT on the next entry, unless we have moved RIP by then.
        let mut cpu = Cpu::read(vcpu, self.memory)?;
        if port == SYSCALL_PORT && cpu.pc().0 == self.cstar {
            return refuse_syscall(vcpu, cpu).map(|()| true);
        }
        let Some(hook) = self.hooks.find(cpu.pc()) else {
            return Ok(false);
        };
        if self.serve_rdpmc(&mut cpu, vpmu).is_none() {
            match hook.prologue {
                Some(prologue) => prologue.execute(&mut cpu),
                None => self.unpatch(vcpu, &cpu, hook)?,
            }
        }
        cpu.write_back(vcpu).map(|()| true)
    }

    /// `None` if the fault is anything but an RDPMC that should have worked.
    fn serve_rdpmc(&self, cpu: &mut Cpu, vpmu: &mut Vpmu) -> Option<()> {
        let frame = cpu.fault_frame()?;
        let ring = Rings::of(frame.cs.selector as u8 & 3);
        let site = cpu.code_address(&frame.cs, frame.rip);
        let rewrites = self.hooks.is_linux && ring == Rings::KERNEL;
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

    /// Puts the displaced bytes back, for [`Self::maintain`] to step through and patch again.
    fn unpatch(&mut self, vcpu: &mut VcpuFd, cpu: &Cpu, hook: Hook) -> Result<()> {
        // RIP is to stay where it is, so have KVM finish the OUT now. The flag stays set,
        // since a kick may have set it too.
        vcpu.set_kvm_immediate_exit(1);
        let _interrupted = vcpu.run();
        let displaced = &hook.original[..self.hooks.patch().len()];
        cpu.space.write(hook.handler, displaced);
        self.stepping = Some(hook.handler.0..hook.handler.plus(displaced.len() as u64).0);
        Ok(())
    }
}

fn single_step(vcpu: &VcpuFd, on: bool) -> Result<()> {
    let step = KVM_GUESTDBG_ENABLE | KVM_GUESTDBG_SINGLESTEP | KVM_GUESTDBG_BLOCKIRQ;
    let debug = kvm_guest_debug {
        control: if on { step } else { 0 },
        ..Default::default()
    };
    vcpu.set_guest_debug(&debug).to("single-step a vCPU")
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
    let mut events = vcpu.get_vcpu_events().to("read a vCPU's pending events")?;
    // Leaves alone the NMIs that other vCPUs may be sending.
    events.flags = 0;
    events.exception.injected = 1;
    events.exception.nr = INVALID_OPCODE;
    events.exception.has_error_code = 0;
    vcpu.set_vcpu_events(&events).to("raise #UD")
}
