//! Compares two profiles by function.
//!
//! Functions are matched by their name and their file's name, since builds and VMs differ. They
//! are ranked by share, which holds for recordings of any length.

use std::collections::BTreeMap;
use std::io::{self, Write};

use super::paths::Labels;
use super::table::{Heat, heats, table};
use super::{Out, percent};
use crate::Profile;

const MOST_ROWS: usize = 15;
/// A difference of fewer standard errors may be chance.
const SIGNIFICANT: f64 = 3.0;

/// One of the two profiles.
struct Side {
    total: u64,
    samples: f64,
    /// The events that a weight of 1 stands for.
    unit: f64,
}

impl Side {
    fn share(&self, weight: u64) -> f64 {
        weight as f64 / self.total.max(1) as f64
    }

    fn variance(&self, weight: u64) -> f64 {
        self.share(weight) * (1.0 - self.share(weight)) / self.samples.max(1.0)
    }
}

pub(super) fn write(older: &Profile, newer: &Profile, out: &mut Out) -> io::Result<()> {
    let mut functions = BTreeMap::<(String, String), [Heat; 2]>::new();
    for (index, (name, profile)) in [("Before", older), ("After", newer)]
        .into_iter()
        .enumerate()
    {
        writeln!(out, "{name}: {}", profile.title())?;
        profile.write_caveats(out)?;
        let (labels, paths) = Labels::with_paths(profile);
        for (label, heat) in heats(&labels, &paths) {
            let label = labels.get(label);
            let key = (
                labels.home(label).unwrap_or("-".into()),
                label.text.to_string(),
            );
            let sum = &mut functions.entry(key).or_default()[index];
            (sum.own, sum.total) = (sum.own + heat.own, sum.total + heat.total);
        }
    }
    let [before, after] = [older, newer].map(|profile| {
        let events = (profile.counts.iter())
            .map(|(site, weight)| profile.events_in(site.source, *weight) as f64);
        Side {
            total: profile.total(),
            samples: profile.samples() as f64,
            unit: events.sum::<f64>() / profile.total().max(1) as f64,
        }
    });
    let events =
        [older, newer].map(|it| (it.counts.first()).map(|(site, _)| it.event_of(site.source)));
    let is_comparable = events[0] == events[1];
    let change = |[old, new]: [u64; 2]| match old {
        _ if !is_comparable => "-".into(),
        0 => "new".into(),
        _ => format!(
            "{:+.1}%",
            100.0 * (new as f64 * after.unit / (old as f64 * before.unit) - 1.0)
        ),
    };
    match is_comparable {
        true => writeln!(out, "In all: {}", change([before.total, after.total]))?,
        false => writeln!(
            out,
            "Note: the recordings are of different events, so only shares are compared"
        )?,
    }

    let mut show = |title, sign: f64, weight: fn(Heat) -> u64| {
        let points = |[old, new]: [u64; 2]| 100.0 * (after.share(new) - before.share(old));
        let changed = functions
            .iter()
            .map(|(key, heats)| (key, heats.map(weight)));
        let mut changed = Vec::from_iter(changed.filter(|&(_, both)| sign * points(both) >= 0.05));
        changed.sort_by(|one, other| points(other.1).abs().total_cmp(&points(one.1).abs()));
        let rows = changed
            .into_iter()
            .map(|((home, name), both @ [old, new])| {
                let error = 100.0 * (before.variance(old) + after.variance(new)).sqrt();
                let doubt = if points(both).abs() < SIGNIFICANT * error {
                    "~"
                } else {
                    ""
                };
                vec![
                    format!("{doubt}{:+.1}", points(both)),
                    percent(old, before.total),
                    percent(new, after.total),
                    change(both),
                    home.clone(),
                    name.clone(),
                ]
            });
        let headings = ["POINTS", "BEFORE", "AFTER", "CHANGE", "OBJECT", "FUNCTION"];
        table(out, title, &headings, rows, MOST_ROWS)
    };
    show("Functions whose share grew", 1.0, |heat| heat.own)?;
    show(
        "Functions whose share grew, with what they call",
        1.0,
        |heat| heat.total,
    )?;
    show("Functions whose share shrank", -1.0, |heat| heat.own)?;
    writeln!(
        out,
        "\nPOINTS is the difference of the shares; after a ~ it may be chance. CHANGE is that of the \
         amounts,\nwhich compare only if both recordings are of the same work."
    )
}
