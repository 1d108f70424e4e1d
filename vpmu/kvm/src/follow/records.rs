//! Runs the guest's loop over its last branch records.
//!
//! A stock driver reads all 32 or 64 of their registers for each sample, and clears them at each
//! switch of task. Interpreting that loop is several times cheaper than a VM exit for each.

use vpmu_core::Rings;

use super::{Follower, State};
use crate::cpu::Cpu;
use crate::driver::Driver;
use crate::error::Result;
use crate::kick;
use crate::vcpu::Vcpu;

/// Getting into the interpreter and out costs as much as this many exits.
const BREAK_EVEN: usize = 4;

impl Follower<'_> {
    /// Call after an exit for an access to `msr`.
    pub(crate) fn run_through_records(
        &mut self,
        vcpu: &mut dyn Vcpu,
        driver: &mut Driver,
        msr: u32,
    ) -> Result<()> {
        let Some(accesses) = (driver.engine.as_registers()).and_then(|pmu| pmu.pass_after(msr))
        else {
            return Ok(());
        };
        let may_run = !self.has_failed_at_records
            && matches!(self.state, State::Native { .. })
            && !self.wishes(Some(driver)).all().contains(Rings::KERNEL)
            && !driver.only_steps();
        let Some(pmu) = driver.engine.as_registers().filter(|_| may_run) else {
            return Ok(());
        };
        let mut cpu = Cpu::new(vcpu.finish_io_and_read(), self.memory);
        self.state = State::default();
        let has_breakpoints = self.debug.has_breakpoints(vcpu)?;
        self.debug.forget_breakpoints();
        let mut served = 0;
        if let Some(context) = cpu.interpreter_context().filter(|_| !has_breakpoints) {
            let access = |msr, value| pmu.access_record(msr, value).inspect(|_| served += 1);
            let interpreter = self.interpreter.get();
            let mut registers = cpu.registers();
            let run = interpreter.run_burst(&context, &mut registers, accesses, access);
            cpu.set_registers(&registers);
            cpu.write_back(vcpu)?;
            if run.is_in_shadow() {
                vcpu.hold_interrupts_after_sti()?;
            }
            self.was_sampled = kick::is_sample_wanted();
        }
        self.has_failed_at_records = served < BREAK_EVEN;
        Ok(())
    }
}
