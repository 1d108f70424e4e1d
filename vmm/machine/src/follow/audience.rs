//! Those for whom a vCPU is followed, beside its PMU: the host's trace, and a crash's report.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use kvm_ioctls::VcpuFd;
use vpmu_core::{Branch, Rings};
use vpmu_guest::{Inspector, Observer};

use super::trace::{LastBranch, Tracer};
use crate::board::Board;
use crate::devices::lock;
use crate::error::Result;
use crate::vcpu::cpu::Cpu;

const LAST_BRANCHES: usize = 32;

pub(super) struct Audience<'a> {
    board: &'a Board,
    pub(super) vcpu: u16,
    pub(super) tracer: Option<Tracer>,
    /// From the first time that Linux is followed.
    inspector: Option<Arc<Inspector>>,
    recent: VecDeque<Branch>,
}

impl<'a> Audience<'a> {
    pub(super) fn new(board: &'a Board, vcpu: u16) -> Self {
        Self {
            tracer: None,
            inspector: None,
            recent: VecDeque::new(),
            board,
            vcpu,
        }
    }

    fn has_panicked(&self) -> bool {
        self.board.traces.has_panicked.load(Ordering::Relaxed)
    }

    /// The rings that the host traces. What follows a panic is long, and tells nothing.
    pub(super) fn rings(&mut self) -> Rings {
        let has_panicked = self.has_panicked();
        self.tracer
            .take_if(|tracer| has_panicked || tracer.is_over());
        self.tracer.as_ref().map_or(Rings::empty(), Tracer::rings)
    }

    /// What is known of the guest, if it is Linux.
    pub(super) fn inspector(&mut self, vcpu: &VcpuFd, cpu: &Cpu) -> Result<Option<&Inspector>> {
        if !self.board.is_linux {
            return Ok(None);
        }
        let inspector = self
            .inspector
            .get_or_insert_with(|| self.board.feeds.inspector());
        if inspector.findings().is_none() {
            inspector.learn(&self.board.memory, &cpu.state(vcpu)?);
        }
        Ok(Some(inspector))
    }

    /// `traced` are the rings that anyone traces.
    pub(super) fn hear(
        &mut self,
        vcpu: &VcpuFd,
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
            self.board
                .traces
                .has_panicked
                .store(true, Ordering::Relaxed);
        }
        self.recent
            .extend(&branches[branches.len().saturating_sub(LAST_BRANCHES)..]);
        self.recent
            .drain(..self.recent.len().saturating_sub(LAST_BRANCHES));
        match &mut self.tracer {
            Some(tracer) if tracer.rings().contains(rings) => {
                tracer.send(self.vcpu, &self.board.memory, cpu.state(vcpu)?, branches);
            }
            _ => {}
        }
        Ok(())
    }

    /// Leaves the last branches for the machine's owner, if the end has come during a trace.
    pub(super) fn bequeath(&mut self, vcpu: &VcpuFd, is_traced: bool) -> Result<()> {
        if !is_traced && !self.has_panicked() {
            return Ok(());
        }
        let memory = &*self.board.memory;
        let state = Cpu::read(vcpu, memory)?.state(vcpu)?;
        let mut observer = self.inspector.take().map(Observer::new);
        let mut name = |address| observer.as_mut()?.kernel_function(memory, &state, address);
        let named = self.recent.drain(..).map(|branch| LastBranch {
            vcpu: self.vcpu,
            functions: [name(branch.from), name(branch.to)],
            branch,
        });
        lock(&self.board.traces.last_branches).extend(named);
        Ok(())
    }
}
