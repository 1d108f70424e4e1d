//! Fits one tenant's leases on this host into its `fleet_counters`.

/// One lease's counters for each vCPU.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Want {
    pub(crate) vcpus: u8,
    pub(crate) held: u8,
    pub(crate) wanted: u8,
    /// Fewer than this are of no use.
    pub(crate) least: u8,
}

/// What other hosts hold.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Elsewhere {
    pub(crate) all: u32,
    /// The part of the hosts whose names sort before ours.
    pub(crate) earlier: u32,
}

impl Elsewhere {
    /// The most that this host may hold, if it holds `own` now.
    ///
    /// After a cut the fleet holds too much. Hosts then keep theirs in the order of their names,
    /// which each can work out alone, and none takes more.
    pub(crate) fn room(self, limit: u32, own: u32) -> u32 {
        match self.all.saturating_add(own) <= limit {
            true => limit - self.all,
            false => own.min(limit.saturating_sub(self.earlier)),
        }
    }
}

/// What each lease is to hold. They come oldest first, and none gains while another loses.
pub(crate) fn plan(mut room: u32, wants: &[Want]) -> Vec<u8> {
    let mut take = |want: &Want, most: u8, least: u8| {
        let counters = (room / u32::from(want.vcpus)).min(most.into()) as u8;
        let counters = if counters < least { 0 } else { counters };
        room -= u32::from(counters) * u32::from(want.vcpus);
        counters
    };
    let keepable = |want: &Want| want.held.min(want.wanted);
    let mut planned = Vec::from_iter(wants.iter().map(|want| take(want, keepable(want), 0)));
    if wants
        .iter()
        .zip(&planned)
        .all(|(want, &kept)| kept == want.held)
    {
        for (want, counters) in wants.iter().zip(&mut planned) {
            *counters += take(
                want,
                want.wanted - *counters,
                want.least.saturating_sub(*counters),
            );
        }
    }
    planned
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn units(wants: &[Want]) -> u32 {
        wants
            .iter()
            .map(|want| u32::from(want.held) * u32::from(want.vcpus))
            .sum()
    }

    fn want() -> impl Strategy<Value = Want> {
        (1..5u8, 0..7u8, 0..7u8).prop_map(|(vcpus, held, wanted)| Want {
            least: 0,
            vcpus,
            held,
            wanted,
        })
    }

    #[test]
    fn a_lease_gets_its_least_or_nothing() {
        let want = |wanted, least| Want {
            vcpus: 2,
            held: 0,
            wanted,
            least,
        };
        assert_eq!(plan(11, &[want(2, 0), want(4, 4), want(6, 0)]), [2, 0, 3]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn one_turn_each_brings_any_fleet_within_its_limit(
            limit in 0..80u32,
            hosts in prop::collection::vec(prop::collection::vec(want(), 0..5), 3),
            order in Just(vec![0usize, 1, 2]).prop_shuffle(),
        ) {
            let mut hosts = hosts;
            let total = |hosts: &[Vec<Want>]| hosts.iter().map(|wants| units(wants)).sum::<u32>();
            for host in order {
                let (own, before) = (units(&hosts[host]), total(&hosts));
                let elsewhere = Elsewhere { all: before - own, earlier: total(&hosts[..host]) };
                let planned = plan(elsewhere.room(limit, own), &hosts[host]);
                hosts[host].iter_mut().zip(planned).for_each(|(want, held)| want.held = held);
                prop_assert!(total(&hosts) <= limit.max(before));
            }
            prop_assert!(total(&hosts) <= limit);
        }
    }
}
