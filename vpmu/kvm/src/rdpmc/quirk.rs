//! Hosts whose KVM lets RDPMC through although its own PMU is off, as AMD's did before Linux 6.9.
//!
//! RDPMC then reads zero, and no fault tells us of it. The host's module fixes that. Without it,
//! we can still find a Linux kernel's own RDPMCs and make them RDMSRs beforehand.

use kvm_ioctls::{Kvm, VcpuExit};
use vm_memory::GuestMemoryMmap;
use vpmu_core::Vendor;
use vpmu_guest::{AddressSpace, LinearAddress, PagingRegisters};

use super::{RDMSR, RDPMC};
use crate::cpu::segment;
use crate::error::{Context, Result};
use crate::hooks::{self, Hooks};
use crate::host;
use crate::probe::ProbeGuest;
use crate::vcpu::Vcpu;

const PAGE: usize = 4096;
/// How far a kernel's text reaches, at most, to either side of any part of it.
const TEXT_REACH: u64 = 64 << 20;
/// `shl $32, %rdx`, with which Linux joins the two halves. A tracepoint's NOP may come first.
const NEXT_INSTRUCTIONS: [&[u8]; 3] = [
    b"\x48\xc1\xe2\x20",
    b"\x66\x90\x48\xc1\xe2\x20",
    b"\x0f\x1f\x44\x00\x00\x48\xc1\xe2\x20",
];

/// Whether KVM itself answers RDPMC, with zero, unless the host's module is attached to the vCPU.
/// On an older kernel it runs a tiny guest to find out, since many have the fix backported.
pub fn kvm_answers_rdpmc(kvm: &Kvm) -> Result<bool> {
    const OUT: [u8; 2] = [0xe6, 0x80];
    if host::vendor() != Vendor::Amd || host::linux_version() >= (6, 9) {
        return Ok(false);
    }
    let mut guest = ProbeGuest::new(kvm, &[RDPMC, OUT].concat())?;
    let exit = guest.vcpu.run().context("try RDPMC")?;
    Ok(matches!(exit, VcpuExit::IoOut(..)))
}

/// A restored hook does not show that the RDPMCs have been rewritten: its host may have had no need.
/// Finding none is no failure here, since each one that has faulted is an RDMSR already.
pub(crate) fn rewrite_after_restore(
    hooks: &Hooks,
    memory: &GuestMemoryMmap,
    boot_vcpu: &dyn Vcpu,
) -> Result<()> {
    /// With page-table isolation, user mode runs on a root that lacks most of the kernel.
    const USER_ROOT: u64 = 1 << 12;
    let Some(hook) = hooks.for_rdpmc() else {
        return Ok(());
    };
    let paging = segment::paging(&boot_vcpu.sregs()?);
    let space = [paging.cr3 & !USER_ROOT, paging.cr3]
        .map(|cr3| AddressSpace::new(memory, PagingRegisters { cr3, ..paging }))
        .into_iter()
        .find(|space| hooks::is_hooked(hook.address, space));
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

/// No other instruction that a compiler emits ends in these bytes and is followed by one of those.
fn sites(code: &[u8]) -> impl Iterator<Item = usize> {
    memchr::memmem::find_iter(code, &RDPMC).filter(|offset| {
        let rest = &code[offset + RDPMC.len()..];
        NEXT_INSTRUCTIONS.iter().any(|next| rest.starts_with(next))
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
