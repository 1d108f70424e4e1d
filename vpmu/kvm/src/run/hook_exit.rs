//! Gives each hook that a vCPU reaches to whoever it is for.
//!
//! | The hook is on | Then |
//! |---|---|
//! | the #GP handler, after an RDPMC | the trap serves that, and returns from the fault |
//! | any handler | the displaced prologue is carried out |
//! | an IRET or SYSRET | the follower emulates it |
//! | anything that those do not know | the hook is lifted, and its bytes are single-stepped |

use super::VcpuPmu;
use crate::cpu::Cpu;
use crate::error::Result;
use crate::follow::Event;
use crate::hooks::{Hook, Passage, Site};
use crate::vcpu::Vcpu;

const FIRST_INTERRUPT: u8 = 32;

impl<'a> VcpuPmu<'a> {
    /// An OUT to the hook port has exited. Returns whether it was a hook's.
    pub(super) fn hook_exit(&mut self, vcpu: &dyn Vcpu) -> Result<bool> {
        let mut cpu = self.follower.take_cpu(vcpu)?;
        let Some(hook) = self.passage.exited(&cpu) else {
            return Ok(false);
        };
        if matches!(hook.site, Site::Entry(FIRST_INTERRUPT..))
            && cpu.undo_repeated_interrupt(hook.address)
        {
            self.follower.store(vcpu, &mut cpu)?;
        }
        let event = (self.follower).end_step_at(vcpu, &mut cpu, hook, self.driver.as_mut())?;
        self.dispatch(vcpu, &mut cpu, hook, event)?;
        self.vm.hooks.tidy(&cpu.space);
        self.follower.keep_cpu(cpu);
        Ok(true)
    }

    /// The follower has come to a hook without running its OUT.
    pub(super) fn follower_at_hook(&mut self, vcpu: &dyn Vcpu, hook: Hook) -> Result<()> {
        let mut cpu = self.follower.take_cpu(vcpu)?;
        self.dispatch(vcpu, &mut cpu, hook, None)?;
        self.follower.keep_cpu(cpu);
        Ok(())
    }

    /// `event` is the interrupt or exception that has led here, if the follower saw it.
    fn dispatch(
        &mut self,
        vcpu: &dyn Vcpu,
        cpu: &mut Cpu<'a>,
        hook: Hook,
        event: Option<Event>,
    ) -> Result<()> {
        let (follower, mut driver) = (&mut self.follower, self.driver.as_mut());
        if !matches!(hook.site, Site::Entry(_)) {
            follower.expect_user_mode();
        }
        if let (Site::Rdpmc(_), Some(rdpmc), Some(driver)) = (hook.site, &self.rdpmc, &mut driver)
            && rdpmc.serve(cpu, &mut *driver.engine).is_some()
        {
            return follower.store(vcpu, cpu);
        }
        if let Some(event) = event {
            follower.record_event(vcpu, cpu, event, &mut driver)?;
        }
        if hook.site == Site::Return {
            if follower.emulate_return(vcpu, cpu, hook, &mut driver)? {
                return Ok(());
            }
        } else if let Some(instructions) = Passage::run_prologue(cpu, &hook) {
            if let Some(driver) = driver {
                (0..instructions).for_each(|_| driver.retire(cpu.ring()));
            }
            return follower.store(vcpu, cpu);
        }
        self.passage.lift(hook, cpu);
        follower.wake();
        Ok(())
    }
}
