//! Hosts whose KVM lets RDPMC through although its own PMU is off, as AMD's did before Linux 6.9.
//!
//! RDPMC then reads zero, and no fault tells us of it. The host's module mends that. Without it,
//! we can still find a Linux kernel's own RDPMCs and make them RDMSRs beforehand.

use kvm_bindings::kvm_regs;
use kvm_ioctls::{VcpuExit, VcpuFd};
use vm_memory::{Bytes, GuestAddress};
use vpmu_core::Vendor;
use vpmu_guest::{AddressSpace, LinearAddress, PagingRegisters};

use super::trap::{RDMSR, RDPMC};
use crate::board::Board;
use crate::error::{Context, Result};
use crate::memory::{self, MIB};
use crate::vcpu::segment;
use crate::{host, machine, patch};

const PAGE: usize = 4096;
/// How far a kernel's text reaches, at most, to either side of any part of it.
const TEXT_REACH: u64 = 64 * MIB;
/// `shl $32, %rdx`, with which Linux joins the two halves. A tracepoint's NOP may come first.
const SEQUELS: [&[u8]; 3] = [
    b"\x48\xc1\xe2\x20",
    b"\x66\x90\x48\xc1\xe2\x20",
    b"\x0f\x1f\x44\x00\x00\x48\xc1\xe2\x20",
];

/// Whether this is such a host. Older kernels are tried, since many have the mend.
pub(crate) fn is_lenient() -> Result<bool> {
    const OUT: [u8; 2] = [0xe6, 0x80];
    if vpmu_source::host_vendor() != Some(Vendor::Amd) || host::linux() >= (6, 9) {
        return Ok(false);
    }
    let vm = host::open_kvm()?.create_vm().to("create a VM")?;
    let memory = memory::allocate(2 * MIB)?;
    memory::register(&vm, &memory)?;
    machine::disable_kvms_pmu(&vm)?;
    // The vector table is zeros, so a fault leads to the HLT.
    let code = [(0, &[0xf4][..]), (0x1000, &[RDPMC, OUT].concat())];
    for (address, bytes) in code {
        (memory.write_slice(bytes, GuestAddress(address))).to("write to a guest")?;
    }
    let mut vcpu = vm.create_vcpu(0).to("create a vCPU")?;
    let mut sregs = vcpu.get_sregs().to("read a vCPU's registers")?;
    (sregs.cs.base, sregs.cs.selector) = (0, 0);
    let regs = kvm_regs {
        rip: 0x1000,
        rflags: 2,
        ..Default::default()
    };
    (vcpu.set_sregs(&sregs).and_then(|()| vcpu.set_regs(&regs))).to("set a vCPU's registers")?;
    let exit = vcpu.run().to("try RDPMC")?;
    Ok(matches!(exit, VcpuExit::IoOut(..)))
}

/// Whether this guest's RDPMCs must be rewritten before it runs them.
pub(super) fn applies(board: &Board) -> bool {
    board.is_linux && board.vpmu.as_ref().is_some_and(|vpmu| vpmu.misses_rdpmc)
}

/// A snapshot's hook does not show that they have been: its host may have had no need.
/// Finding none is no failure here, since each one that has faulted is an RDMSR already.
pub(crate) fn rewrite_restored_rdpmcs(board: &Board, boot_vcpu: &VcpuFd) -> Result<()> {
    /// With page-table isolation, user mode runs on a root that lacks most of the kernel.
    const USER_ROOT: u64 = 1 << 12;
    let Some(hook) = board.hooks.for_rdpmc().filter(|_| applies(board)) else {
        return Ok(());
    };
    let paging = segment::paging(&boot_vcpu.get_sregs().to("read a vCPU's registers")?);
    let space = [paging.cr3 & !USER_ROOT, paging.cr3]
        .map(|cr3| AddressSpace::new(&board.memory, PagingRegisters { cr3, ..paging }))
        .into_iter()
        .find(|space| patch::is_hooked(hook.address, space));
    space.inspect(|space| _ = rewrite_rdpmcs(space, hook.address));
    Ok(())
}

/// Rewrites the RDPMCs in the Linux text that `inside` is part of, and says whether it found any.
pub(super) fn rewrite_rdpmcs(space: &AddressSpace, inside: LinearAddress) -> bool {
    let middle = inside.0 & !(PAGE as u64 - 1);
    let pages = middle.saturating_sub(TEXT_REACH)..middle.saturating_add(TEXT_REACH);
    let is_text = |page: &LinearAddress| space.walk(*page).is_some_and(|page| page.is_executable);
    // With the start of the next page, for a site that straddles the two.
    let mut code = [0; PAGE + 16];
    let mut has_found = false;
    for page in pages.step_by(PAGE).map(LinearAddress).filter(is_text) {
        code[PAGE..].fill(0);
        space.read_into(page, &mut code);
        for offset in sites(&code).filter(|&offset| offset < PAGE) {
            has_found |= space.write(page.plus(offset as u64), &RDMSR).is_some();
        }
    }
    has_found
}

/// No other instruction that a compiler emits ends in these bytes and has such a sequel.
fn sites(code: &[u8]) -> impl Iterator<Item = usize> {
    memchr::memmem::find_iter(code, &RDPMC).filter(|offset| {
        let rest = &code[offset + RDPMC.len()..];
        SEQUELS.iter().any(|sequel| rest.starts_with(sequel))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_that_looks_like_rdpmc_is_left_alone() {
        let call = b"\xe8\x0f\x33\x01\x00\x48\xc1\xe2\x20";
        let real = b"\x89\xf9\x0f\x33\x66\x90\x48\xc1\xe2\x20";
        assert_eq!(Vec::from_iter(sites(&[&call[..], real].concat())), [11]);
    }
}
