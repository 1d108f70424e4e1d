//! The report for reading: a few tables, each with its largest rows.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::io::{self, Write};

use super::paths::{FRAMES, Kind, Labels, PROCESS, Path, VM, split};
use super::{Out, percent, shorten};
use crate::catalog::{NO_VM, UNKNOWN};
use crate::recording::ExitCost;
use crate::{Profile, State, inert};

const MOST_FUNCTIONS: usize = 30;
const MOST_ROWS: usize = 15;
const WIDEST_CELL: usize = 120;
/// The columns that are aligned to the right.
#[rustfmt::skip]
const NUMERIC: [&str; 14] = [
    "SHARE", "SAMPLES", "SELF", "TOTAL", "PERIOD", "VCPU", "STOLEN", "PREEMPTED", "MOVED", "TIME",
    "EXITS", "EACH", "GUEST", "HYPERVISOR",
];

pub(super) fn write(profile: &Profile, out: &mut Out) -> io::Result<()> {
    let (labels, mut paths) = Labels::with_paths(profile);
    let all = profile.samples();
    writeln!(
        out,
        "{all} samples over {:.2} s, {} lost",
        profile.duration() as f64 / 1e9,
        profile.lost_samples()
    )?;
    for caveat in profile.caveats() {
        writeln!(out, "Note: {caveat}")?;
    }
    let mut report = Report {
        out,
        labels: &labels,
        all,
    };
    report.sources(profile)?;
    report.states(&paths)?;
    let process = |path: &Path| [VM, PROCESS].map(|depth| labels.text_at(path, depth));
    report.shares(
        "Processes",
        ["VM", "PROCESS"],
        paths.iter().map(|path| (process(path), path.samples)),
    )?;
    report.functions(&mut paths)?;
    report.hypervisor(profile, &paths)?;
    report.switches(profile)
}

struct Report<'a, 'o> {
    out: &'a mut Out<'o>,
    labels: &'a Labels<'a>,
    /// What every share is a share of.
    all: u64,
}

/// The samples of one VM that have a function in their stack.
#[derive(Clone, Copy, Default)]
struct Heat {
    own: u64,
    total: u64,
    /// The last path counted, from 1, so that a recursive function counts once in each.
    path: usize,
}

impl Report<'_, '_> {
    fn sources(&mut self, profile: &Profile) -> io::Result<()> {
        let rows = profile.catalog.sources.iter().map(|source| {
            let unit = if source.event == "cpu-clock" {
                " ns"
            } else {
                ""
            };
            vec![
                source.vm.as_deref().unwrap_or(NO_VM).into(),
                source.event.clone(),
                format!("{}{unit}", source.period),
                if source.emulated { "emulated" } else { "real" }.into(),
            ]
        });
        self.table(
            "Sources",
            &["VM", "EVENT", "PERIOD", "CPU"],
            rows,
            usize::MAX,
        )
    }

    fn states(&mut self, paths: &[Path]) -> io::Result<()> {
        let mut sums = BTreeMap::<_, u64>::new();
        for path in paths {
            *sums
                .entry((self.labels.text_at(path, VM), path.site.state))
                .or_default() += path.samples;
        }
        let all = self.all;
        let rows = (sums.into_iter()).map(|((vm, state), sum)| {
            vec![
                percent(sum, all),
                sum.to_string(),
                vm.into(),
                state.to_string(),
            ]
        });
        self.table(
            "Samples by VM and state",
            &["SHARE", "SAMPLES", "VM", "STATE"],
            rows,
            usize::MAX,
        )
    }

    fn functions(&mut self, paths: &mut [Path]) -> io::Result<()> {
        let (labels, all) = (self.labels, self.all);
        let mut heats = vec![Heat::default(); labels.iter().len()];
        let mut functions = Vec::new();
        for paths in split(paths, |path| labels.at(path, VM) as u32) {
            let mut seen = Vec::new();
            for (number, path) in (1..).zip(&*paths) {
                for label in (FRAMES..path.len()).map(|depth| labels.at(path, depth)) {
                    let heat = &mut heats[label];
                    if heat.path == 0 {
                        seen.push(label);
                    }
                    if heat.path != number {
                        heat.path = number;
                        heat.total += path.samples;
                    }
                }
                heats[labels.at(path, path.len() - 1)].own += path.samples;
            }
            let vm = labels.text_at(&paths[0], VM);
            let taken = seen
                .into_iter()
                .map(|label| (std::mem::take(&mut heats[label]), vm, labels.get(label)));
            functions
                .extend(taken.filter(|(heat, _, label)| label.kind != Kind::Exit || heat.own > 0));
        }
        let mut table = |title, most, weight: fn(&Heat) -> (u64, u64)| {
            functions.sort_by_key(|(heat, vm, label)| (Reverse(weight(heat)), *vm, &label.text));
            let hot = &functions[..functions.partition_point(|(heat, ..)| weight(heat).0 > 0)];
            let rows = hot.iter().map(|(heat, vm, label)| {
                let home = labels.home(label).unwrap_or("-".into());
                vec![
                    percent(heat.own, all),
                    percent(heat.total, all),
                    (*vm).into(),
                    home,
                    label.text.to_string(),
                ]
            });
            self.table(
                title,
                &["SELF", "TOTAL", "VM", "OBJECT", "FUNCTION"],
                rows,
                most,
            )
        };
        table("Hottest functions", MOST_FUNCTIONS, |heat| {
            (heat.own, heat.total)
        })?;
        table(
            "Hottest functions, with what they call",
            MOST_ROWS,
            |heat| (heat.total, heat.own),
        )
    }

    fn hypervisor(&mut self, profile: &Profile, paths: &[Path]) -> io::Result<()> {
        let labels = self.labels;
        let paths = || {
            paths
                .iter()
                .filter(|path| path.site.state == State::Hypervisor)
        };
        let reason = |path: &Path| {
            path.site
                .exit
                .map_or("(outside any exit)", |exit| profile.catalog.text(exit))
        };
        self.shares(
            "What the hypervisor's time went on, by exit reason",
            ["VM", "EXIT"],
            paths().map(|path| ([labels.text_at(path, VM), reason(path)], path.samples)),
        )?;
        let causes = paths().filter_map(|path| {
            let cause = match path.exit_depth()? {
                FRAMES => UNKNOWN,
                exit => labels.text_at(path, exit - 1),
            };
            let [vm, process] = [VM, PROCESS].map(|depth| labels.text_at(path, depth));
            Some(([vm, reason(path), process, cause], path.samples))
        });
        self.shares(
            "What the hypervisor's time went on, by the guest function that caused it",
            ["VM", "EXIT", "PROCESS", "FUNCTION"],
            causes,
        )
    }

    fn switches(&mut self, profile: &Profile) -> io::Result<()> {
        let vm = |source| profile.catalog.vm(source, State::Hypervisor).to_owned();
        let seconds = |nanoseconds: u64| format!("{:.3}s", nanoseconds as f64 / 1e9);
        let vcpus = profile.switches.iter().map(|(&(source, vcpu), totals)| {
            vec![
                vm(source),
                vcpu.to_string(),
                seconds(totals.guest),
                seconds(totals.hypervisor),
                seconds(totals.stolen),
                totals.preemptions.to_string(),
                totals.migrations.to_string(),
            ]
        });
        let headings = [
            "VM",
            "VCPU",
            "GUEST",
            "HYPERVISOR",
            "STOLEN",
            "PREEMPTED",
            "MOVED",
        ];
        self.table("Where each vCPU's time went", &headings, vcpus, usize::MAX)?;

        let mut sums = BTreeMap::<_, ExitCost>::new();
        for (&(source, _), totals) in &profile.switches {
            for (reason, cost) in totals.exits.iter().filter(|(_, cost)| cost.nanoseconds > 0) {
                let sum = sums.entry((source, reason)).or_default();
                sum.count = sum.count.saturating_add(cost.count);
                sum.nanoseconds = sum.nanoseconds.saturating_add(cost.nanoseconds);
            }
        }
        let mut sums = Vec::from_iter(sums);
        sums.sort_by_key(|(_, cost)| Reverse(cost.nanoseconds));
        let exits = sums.into_iter().map(|((source, reason), cost)| {
            let each = cost.nanoseconds as f64 / cost.count.max(1) as f64;
            vec![
                seconds(cost.nanoseconds),
                cost.count.to_string(),
                format!("{:.1}us", each / 1e3),
                vm(source),
                inert(reason),
            ]
        });
        let headings = ["TIME", "EXITS", "EACH", "VM", "EXIT"];
        self.table("What exits cost", &headings, exits, MOST_ROWS)
    }

    /// A table of the samples summed by key, largest first.
    fn shares<'k, const N: usize>(
        &mut self,
        title: &str,
        headings: [&str; N],
        samples: impl Iterator<Item = ([&'k str; N], u64)>,
    ) -> io::Result<()> {
        let mut sums = HashMap::<_, u64>::new();
        for (key, samples) in samples {
            *sums.entry(key).or_default() += samples;
        }
        let mut sums = Vec::from_iter(sums);
        sums.sort_unstable_by_key(|&(key, sum)| (Reverse(sum), key));
        let all = self.all;
        let rows = sums.into_iter().map(|(key, sum)| {
            [percent(sum, all), sum.to_string()]
                .into_iter()
                .chain(key.map(String::from))
                .collect()
        });
        self.table(
            title,
            &[&["SHARE", "SAMPLES"], &headings[..]].concat(),
            rows,
            MOST_ROWS,
        )
    }

    /// Shows up to `most` rows, and nothing at all if there are none.
    fn table(
        &mut self,
        title: &str,
        headings: &[&str],
        rows: impl ExactSizeIterator<Item = Vec<String>>,
        most: usize,
    ) -> io::Result<()> {
        match rows.len() {
            0 => return Ok(()),
            all if all > most => writeln!(self.out, "\n{title} (first {most} of {all})")?,
            _ => writeln!(self.out, "\n{title}")?,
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
            writeln!(self.out, "{}", padded.trim_end())?;
        }
        Ok(())
    }
}
