//! The least VMM with a vPMU. Its guest counts a loop of 2,002 instructions on AMD's registers.
//!
//! A real one also gives KVM the CPUID of `Cpuid::advertise`, calls `Vpmu::before_entry` by the time
//! that it returns (`WakeTimer`), delivers its interrupt by LVTPC, and reports `Vpmu::take_losses`.

#![allow(unsafe_code)]

use std::error::Error;
use std::time::Instant;

use kvm_bindings::{KVM_CAP_X86_USER_SPACE_MSR, KVM_MSR_EXIT_REASON_FILTER, kvm_enable_cap};
use kvm_bindings::{kvm_regs, kvm_userspace_memory_region};
use kvm_ioctls::{Kvm, MsrFilterDefaultAction, MsrFilterRange, MsrFilterRangeFlags, VcpuExit};
use nix::sys::signal::Signal;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap};
use vpmu_core::{Delivery, InterruptSink, Layout, Rings, Vendor, Vpmu};
use vpmu_source::{Hardware, HostPmu};

/// In real mode.
#[rustfmt::skip]
const GUEST: &[u8] = &[
    0x0f, 0x30,       //    wrmsr      starts counter 0
    0x4b, 0x75, 0xfd, // 1: dec bx; jnz 1b
    0x41,             //    inc cx
    0x0f, 0x32,       //    rdmsr      reads it
    0xf4,             //    hlt
];

/// This guest has no APIC.
struct NoInterrupts;

impl InterruptSink for NoInterrupts {
    type Error = std::convert::Infallible;

    fn raise(&mut self) -> Result<Delivery, Self::Error> {
        Ok(Delivery::Masked)
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let memory = GuestMemoryMmap::<()>::from_ranges(&[(GuestAddress(0), 4096)])?;
    memory.write_slice(GUEST, GuestAddress(0))?;
    let vm = Kvm::new()?.create_vm()?;
    let region = kvm_userspace_memory_region {
        memory_size: 4096,
        userspace_addr: memory.get_host_address(GuestAddress(0))? as u64,
        ..Default::default()
    };
    // SAFETY: the memory outlives the VM.
    unsafe { vm.set_user_memory_region(region) }?;

    // 1. Choose the PMU, and have its registers exit to us.
    let host = HostPmu::probe()?;
    let layout = Layout::new(Vendor::Amd, 4, |event| host.can_count(event));
    vm.enable_cap(&kvm_enable_cap {
        cap: KVM_CAP_X86_USER_SPACE_MSR,
        args: [KVM_MSR_EXIT_REASON_FILTER.into(), 0, 0, 0],
        ..Default::default()
    })?;
    let trapped = layout.msr_ranges().iter().map(|msrs| MsrFilterRange {
        flags: MsrFilterRangeFlags::all(),
        base: *msrs.start(),
        msr_count: msrs.end() - msrs.start() + 1,
        bitmap: &[0; 8],
    });
    vm.set_msr_filter(MsrFilterDefaultAction::ALLOW, &Vec::from_iter(trapped))?;

    let mut vcpu = vm.create_vcpu(0)?;
    let mut sregs = vcpu.get_sregs()?;
    (sregs.cs.base, sregs.cs.selector) = (0, 0);
    vcpu.set_sregs(&sregs)?;
    // Counter 0's select register, and retired instructions in ring 0.
    let (rcx, rax) = (0xc001_0200, 0x42_00c0);
    vcpu.set_regs(&kvm_regs {
        rcx,
        rax,
        rbx: 1000,
        rflags: 2,
        ..Default::default()
    })?;

    // 2. Make the vPMU on the vCPU's thread, and 3. pass it each access.
    let mut vpmu = Vpmu::new(layout, Box::new(Hardware::new(host, Signal::SIGURG)));
    loop {
        let Ok(_deadline) = vpmu.before_entry(Instant::now(), &mut NoInterrupts);
        let (outcome, error) = match vcpu.run()? {
            VcpuExit::X86Rdmsr(exit) => (
                vpmu.read_msr(exit.index).map(|it| *exit.data = it),
                exit.error,
            ),
            VcpuExit::X86Wrmsr(exit) => (vpmu.write_msr(exit.index, exit.data), exit.error),
            VcpuExit::Hlt => break,
            other => return Err(format!("{other:?}").into()),
        };
        *error = outcome.is_err().into();
        // The hardware never saw that instruction.
        outcome.iter().for_each(|()| vpmu.retire(Rings::KERNEL));
    }
    println!("{} instructions", vcpu.get_regs()?.rax);
    Ok(())
}
