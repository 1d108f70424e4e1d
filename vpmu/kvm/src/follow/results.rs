//! Passes what has run on to the guest's PMU and to the host's sink.

use vpmu_core::{BranchCounts, Retired, Rings};
use vpmu_trace::BlockCount;

use super::{Follower, Pmu};
use crate::cpu::Cpu;
use crate::error::Result;
use crate::vcpu::Vcpu;

impl<'a> Follower<'a> {
    pub(super) fn retire(
        &mut self,
        ring: Rings,
        instructions: u64,
        counts: &BranchCounts,
        pmu: &mut Pmu<'_, 'a>,
    ) {
        self.window.since_event += instructions;
        if let Some(pmu) = pmu {
            let branches = counts.total();
            pmu.engine.credit(
                ring,
                Retired {
                    instructions,
                    branches,
                },
            );
            if pmu.is_exact() {
                pmu.engine.credit_branches(ring, counts);
            }
        }
    }

    pub(super) fn profile_one(&mut self, ring: Rings, address: u64, branch_counts: BranchCounts) {
        if self.wanted.profiled.contains(ring) {
            self.blocks.push(BlockCount {
                instructions: 1,
                address,
                branch_counts,
            });
        }
    }

    /// Passes on the blocks and branches so far. The branches all lead from one ring to another or
    /// the same.
    pub(super) fn emit(
        &mut self,
        vcpu: &dyn Vcpu,
        cpu: &Cpu,
        from: Rings,
        to: Rings,
        pmu: &mut Pmu<'_, 'a>,
    ) -> Result<()> {
        if !self.blocks.is_empty() {
            self.sinks.count(vcpu, cpu, &self.blocks)?;
            self.blocks.clear();
        }
        if self.branches.is_empty() {
            return Ok(());
        }
        if let Some(pmu) = pmu {
            if from == to {
                self.add_to_stack(cpu, from, pmu);
            }
            pmu.engine.record(&self.branches, from, to, cpu);
        }
        let outcome = self
            .sinks
            .push(vcpu, cpu, &self.branches, from | to, self.wanted.traced());
        self.branches.clear();
        outcome
    }
}
