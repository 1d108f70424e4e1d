//! Shares a rate out by weight.

#[derive(Clone, Copy, Debug)]
pub(crate) struct Claim {
    pub(crate) weight: f64,
    pub(crate) demand: f64,
}

/// Those who want less than their share get what they want, and the others split the rest. What
/// nobody wants is handed out too, so that a guest which starts to sample need not wait.
pub(crate) fn share(budget: f64, claims: &[Claim]) -> Vec<f64> {
    let mut order = Vec::from_iter((0..claims.len()).filter(|&index| claims[index].weight > 0.0));
    let thirst = |index: &usize| claims[*index].demand / claims[*index].weight;
    order.sort_by(|a, b| thirst(a).total_cmp(&thirst(b)));

    let all_weight: f64 = claims.iter().map(|claim| claim.weight).sum();
    let (mut left, mut weight_left) = (budget, all_weight);
    let mut shares = vec![0.0; claims.len()];
    for &index in &order {
        let Claim { weight, demand } = claims[index];
        shares[index] = demand.min(left * weight / weight_left);
        left = (left - shares[index]).max(0.0);
        weight_left -= weight;
    }
    for index in order {
        shares[index] += left * claims[index].weight / all_weight;
    }
    shares
}

/// Rounds down by under 1%, so that a rate which hardly moves is not sent again.
pub(crate) fn coarse(rate: f64) -> f64 {
    const KEPT_BITS: u32 = 7;
    f64::from_bits(rate.to_bits() & u64::MAX << (f64::MANTISSA_DIGITS - 1 - KEPT_BITS))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn claims(pairs: &[(u32, u32)]) -> Vec<Claim> {
        let claim = |&(weight, demand): &(u32, u32)| Claim {
            weight: weight.into(),
            demand: demand.into(),
        };
        pairs.iter().map(claim).collect()
    }

    #[test]
    fn the_hungry_split_what_the_modest_leave() {
        assert_eq!(
            share(100.0, &claims(&[(3, 999), (1, 999), (9, 20), (0, 999)])),
            [60.0, 20.0, 20.0, 0.0]
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn nobody_starves_and_the_budget_holds(budget in 1..100_000u32, pairs in prop::collection::vec((1..1000u32, 0..50_000u32), 1..20)) {
            let (budget, claims) = (f64::from(budget), claims(&pairs));
            let shares = share(budget, &claims);
            prop_assert!(shares.iter().copied().map(coarse).sum::<f64>() <= budget * (1.0 + 1e-9));
            let weights: f64 = claims.iter().map(|claim| claim.weight).sum();
            for (claim, share) in claims.iter().zip(shares) {
                prop_assert!(coarse(share) >= 0.99 * claim.demand.min(budget * claim.weight / weights));
            }
        }
    }
}
