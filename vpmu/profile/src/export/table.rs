//! Aligned tables, and the sums by function that several of them show.

use std::io::{self, Write};

use super::paths::{Kind, Labels, Path};
use super::{Out, shorten};

const WIDEST_CELL: usize = 120;
/// The columns that are aligned to the right.
#[rustfmt::skip]
const NUMERIC: [&str; 18] = [
    "SHARE", "SAMPLES", "SELF", "TOTAL", "PERIOD", "VCPU", "STOLEN", "PREEMPTED", "MOVED", "TIME",
    "EXITS", "EACH", "GUEST", "HYPERVISOR", "POINTS", "BEFORE", "AFTER", "CHANGE",
];

/// The weight of the samples that have a function in their stack.
#[derive(Clone, Copy, Default)]
pub(super) struct Heat {
    pub(super) own: u64,
    pub(super) total: u64,
    /// The last path counted, from 1, so that a recursive function counts once in each.
    path: usize,
}

/// Each label among the paths' frames, with its heat.
pub(super) fn heats(labels: &Labels, paths: &[Path]) -> Vec<(usize, Heat)> {
    let mut heats = vec![Heat::default(); labels.iter().len()];
    for (number, path) in (1..).zip(paths) {
        for depth in path.depths() {
            let heat = &mut heats[labels.at(path, depth)];
            if std::mem::replace(&mut heat.path, number) != number {
                heat.total += path.samples;
            }
        }
        heats[labels.at(path, path.len() - 1)].own += path.samples;
    }
    let is_shown = |(label, heat): &(usize, Heat)| {
        heat.own > 0 || heat.total > 0 && labels.get(*label).kind != Kind::Exit
    };
    heats.into_iter().enumerate().filter(is_shown).collect()
}

/// Shows up to `most` rows, and nothing at all if there are none.
pub(super) fn table(
    out: &mut Out,
    title: &str,
    headings: &[&str],
    rows: impl ExactSizeIterator<Item = Vec<String>>,
    most: usize,
) -> io::Result<()> {
    match rows.len() {
        0 => return Ok(()),
        all if all > most => writeln!(out, "\n{title} (first {most} of {all})")?,
        _ => writeln!(out, "\n{title}")?,
    }
    let mut lines = vec![Vec::from_iter(
        headings.iter().map(|&heading| heading.into()),
    )];
    lines.extend(
        rows.take(most)
            .map(|row| row.iter().map(|cell| shorten(cell, WIDEST_CELL)).collect()),
    );
    let widths = Vec::from_iter((0..headings.len()).map(|column| {
        lines
            .iter()
            .map(|line| line[column].len())
            .fold(0, usize::max)
    }));
    for line in &lines {
        let cells = line.iter().zip(headings).zip(&widths);
        let padded = String::from_iter(cells.map(|((cell, &heading), &width)| match heading {
            _ if NUMERIC.contains(&heading) => format!("  {cell:>width$}"),
            _ => format!("  {cell:width$}"),
        }));
        writeln!(out, "{}", padded.trim_end())?;
    }
    Ok(())
}
