//! Turns measurements into medians, and prints them.

use serde_json::{Value, json};

use crate::subject::Cost;

pub(crate) struct Figure {
    pub(crate) median: Cost,
    /// The largest less the smallest.
    spread: Cost,
}

impl Figure {
    /// The last run is the one in which exits were traced.
    pub(crate) fn of(costs: &[Cost]) -> Self {
        let (traced, runs) = costs.split_last().unwrap();
        let pick = |place: usize| {
            let nth = |field: fn(&Cost) -> f64| {
                let mut values = Vec::from_iter(runs.iter().map(field));
                values.sort_by(f64::total_cmp);
                values[place]
            };
            Cost {
                instructions: nth(|cost| cost.instructions),
                counted: nth(|cost| cost.counted),
                cycles: nth(|cost| cost.cycles),
                seconds: nth(|cost| cost.seconds),
                nmis: nth(|cost| cost.nmis),
                ..*traced
            }
        };
        Self {
            median: pick(runs.len() / 2),
            spread: pick(runs.len() - 1) - pick(0),
        }
    }

    pub(crate) const HEADINGS: &str = "instructions   spread  ratio     counted  ratio    exits  to user  microseconds   spread      cycles";

    pub(crate) fn row(&self, peer: Option<&Cost>) -> String {
        let Self { median, spread } = self;
        let row = format!(
            "{:12.0} {:8.0} {:6.3} {:11.0} {:6.3} {:8.2} {:8.2} {:13.0} {:8.0} {:11.0}",
            median.instructions,
            spread.instructions,
            self.ratio(peer, |cost| cost.instructions),
            median.counted,
            self.ratio(peer, |cost| cost.counted),
            median.exits,
            median.user_exits,
            1e6 * median.seconds,
            1e6 * spread.seconds,
            median.cycles,
        );
        row.replace("NaN", "  -")
    }

    pub(crate) fn json(&self, peer: Option<&Cost>) -> Value {
        let both = |field: fn(&Cost) -> f64| json!({ "median": field(&self.median), "spread": field(&self.spread) });
        json!({
            "instructions": both(|cost| cost.instructions),
            "counted_instructions": both(|cost| cost.counted),
            "cycles": both(|cost| cost.cycles),
            "seconds": both(|cost| cost.seconds),
            "exits": self.median.exits,
            "exits_to_user_space": self.median.user_exits,
            "ratio": self.ratio(peer, |cost| cost.instructions),
            "counted_ratio": self.ratio(peer, |cost| cost.counted),
        })
    }

    fn ratio(&self, peer: Option<&Cost>, field: fn(&Cost) -> f64) -> f64 {
        field(&self.median) / peer.map_or(f64::NAN, field)
    }
}
