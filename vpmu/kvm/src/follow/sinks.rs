//! Where branches go, beside the guest's own PMU: to the host's trace, and into a crash report.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use vm_memory::GuestMemoryMmap;
use vpmu_core::{Branch, Rings};
use vpmu_guest::{Inspector, Observer, VcpuState};
use vpmu_trace::{BlockCount, Outputs};

use super::CodeCache;
use crate::cpu::Cpu;
use crate::error::Result;
use crate::host::lock;
use crate::vcpu::Vcpu;

const LAST_BRANCHES: usize = 32;

/// Takes one vCPU's branches or counts for the host. The vCPU waits for each call.
pub trait BranchSink: Send {
    /// The rings that it traces.
    fn rings(&self) -> Rings;

    /// What it takes of them. By default only the branches.
    fn outputs(&self) -> Outputs {
        Outputs {
            branches: true,
            blocks: false,
        }
    }

    /// Whether it is to be dropped.
    fn is_over(&self) -> bool;

    /// Whether it traces the task that the vCPU runs. Others run at full speed.
    fn covers_current_task(&mut self, memory: &GuestMemoryMmap, state: &VcpuState) -> bool;

    /// Takes branches that came in a row, and the state after them.
    fn push(&mut self, vcpu: u16, memory: &GuestMemoryMmap, state: VcpuState, branches: &[Branch]);

    /// Takes counts of one task's code, and the state after that has run.
    fn count(&mut self, _memory: &GuestMemoryMmap, _state: &VcpuState, _blocks: &[BlockCount]) {}
}

/// One of the branches that a vCPU took just before its VM ended, or Linux panicked.
#[derive(Clone, Debug)]
pub struct LastBranch {
    /// Which vCPU.
    pub vcpu: u16,
    /// Its addresses.
    pub branch: Branch,
    /// The functions at either end, where they are Linux's.
    pub functions: [Option<String>; 2],
}

/// What a VM's followers share.
#[derive(Default)]
pub(crate) struct Shared {
    pub(crate) cache: Option<CodeCache>,
    /// It holds some megabytes, which are freed with its last user.
    inspector: Mutex<Weak<Inspector>>,
    /// Never used itself. Its siblings share its record of failed searches, and do not repeat them.
    template: Mutex<Inspector>,
    has_panicked: AtomicBool,
    last_branches: Mutex<Vec<LastBranch>>,
}

impl Shared {
    pub(crate) fn inspector(&self) -> Arc<Inspector> {
        let mut shared = lock(&self.inspector);
        let inspector =
            (shared.upgrade()).unwrap_or_else(|| Arc::new(lock(&self.template).sibling()));
        *shared = Arc::downgrade(&inspector);
        inspector
    }

    /// After a reboot the kernel is elsewhere, and has not panicked.
    pub(crate) fn reset(&self) {
        *lock(&self.template) = Inspector::default();
        *lock(&self.inspector) = Weak::new();
        self.has_panicked.store(false, Ordering::Relaxed);
    }

    pub(crate) fn last_branches(&self) -> Vec<LastBranch> {
        let mut branches = lock(&self.last_branches).clone();
        branches.sort_by_key(|last| last.vcpu);
        branches
    }
}

pub(super) struct BranchSinks<'a> {
    pub(super) shared: &'a Shared,
    memory: &'a GuestMemoryMmap,
    pub(super) is_linux: bool,
    pub(super) vcpu: u16,
    pub(super) host: Option<Box<dyn BranchSink>>,
    /// From the first time that Linux is followed.
    inspector: Option<Arc<Inspector>>,
    recent: VecDeque<Branch>,
}

impl<'a> BranchSinks<'a> {
    pub(super) fn new(
        shared: &'a Shared,
        memory: &'a GuestMemoryMmap,
        is_linux: bool,
        vcpu: u16,
    ) -> Self {
        Self {
            host: None,
            inspector: None,
            recent: VecDeque::new(),
            shared,
            memory,
            is_linux,
            vcpu,
        }
    }

    fn has_panicked(&self) -> bool {
        self.shared.has_panicked.load(Ordering::Relaxed)
    }

    /// The rings that the host traces, and those whose blocks it counts. It stops at a panic: what
    /// follows is long and useless.
    #[inline]
    pub(super) fn rings(&mut self) -> (Rings, Rings) {
        let Some(sink) = &self.host else {
            return Default::default();
        };
        if self.has_panicked() || sink.is_over() {
            self.host = None;
            return Default::default();
        }
        let rings_if = |is_wanted| {
            if is_wanted {
                sink.rings()
            } else {
                Rings::empty()
            }
        };
        let Outputs { branches, blocks } = sink.outputs();
        (rings_if(branches), rings_if(blocks))
    }

    pub(super) fn count(
        &mut self,
        vcpu: &dyn Vcpu,
        cpu: &Cpu,
        blocks: &[BlockCount],
    ) -> Result<()> {
        if let Some(sink) = &mut self.host {
            sink.count(self.memory, &cpu.state(vcpu)?, blocks);
        }
        Ok(())
    }

    /// What is known of the guest, if it is Linux.
    pub(super) fn inspector(&mut self, vcpu: &dyn Vcpu, cpu: &Cpu) -> Result<Option<&Inspector>> {
        if !self.is_linux {
            return Ok(None);
        }
        let inspector = self
            .inspector
            .get_or_insert_with(|| self.shared.inspector());
        if inspector.findings().is_none() {
            inspector.learn(self.memory, &cpu.state(vcpu)?);
        }
        Ok(Some(inspector))
    }

    /// `traced` are the rings that anyone traces.
    pub(super) fn push(
        &mut self,
        vcpu: &dyn Vcpu,
        cpu: &Cpu,
        mut branches: &[Branch],
        rings: Rings,
        traced: Rings,
    ) -> Result<()> {
        if !traced.contains(rings) || self.has_panicked() {
            return Ok(());
        }
        if rings == Rings::KERNEL
            && let Some(panic) = self.inspector.as_ref().and_then(|known| known.panic())
            && let Some(call) = branches.iter().position(|branch| branch.to == panic)
        {
            branches = &branches[..=call];
            self.shared.has_panicked.store(true, Ordering::Relaxed);
        }
        self.recent
            .extend(&branches[branches.len().saturating_sub(LAST_BRANCHES)..]);
        self.recent
            .drain(..self.recent.len().saturating_sub(LAST_BRANCHES));
        match &mut self.host {
            Some(sink) if sink.rings().contains(rings) && sink.outputs().branches => {
                sink.push(self.vcpu, self.memory, cpu.state(vcpu)?, branches);
            }
            _ => {}
        }
        Ok(())
    }

    /// Keeps the last branches for a crash report, if the VM has ended during a trace.
    pub(super) fn save_last_branches(&mut self, vcpu: &dyn Vcpu, is_traced: bool) -> Result<()> {
        if !is_traced && !self.has_panicked() {
            return Ok(());
        }
        let memory = self.memory;
        let state = Cpu::read(vcpu, memory)?.state(vcpu)?;
        let mut observer = self.inspector.take().map(Observer::new);
        let mut name = |address| observer.as_mut()?.kernel_function(memory, &state, address);
        let named = self.recent.drain(..).map(|branch| LastBranch {
            vcpu: self.vcpu,
            functions: [name(branch.from), name(branch.to)],
            branch,
        });
        lock(&self.shared.last_branches).extend(named);
        Ok(())
    }
}
