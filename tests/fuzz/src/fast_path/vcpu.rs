//! A vCPU's run loop, with the host's module or without.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use vpmu_core::paravirt::Paravirt;
use vpmu_core::{Allowance, Delivery, Fault, InterruptSink, Layout, Planner, Rings, Vendor, Vpmu};

use super::host::{Host, Module, RAISE, RETURN, SERVED, vp_access, vp_poll};

/// As the top half of a rule's key.
#[derive(Clone, Copy, Debug)]
pub(super) enum Access {
    Rdmsr = 1,
    Wrmsr,
    Rdpmc,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Shape {
    Registers(Layout),
    Paravirt(u8),
}

enum Pmu {
    Registers(Box<Vpmu>),
    Paravirt(Box<Paravirt<Host>>),
}

/// For a method that both kinds of PMU have.
macro_rules! either {
    ($vcpu:ident, $pmu:ident => $call:expr) => {
        match &mut $vcpu.pmu {
            Pmu::Registers($pmu) => $call,
            Pmu::Paravirt($pmu) => $call,
        }
    };
}

#[derive(Default)]
struct Pmis(u64);

impl InterruptSink for Pmis {
    type Error = Infallible;

    fn raise(&mut self) -> Result<Delivery, Infallible> {
        self.0 += 1;
        Ok(Delivery::Delivered)
    }
}

pub(super) struct Vcpu {
    pmu: Pmu,
    pub(super) host: Host,
    pub(super) module: Module,
    planner: Planner,
    uses_module: bool,
    epoch: Instant,
    deadline: Option<Instant>,
    pmis: Pmis,
    /// By the module: accesses, and PMIs.
    pub(super) served: [u64; 2],
}

impl Vcpu {
    pub(super) fn new(shape: Shape, epoch: Instant, uses_module: bool) -> Self {
        let host = Host::new(match shape {
            Shape::Registers(layout) => layout.general() + layout.fixed(),
            Shape::Paravirt(counters) => counters,
        });
        let (mut module, source) = (Module::new(host.clone()), Box::new(host.clone()));
        module.now = 1_000_000_000;
        let pmu = match shape {
            Shape::Registers(layout) => {
                let mut pmu = Vpmu::new(layout, source);
                pmu.write_rules(&mut module.plan, true);
                Pmu::Registers(pmu.into())
            }
            Shape::Paravirt(counters) => {
                let mut pmu = Paravirt::new(counters, Vendor::Amd, source, host.clone());
                pmu.write_rules(&mut module.plan);
                Pmu::Paravirt(pmu.into())
            }
        };
        Self {
            planner: Planner::new(epoch),
            deadline: None,
            pmis: Pmis::default(),
            served: [0; 2],
            pmu,
            host,
            module,
            uses_module,
            epoch,
        }
    }

    fn now(&self) -> Instant {
        self.epoch + Duration::from_nanos(self.module.now)
    }

    pub(super) fn is_handed_over(&self) -> bool {
        self.planner.is_handed_over()
    }

    /// Does `work` in user space.
    fn exit<T>(&mut self, work: impl FnOnce(&mut Pmu, Instant) -> T) -> T {
        let now = self.now();
        if self.is_handed_over() {
            either!(self, pmu => pmu.take_back(&mut self.planner, &mut self.module.plan));
        }
        let outcome = work(&mut self.pmu, now);
        let Ok(deadline) = either!(self, pmu => pmu.before_entry(now, &mut self.pmis));
        self.deadline = deadline;
        either!(self, pmu => pmu.take_losses().for_each(drop));
        if self.uses_module {
            either!(self, pmu => pmu.hand_over(&mut self.planner, &mut self.module.plan, now));
        }
        outcome
    }

    pub(super) fn kick(&mut self) {
        self.exit(|pmu, now| match pmu {
            Pmu::Registers(pmu) => pmu.poll(),
            Pmu::Paravirt(pmu) => pmu.poll(now),
        });
    }

    pub(super) fn allow(&mut self, allowance: Allowance) {
        self.exit(|pmu, now| match pmu {
            Pmu::Registers(pmu) => pmu.set_allowance(allowance),
            Pmu::Paravirt(pmu) => pmu.set_allowance(allowance, now),
        });
    }

    fn carry_out(&mut self, result: u32) {
        self.pmis.0 += u64::from(result & RAISE != 0);
        self.served[1] += u64::from(result & RAISE != 0);
        if result & RETURN != 0 {
            self.kick();
        }
    }

    pub(super) fn run(&mut self, ring: Rings, amount: u64, nanoseconds: u64) {
        self.module.now += nanoseconds;
        match (self.host.count(ring, amount), self.is_handed_over()) {
            _ if self.deadline.is_some_and(|deadline| deadline <= self.now()) => self.kick(),
            (true, true) => {
                let result = vp_poll(&mut self.module);
                self.carry_out(result);
            }
            (true, false) => self.kick(),
            (false, _) => {}
        }
    }

    /// The module is told `rings`, which holds `ring`.
    pub(super) fn access(
        &mut self,
        (access, index, value): (Access, u32, u64),
        (ring, rings): (Rings, Rings),
    ) -> Result<u64, Fault> {
        let (key, mut read) = ((access as u64) << 32 | u64::from(index), value);
        let result = vp_access(&mut self.module, key, &mut read, rings.bits().into());
        if result & SERVED != 0 {
            self.served[0] += 1;
            self.carry_out(result);
            return Ok(read);
        }
        self.exit(|pmu, now| match pmu {
            Pmu::Registers(pmu) => match access {
                Access::Rdmsr => pmu.read_msr(index),
                Access::Wrmsr => pmu.write_msr(index, value).map(|()| value),
                Access::Rdpmc => pmu.rdpmc(index),
            }
            .inspect(|_| pmu.retire(ring)),
            Pmu::Paravirt(pmu) => {
                (pmu.ring(value, now).map(|()| value)).inspect(|_| pmu.retire(ring))
            }
        })
    }

    /// What the guest can see without an exit.
    pub(super) fn view(&self) -> (u64, Vec<u8>) {
        (self.pmis.0, self.host.0.borrow().page.clone())
    }

    /// What a snapshot would keep, and what the tenant would be charged.
    pub(super) fn state(&mut self) -> String {
        let saved = self.exit(|pmu, now| match pmu {
            Pmu::Registers(pmu) => format!("{:?}", pmu.save()),
            Pmu::Paravirt(pmu) => format!("{:?}", pmu.save(now)),
        });
        format!("{saved} {:?}", either!(self, pmu => pmu.consumption()))
    }
}
