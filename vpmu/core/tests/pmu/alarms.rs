//! No order of exits postpones an overflow's interrupt.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use vpmu_core::{Health, Rings};

use crate::rig::*;

/// What a microsecond of the guest's counts. The host's alarms are no finer.
const PER_STEP: u64 = 1000;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Exit {
    /// One that is nothing to the PMU, such as for MMIO.
    Plain,
    /// The VMM has carried instructions out: port I/O, or those that a hook has displaced.
    Credit(u64),
    Read,
    /// A second counter starts, on the same event or on another, or stops.
    Other(Option<bool>),
    /// The host takes its counters away.
    Theft,
}

/// A guest that samples its instructions on the first counter.
pub(crate) trait Sampler {
    /// Starts a period, as a handler does.
    fn arm(&mut self, period: u64);
    fn step(&mut self);
    fn exit(&mut self, why: Exit);
    fn interrupts(&self) -> u32;
    fn has_lost(&mut self) -> bool;
}

#[derive(Debug)]
pub(crate) struct Script {
    period: u64,
    /// Each after so many steps.
    exits: Vec<(u64, Exit)>,
}

impl Script {
    pub(crate) fn any() -> impl Strategy<Value = Self> {
        let exit = prop_oneof![
            100 => Just(Exit::Plain),
            200 => prop_oneof![1..4u64, 1..3000u64].prop_map(Exit::Credit),
            20 => Just(Exit::Read),
            20 => any::<Option<bool>>().prop_map(Exit::Other),
            1 => Just(Exit::Theft),
        ];
        let exits = prop::collection::vec((0..20u64, exit), 0..200);
        (1000..100_000u64, exits).prop_map(|(period, exits)| Self { period, exits })
    }

    /// Each interrupt comes in the very step or exit in which its period ends, until a loss.
    pub(crate) fn assert_on_time(&self, guest: &mut impl Sampler) {
        let (mut events, mut handled) = (0, 0);
        guest.arm(self.period);
        for &(steps, exit) in &self.exits {
            for turn in 0..=steps {
                events += match (turn < steps, exit) {
                    (true, _) => PER_STEP,
                    (false, Exit::Credit(instructions)) => instructions,
                    (false, _) => 0,
                };
                match turn < steps {
                    true => guest.step(),
                    false => guest.exit(exit),
                }
                let is_due = events >= self.period;
                if guest.interrupts() != handled + u32::from(is_due) {
                    return assert!(guest.has_lost(), "{events} events of {}", self.period);
                }
                if is_due {
                    (events, handled) = (0, handled + 1);
                    guest.arm(self.period);
                }
            }
        }
    }
}

impl Sampler for Rig {
    fn arm(&mut self, period: u64) {
        self.enable(0);
        self.acknowledge(1);
        self.preset(0, RANGE - period);
        self.select(0, INSTRUCTIONS | INTERRUPT);
        self.enable(0b11);
    }

    fn step(&mut self) {
        self.run(1);
    }

    fn exit(&mut self, why: Exit) {
        match why {
            Exit::Plain => {}
            Exit::Credit(instructions) => {
                (0..instructions).for_each(|_| self.vpmu.retire(Rings::USER));
            }
            Exit::Read => _ = self.count(0),
            Exit::Other(Some(true)) => self.select(1, INSTRUCTIONS),
            Exit::Other(Some(false)) => self.select(1, 9 | USER | ENABLE),
            Exit::Other(None) => self.select(1, 0),
            Exit::Theft => self.host.borrow().afflict(Health::Stolen),
        }
        self.enter();
    }

    fn interrupts(&self) -> u32 {
        self.apic.interrupts
    }

    fn has_lost(&mut self) -> bool {
        self.vpmu.poll();
        // Intel's raw event is one that this host lacks, which excuses nothing.
        self.losses()
            .iter()
            .any(|&kind| kind != vpmu_core::LossKind::Unsupported)
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn every_overflow_interrupts_on_time(script in Script::any()) {
        for vendor in VENDORS {
            script.assert_on_time(&mut Rig::new(vendor, 2));
        }
    }
}
