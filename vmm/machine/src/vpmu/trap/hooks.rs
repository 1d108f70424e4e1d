//! The #GP handlers that have been patched, in a whole VM.

use std::ops::RangeInclusive;
use std::sync::Mutex;

use vpmu_guest::LinearAddress;

use super::cpu::Cpu;
use super::prologue::Prologue;
use crate::boot::KernelKind;
use crate::devices::lock;

pub(super) const FAULT_PORT: u8 = 0xe4;
pub(super) const SYSCALL_PORT: u8 = 0xe5;
const OUT: u8 = 0xe6;
/// The second OUT is written only where CSTAR needs somewhere to point.
const PATCH: [u8; 4] = [OUT, FAULT_PORT, OUT, SYSCALL_PORT];
const MAX_HOOKS: usize = 256;

#[derive(Clone, Copy)]
pub(super) struct Hook {
    pub(super) handler: LinearAddress,
    pub(super) original: [u8; 8],
    /// `None` if the displaced instructions must be put back and single-stepped.
    pub(super) prologue: Option<Prologue>,
}

pub(crate) struct Hooks {
    pub(super) is_linux: bool,
    pub(super) guards_cstar: bool,
    hooks: Mutex<Vec<Hook>>,
}

impl Hooks {
    /// Linux leaves CSTAR unset on what it takes for Intel. An AMD CPU would then let any
    /// 32-bit program SYSCALL into ring 0 at address 0, so `intel_on_amd` guards it.
    pub(crate) fn new(kernel: KernelKind, intel_on_amd: bool) -> Self {
        Self {
            is_linux: kernel.is_linux(),
            guards_cstar: kernel.is_linux() && intel_on_amd,
            hooks: Mutex::default(),
        }
    }

    /// The MSRs that stand for RDPMC's indices.
    ///
    /// A kernel-mode RDPMC of Linux's that has faulted once becomes an RDMSR, which has the
    /// same size and registers and costs one exit, not two. Linux has no other use for these
    /// numbers, and gives RDPMC no others; of other guests we cannot know that.
    pub(crate) fn rdpmc_aliases(&self) -> &'static [RangeInclusive<u32>] {
        if self.is_linux {
            &[0..=7, 0x4000_0000..=0x4000_0002]
        } else {
            &[]
        }
    }

    /// Whether every RDPMC is caught. While a handler is being stepped, other vCPUs' are not.
    pub(crate) fn are_reliable(&self) -> bool {
        self.latest().is_some_and(|hook| hook.prologue.is_some())
    }

    pub(super) fn latest(&self) -> Option<Hook> {
        lock(&self.hooks).last().copied()
    }

    pub(super) fn patch(&self) -> &'static [u8] {
        &PATCH[..if self.guards_cstar { 4 } else { 2 }]
    }

    pub(super) fn find(&self, handler: LinearAddress) -> Option<Hook> {
        lock(&self.hooks)
            .iter()
            .copied()
            .find(|hook| hook.handler == handler)
    }

    /// Patches the vCPU's present #GP handler, unless that has been done.
    pub(super) fn install(&self, cpu: &Cpu) -> Option<()> {
        let handler = cpu.general_protection_handler()?;
        let mut hooks = lock(&self.hooks);
        let original = cpu.space.read(handler)?;
        if original.starts_with(self.patch()) {
            return Some(());
        }
        hooks.retain(|hook| hook.handler != handler);
        if hooks.len() == MAX_HOOKS {
            return None;
        }
        let prologue = Prologue::decode(&original, self.patch().len());
        hooks.push(Hook {
            handler,
            original,
            prologue,
        });
        cpu.space.write(handler, self.patch())
    }
}
