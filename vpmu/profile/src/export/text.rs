//! The report for reading: a few tables, each with its largest rows.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::io::{self, Write};

use super::paths::{Labels, PROCESS, Path, VM, split};
use super::table::{Heat, heats, table};
use super::{Out, percent, seconds};
use crate::catalog::{NO_VM, UNKNOWN};
use crate::recording::ExitCost;
use crate::{Profile, State, inert};

const MOST_FUNCTIONS: usize = 30;
const MOST_ROWS: usize = 15;

pub(super) fn write(profile: &Profile, out: &mut Out) -> io::Result<()> {
    let (labels, mut paths) = Labels::with_paths(profile);
    let all = profile.total();
    writeln!(
        out,
        "{} samples over {:.2} s, {} lost",
        profile.samples(),
        profile.duration() as f64 / 1e9,
        profile.lost_samples()
    )?;
    profile.write_caveats(out)?;
    if profile.unread_waits > 0 {
        writeln!(out, "Note: `--off-cpu` shows where its threads waited")?;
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
    if profile.view.threads {
        let threads = paths.iter().map(|path| (labels.thread(path), path.samples));
        report.shares("Threads", ["VM", "PROCESS", "THREAD"], threads)?;
    }
    report.functions(&mut paths, profile.view.lines)?;
    report.hypervisor(profile, &paths)?;
    report.switches(profile)
}

struct Report<'a, 'o> {
    out: &'a mut Out<'o>,
    labels: &'a Labels<'a>,
    /// What every share is a share of.
    all: u64,
}

impl Report<'_, '_> {
    fn sources(&mut self, profile: &Profile) -> io::Result<()> {
        let rows = profile
            .catalog
            .sources
            .iter()
            .zip(&profile.periods)
            .map(|(source, periods)| {
                let unit = if source.event == "cpu-clock" {
                    " ns"
                } else {
                    ""
                };
                vec![
                    source.vm.as_deref().unwrap_or(NO_VM).into(),
                    source.event.clone(),
                    match periods.longest > periods.shortest {
                        true => format!("{} to {}{unit}", periods.shortest, periods.longest),
                        false => format!("{}{unit}", periods.shortest),
                    },
                    if source.emulated { "emulated" } else { "real" }.into(),
                ]
            });
        table(
            self.out,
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
        table(
            self.out,
            "Samples by VM and state",
            &["SHARE", "SAMPLES", "VM", "STATE"],
            rows,
            usize::MAX,
        )
    }

    fn functions(&mut self, paths: &mut [Path], by_line: bool) -> io::Result<()> {
        let (labels, all) = (self.labels, self.all);
        let mut functions = Vec::new();
        for paths in split(paths, |path| labels.at(path, VM) as u32) {
            let vm = labels.text_at(&paths[0], VM);
            let of_vm = heats(labels, paths).into_iter();
            functions.extend(of_vm.map(|(label, heat)| (heat, vm, labels.get(label))));
        }
        let mut show = |title: &str, most, weight: fn(&Heat) -> (u64, u64)| {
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
            table(
                self.out,
                title,
                &["SELF", "TOTAL", "VM", "OBJECT", "FUNCTION"],
                rows,
                most,
            )
        };
        let title = if by_line {
            "Hottest lines"
        } else {
            "Hottest functions"
        };
        show(title, MOST_FUNCTIONS, |heat| (heat.own, heat.total))?;
        let title = format!("{title}, with what they call");
        show(&title, MOST_ROWS, |heat| (heat.total, heat.own))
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
                exit if exit == path.depths().start => UNKNOWN,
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
        table(
            self.out,
            "Where each vCPU's time went",
            &headings,
            vcpus,
            usize::MAX,
        )?;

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
        table(self.out, "What exits cost", &headings, exits, MOST_ROWS)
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
        table(
            self.out,
            title,
            &[&["SHARE", "SAMPLES"], &headings[..]].concat(),
            rows,
            MOST_ROWS,
        )
    }
}
