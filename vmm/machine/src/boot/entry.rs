//! The state in which the first vCPU enters the kernel.

use kvm_bindings::{kvm_dtable, kvm_regs};
use kvm_ioctls::VcpuFd;
use vm_memory::GuestMemoryMmap;
use zerocopy::IntoBytes;

use super::{PAGE_SIZE, multiboot, write_low};
use crate::error::{Context, Result};
use crate::memory::{BOOT_INFO, BOOT_STACK_TOP, GDT, PAGE_TABLES};
use vpmu_kvm::Descriptor;

const CODE_32: Descriptor = Descriptor(0x00cf_9b00_0000_ffff);
const CODE_64: Descriptor = Descriptor(0x00af_9b00_0000_ffff);
const DATA: Descriptor = Descriptor(0x00cf_9300_0000_ffff);
// The selectors that Linux's protocol asks for.
const CODE_SELECTOR: u16 = 0x10;
const DATA_SELECTOR: u16 = 0x18;

const CR0_PROTECTED: u64 = 1 | 1 << 4;
const CR0_PAGING: u64 = 1 << 31;
const CR4_PAE: u64 = 1 << 5;
const EFER_LONG_MODE: u64 = 1 << 8 | 1 << 10;
const RFLAGS_ALWAYS_SET: u64 = 2;

const PRESENT_WRITABLE: u64 = 3;
const LARGE_PAGE: u64 = 1 << 7;

/// A protocol, and the kernel's first instruction.
#[derive(Clone, Copy)]
pub(crate) enum Entry {
    /// 64-bit mode, with the first 4 GiB mapped to themselves.
    Linux(u64),
    /// Flat 32-bit mode.
    Multiboot(u64),
}

impl Entry {
    fn gdt(self) -> [u64; 4] {
        [0, 0, self.code().0, DATA.0]
    }

    fn code(self) -> Descriptor {
        match self {
            Self::Linux(_) => CODE_64,
            Self::Multiboot(_) => CODE_32,
        }
    }

    pub(super) fn write_tables(self, memory: &GuestMemoryMmap) {
        write_low(memory, GDT, self.gdt().as_bytes());
        let table = |index| PAGE_TABLES + index * PAGE_SIZE;
        let link = |index| table(index) | PRESENT_WRITABLE;
        let pages: Vec<u64> = (0..2048)
            .map(|page| page << 21 | LARGE_PAGE | PRESENT_WRITABLE)
            .collect();
        write_low(memory, table(0), link(1).as_bytes());
        write_low(memory, table(1), [2, 3, 4, 5].map(link).as_bytes());
        write_low(memory, table(2), pages.as_bytes());
    }

    pub(crate) fn enter(self, vcpu: &VcpuFd) -> Result<()> {
        let mut sregs = vcpu.get_sregs().context("read the boot vCPU's registers")?;
        let data = DATA.load(DATA_SELECTOR);
        sregs.cs = self.code().load(CODE_SELECTOR);
        [sregs.ds, sregs.es, sregs.fs, sregs.gs, sregs.ss] = [data; 5];
        sregs.gdt.base = GDT;
        sregs.gdt.limit = size_of_val(&self.gdt()) as u16 - 1;
        sregs.idt = kvm_dtable::default();
        sregs.cr0 = CR0_PROTECTED;

        let mut regs = kvm_regs {
            rflags: RFLAGS_ALWAYS_SET,
            rsp: BOOT_STACK_TOP,
            ..Default::default()
        };
        match self {
            Self::Linux(rip) => {
                (regs.rip, regs.rsi) = (rip, BOOT_INFO);
                sregs.cr0 |= CR0_PAGING;
                sregs.cr3 = PAGE_TABLES;
                sregs.cr4 = CR4_PAE;
                sregs.efer = EFER_LONG_MODE;
            }
            Self::Multiboot(rip) => {
                (regs.rip, regs.rax, regs.rbx) = (rip, multiboot::LOADER_MAGIC, BOOT_INFO);
            }
        }
        vcpu.set_sregs(&sregs).context("set the boot vCPU's mode")?;
        vcpu.set_regs(&regs)
            .context("set the boot vCPU's registers")
    }
}
