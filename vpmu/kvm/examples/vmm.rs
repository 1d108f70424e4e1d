//! A whole VMM with a vPMU, from rust-vmm's crates and `vpmu-kvm`. It boots Linux on one vCPU,
//! with its serial console on standard output, until that reboots.
//!
//! ```sh
//! cargo run --example vmm -- KERNEL INITRAMFS [VPMU-OPTIONS [KERNEL-ARGUMENTS]]
//! ```
//!
//! The lines marked `vPMU` are all that it takes to add one.

#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io::{self, Stdout};
use std::sync::Arc;

use kvm_bindings::{kvm_pit_config, kvm_regs, kvm_userspace_memory_region};
use kvm_ioctls::{Kvm, VcpuExit, VcpuFd, VmFd};
use linux_loader::loader::bootparam::{boot_e820_entry, boot_params};
use linux_loader::loader::{BzImage, Elf, KernelLoader};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap};
use vm_superio::serial::NoEvents;
use vm_superio::{Serial, Trigger};
use vmm_sys_util::eventfd::EventFd;
use vpmu_kvm::{Descriptor, Entry, Handling, Kickable, VcpuPmu, VmConfig, VmPmu};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const RAM: u64 = 512 << 20;
const BOOT_PARAMS: u64 = 0x7000;
const PAGE_TABLES: u64 = 0x9000;
const CMDLINE: u64 = 0x2_0000;
const CONVENTIONAL_END: u64 = 0x9_fc00;
const HIGH_RAM: u64 = 1 << 20;

const SERIAL_PORT: u16 = 0x3f8;
const SERIAL_IRQ: u32 = 4;
const KEYBOARD_PORT: u16 = 0x64;
const KEYBOARD_RESET: u8 = 0xfe;

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let (Some(kernel), Some(initramfs)) = (arguments.next(), arguments.next()) else {
        return Err("usage: vmm KERNEL INITRAMFS [VPMU-OPTIONS [KERNEL-ARGUMENTS]]".into());
    };
    let [options, more] = [(); 2].map(|()| arguments.next().unwrap_or_default());
    let cmdline = format!("console=ttyS0 reboot=k panic=-1 pci=off i8042.nokbd i8042.noaux {more}");

    let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), RAM as usize)])?;
    let entry = load_linux(&memory, &kernel, &initramfs, &cmdline)?;
    let kvm = Kvm::new()?;
    let vm = Arc::new(create_vm(&kvm, &memory)?);
    let interrupt = EventFd::new(0)?;
    vm.register_irqfd(&interrupt, SERIAL_IRQ)?;
    let mut serial = Serial::new(Interrupt(interrupt), io::stdout());

    // vPMU: attach to the VM before it has a vCPU, and give each vCPU the edited CPUID.
    let mut cpuid = vpmu_kvm::cpuid::supported(&kvm)?;
    describe_one_cpu(&mut cpuid);
    let pmu = VmPmu::attach(
        &kvm,
        &vm,
        &mut cpuid,
        VmConfig::new(1, Some(options.parse()?)),
    )?;
    let vcpu = vm.create_vcpu(0)?;
    vcpu.set_cpuid2(&vpmu_kvm::cpuid::to_kvm(&cpuid)?)?;
    pmu.prepare(&vcpu)?;
    enter_long_mode(&vcpu, &memory, entry)?;

    // vPMU: on the vCPU's own thread, call it before each run and with each exit.
    let mut vcpu = Kickable::new(vcpu)?;
    let mut vcpu_pmu = VcpuPmu::new(&pmu, 0, &vcpu, &vm, &memory)?;
    loop {
        match vcpu_pmu.before_run(&mut vcpu)? {
            Entry::Run => {}
            Entry::Again => continue,
            Entry::CountsLost => break,
        }
        if let Handling::NotMine(exit) = vcpu_pmu.handle_exit(vcpu.run())?
            && !emulate_devices(exit, &mut serial)?
        {
            break;
        }
    }

    // vPMU: a count is right, or it is listed here.
    for loss in pmu.status().into_iter().flat_map(|status| status.losses) {
        eprintln!("loss: {}", loss.message);
    }
    Ok(())
}

fn create_vm(kvm: &Kvm, memory: &GuestMemoryMmap) -> Result<VmFd> {
    let vm = kvm.create_vm()?;
    vm.set_tss_address(0xfffb_d000)?;
    vm.create_irq_chip()?;
    vm.create_pit2(kvm_pit_config::default())?;
    let region = kvm_userspace_memory_region {
        memory_size: RAM,
        userspace_addr: memory.get_host_address(GuestAddress(0))? as u64,
        ..Default::default()
    };
    // SAFETY: the memory outlives the VM, and the advice changes none of it.
    unsafe {
        libc::madvise(
            region.userspace_addr as _,
            RAM as usize,
            libc::MADV_HUGEPAGE,
        );
        vm.set_user_memory_region(region)?;
    }
    Ok(vm)
}

/// KVM's table has the APIC ID of whichever host CPU read it.
fn describe_one_cpu(cpuid: &mut vpmu_core::Cpuid) {
    const HYPERVISOR: u32 = 1 << 31;
    cpuid
        .0
        .retain(|leaf| ![0xb, 0x1f, 0x8000_001e].contains(&leaf.function));
    cpuid.leaf(1).ebx &= 0xffff;
    cpuid.leaf(1).ecx |= HYPERVISOR;
}

/// Follows Linux's 64-bit boot protocol, and returns the entry point.
fn load_linux(
    memory: &GuestMemoryMmap,
    kernel: &str,
    initramfs: &str,
    cmdline: &str,
) -> Result<u64> {
    let (mut kernel, high) = (File::open(kernel)?, Some(GuestAddress(HIGH_RAM)));
    let (loaded, entry_offset) = match BzImage::load(memory, None, &mut kernel, high) {
        Ok(loaded) => (loaded, 0x200),
        Err(_) => (Elf::load(memory, None, &mut kernel, high)?, 0),
    };
    let initramfs = fs::read(initramfs)?;
    let initramfs_start = RAM.saturating_sub(initramfs.len() as u64) & !0xfff;
    memory.write_slice(&initramfs, GuestAddress(initramfs_start))?;
    memory.write_slice(cmdline.as_bytes(), GuestAddress(CMDLINE))?;

    let mut params = boot_params {
        hdr: loaded.setup_header.unwrap_or_default(),
        e820_entries: 2,
        ..Default::default()
    };
    params.hdr.type_of_loader = 0xff;
    params.hdr.cmd_line_ptr = CMDLINE as u32;
    params.hdr.ramdisk_image = initramfs_start as u32;
    params.hdr.ramdisk_size = initramfs.len() as u32;
    for (index, (addr, end)) in [(0, CONVENTIONAL_END), (HIGH_RAM, RAM)]
        .into_iter()
        .enumerate()
    {
        let size = end - addr;
        params.e820_table[index] = boot_e820_entry {
            addr,
            size,
            r#type: 1,
        };
    }
    memory.write_obj(params, GuestAddress(BOOT_PARAMS))?;
    Ok(loaded.kernel_load.0 + entry_offset)
}

/// With the first gigabyte mapped one to one.
fn enter_long_mode(vcpu: &VcpuFd, memory: &GuestMemoryMmap, entry: u64) -> Result<()> {
    const PRESENT_AND_WRITABLE: u64 = 3;
    const LARGE: u64 = 1 << 7;
    let [pml4, pdpt, directory] = [0, 1, 2].map(|level| PAGE_TABLES + 4096 * level);
    memory.write_obj(pdpt | PRESENT_AND_WRITABLE, GuestAddress(pml4))?;
    memory.write_obj(directory | PRESENT_AND_WRITABLE, GuestAddress(pdpt))?;
    for page in 0..512 {
        let mapping = page << 21 | LARGE | PRESENT_AND_WRITABLE;
        memory.write_obj(mapping, GuestAddress(directory + 8 * page))?;
    }

    let mut sregs = vcpu.get_sregs()?;
    sregs.cs = Descriptor(0x00af_9b00_0000_ffff).load(0x10);
    [sregs.ds, sregs.es, sregs.ss] = [Descriptor(0x00cf_9300_0000_ffff).load(0x18); 3];
    // Protection and paging; PAE; long mode, enabled and active.
    (sregs.cr0, sregs.cr4, sregs.efer) = (1 | 1 << 31, 1 << 5, 1 << 8 | 1 << 10);
    sregs.cr3 = pml4;
    vcpu.set_sregs(&sregs)?;
    Ok(vcpu.set_regs(&kvm_regs {
        rip: entry,
        rsi: BOOT_PARAMS,
        rflags: 2,
        ..Default::default()
    })?)
}

struct Interrupt(EventFd);

impl Trigger for Interrupt {
    type E = io::Error;

    fn trigger(&self) -> io::Result<()> {
        self.0.write(1)
    }
}

/// Returns whether the guest goes on.
fn emulate_devices(
    exit: VcpuExit,
    serial: &mut Serial<Interrupt, NoEvents, Stdout>,
) -> Result<bool> {
    let register = |port: u16| port.checked_sub(SERIAL_PORT).filter(|&offset| offset < 8);
    match exit {
        VcpuExit::IoOut(KEYBOARD_PORT, [KEYBOARD_RESET]) | VcpuExit::Shutdown => return Ok(false),
        VcpuExit::IoOut(port, &[byte]) if let Some(offset) = register(port) => {
            serial.write(offset as u8, byte)?;
        }
        VcpuExit::IoIn(port, [byte]) if let Some(offset) = register(port) => {
            *byte = serial.read(offset as u8);
        }
        VcpuExit::IoIn(_, data) | VcpuExit::MmioRead(_, data) => data.fill(0),
        VcpuExit::IoOut(..) | VcpuExit::MmioWrite(..) => {}
        other => return Err(format!("unexpected VM exit: {other:?}").into()),
    }
    Ok(true)
}
