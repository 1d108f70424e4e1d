//! Notices when sampling samples its own work.
//!
//! From an overflow to its guest sample, a vCPU's thread works for the profiler. So the hypervisor's
//! further overflows in that time are a sample of the cost. They leave out the way back into the
//! guest and the sending of the guest sample, which makes the figure a lower bound.

use vpmu_profile::State;

/// Fewer could be chance.
const FEWEST: u64 = 10;
const TOLERABLE_PERCENT: u64 = 5;

#[derive(Default)]
pub(super) struct Cost {
    samples: u64,
    own: u64,
}

impl Cost {
    /// Takes the states of the overflows that one guest sample answered, in order.
    pub(super) fn add(&mut self, states: impl Iterator<Item = State>) {
        for (index, state) in states.enumerate() {
            self.samples += 1;
            self.own += u64::from(index > 0 && state == State::Hypervisor);
        }
    }

    /// What to tell the user, if the profile is distorted.
    pub(super) fn note(&self, vm: &str) -> Option<String> {
        let percent = (100 * self.own).checked_div(self.samples)?;
        (self.own >= FEWEST && percent >= TOLERABLE_PERCENT).then(|| {
            format!(
                "{vm}: at least {percent}% of the vCPUs' samples are of sampling's own work, which \
                 slows the guest and swells the hypervisor's share; lower -F or raise -c"
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_hypervisors_overflows_behind_another_are_our_own() {
        let mut cost = Cost::default();
        assert_eq!(cost.note("a"), None);
        for _ in 0..20 {
            cost.add([State::Hypervisor].into_iter());
            cost.add([State::GuestUser, State::GuestKernel].into_iter());
        }
        assert_eq!(cost.note("a"), None);
        for _ in 0..20 {
            cost.add([State::GuestUser, State::Hypervisor].into_iter());
        }
        assert!(cost.note("a").unwrap().contains("at least 20%"));
    }
}
