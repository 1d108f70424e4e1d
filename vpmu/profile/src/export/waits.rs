//! The report for reading of where threads were off the CPU.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::io::{self, Write};

use super::paths::{Labels, Path};
use super::table::table;
use super::{Out, percent, shorten};
use crate::{Layer, Profile};

const MOST_THREADS: usize = 20;
const MOST_STACKS: usize = 12;
const MOST_FRAMES: usize = 16;
const WIDEST_FRAME: usize = 120;
/// Every wait ends in these, which say nothing of its cause.
const SCHEDULER: [&str; 4] = [
    "__schedule",
    "schedule",
    "__switch_to_asm",
    "finish_task_switch",
];

pub(super) fn write(profile: &Profile, out: &mut Out) -> io::Result<()> {
    let (labels, paths) = Labels::with_paths(profile);
    writeln!(out, "{}", profile.title())?;
    profile.write_caveats(out)?;

    let mut threads = HashMap::<_, u64>::new();
    for path in &paths {
        *threads.entry(labels.thread(path)).or_default() += path.samples;
    }
    let mut threads = Vec::from_iter(threads);
    threads.sort_unstable_by_key(|&(thread, time)| (Reverse(time), thread));
    let rows = threads.into_iter().map(|(thread, time)| {
        let figures = [
            profile.amount(time),
            percent(time, profile.duration() / 1000),
        ];
        figures
            .into_iter()
            .chain(thread.map(String::from))
            .collect()
    });
    let title = "Threads, with the share of the recording for which each was off the CPU";
    let headings = ["TIME", "SHARE", "VM", "PROCESS", "THREAD"];
    table(out, title, &headings, rows, MOST_THREADS)?;
    stacks(profile, &labels, &paths, out)
}

/// Threads of one name that wait in the same place are added up.
fn stacks(profile: &Profile, labels: &Labels, paths: &[Path], out: &mut Out) -> io::Result<()> {
    let mut sums = HashMap::<_, (u64, BTreeSet<u32>)>::new();
    for path in paths {
        let [vm, process, thread] = labels.thread(path);
        let name = profile.catalog.thread(path.site);
        let thread = if profile.view.threads { thread } else { name };
        let stack = Vec::from_iter(path.depths().rev().map(|depth| labels.at(path, depth)));
        let (time, threads) = sums.entry(([vm, process, thread], stack)).or_default();
        *time += path.samples;
        threads.insert(path.site.tid);
    }
    let mut sums = Vec::from_iter(sums);
    sums.sort_unstable_by(|one, other| (other.1.0, &one.0).cmp(&(one.1.0, &other.0)));
    match sums.len() {
        0 => {}
        1..=MOST_STACKS => writeln!(out, "\nWhere they waited")?,
        all => writeln!(out, "\nWhere they waited (first {MOST_STACKS} of {all})")?,
    }
    for (([vm, process, thread], stack), (time, threads)) in sums.into_iter().take(MOST_STACKS) {
        let many = match threads.len() {
            1 => String::new(),
            count => format!(" ({count} threads)"),
        };
        writeln!(
            out,
            "\n  {}  {vm}  {process}  {thread}{many}",
            profile.amount(time)
        )?;
        let frames = stack.into_iter().map(|label| labels.get(label));
        let (kernel, user): (Vec<_>, Vec<_>) = frames.partition(|label| {
            labels
                .object(label)
                .is_some_and(|object| object.layer == Layer::GuestKernel)
        });
        let kernel = kernel.iter().map(|label| &*label.text);
        let kernel = Vec::from_iter(kernel.filter(|name| !SCHEDULER.contains(name)));
        writeln!(
            out,
            "      kernel: {}",
            shorten(&kernel.join(" < "), WIDEST_FRAME)
        )?;
        for label in user.iter().take(MOST_FRAMES) {
            writeln!(out, "      {}", shorten(&label.text, WIDEST_FRAME))?;
        }
        if user.len() > MOST_FRAMES {
            writeln!(out, "      and {} more callers", user.len() - MOST_FRAMES)?;
        }
    }
    Ok(())
}
