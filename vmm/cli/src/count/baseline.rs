//! Compares counts with those of an earlier run.

use std::collections::HashMap;
use std::fmt::Write;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{anyhow, bail, ensure};

use super::event::Event;
use super::report::{Function, Report, VERSION, grouped};
use crate::text::inert;

const LARGEST_FILE: u64 = 256 << 20;
/// How many functions are named for each event.
const LISTED: usize = 10;

pub(super) struct Comparison {
    pub(super) text: String,
    /// The events that have grown by more than the threshold.
    pub(super) regressions: Vec<Event>,
}

/// Reads a report that must have all of `events`.
pub(super) fn read(path: &Path, events: &[Event]) -> anyhow::Result<Report> {
    let name = path.display();
    let read = || {
        let mut text = String::new();
        File::open(path)?
            .take(LARGEST_FILE + 1)
            .read_to_string(&mut text)?;
        ensure!(
            text.len() as u64 <= LARGEST_FILE,
            "it is larger than 256 MiB"
        );
        parse(&text, events)
    };
    read().map_err(|why| {
        let events = Vec::from_iter(events.iter().map(Event::to_string)).join(",");
        anyhow!(
            "cannot use the baseline {name}: {why}; make one with `tallyvm count -e {events} --format json -o FILE`"
        )
    })
}

fn parse(text: &str, events: &[Event]) -> anyhow::Result<Report> {
    let json: serde_json::Value = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
    if let Some(version) = json["version"]
        .as_u64()
        .filter(|&version| version > VERSION.into())
    {
        bail!("it has version {version}, from a later tallyvm");
    }
    let report: Report = serde_json::from_value(json)?;
    match events
        .iter()
        .find(|event| !report.total.contains_key(event))
    {
        Some(event) => bail!("it has no count of {event}"),
        None => Ok(report),
    }
}

/// `threshold` is a percentage.
pub(super) fn compare(before: &Report, now: &Report, threshold: Option<f64>) -> Comparison {
    let mut comparison = Comparison {
        text: String::new(),
        regressions: Vec::new(),
    };
    for (&event, &count) in &now.total {
        let old = before.total[&event];
        let change = i128::from(count) - i128::from(old);
        let percent = 100.0 * change as f64 / old.max(1) as f64;
        if threshold.is_some_and(|threshold| percent > threshold) {
            comparison.regressions.push(event);
        }
        let text = &mut comparison.text;
        let _ = writeln!(
            text,
            "\n{event}: {} in the baseline, {} now, {percent:+.2}%",
            grouped(old),
            grouped(count)
        );
        for (change, function) in changes(before, now, event).into_iter().take(LISTED) {
            let sign = if change > 0 { '+' } else { '-' };
            let change = format!("{sign}{}", grouped(change.unsigned_abs() as u64));
            let _ = writeln!(text, "{change:>18}  {}", function.label());
        }
    }
    comparison
}

/// How the two runs were unlike, apart from the program.
pub(super) fn doubts(before: &Report, now: &Report) -> Vec<String> {
    let mut doubts = Vec::new();
    if before.status != now.status {
        doubts.push(format!(
            "the command ended with status {} in the baseline and {} now, so the runs may not be comparable",
            before.status, now.status
        ));
    }
    if let (Some(old), Some(new)) = (&before.cpu, &now.cpu)
        && old != new
    {
        doubts.push(format!(
            "the baseline's CPU was {} and this one is {new}, so libraries may have chosen other code; \
             make the baseline on this host",
            inert(old)
        ));
    }
    doubts
}

/// The functions whose counts differ, the greatest difference first.
fn changes<'a>(before: &'a Report, now: &'a Report, event: Event) -> Vec<(i128, &'a Function)> {
    let mut changes = HashMap::new();
    for (report, sign) in [(now, 1), (before, -1)] {
        for function in &report.functions {
            let count = function.own.get(&event).copied().unwrap_or(0);
            changes
                .entry((&function.name, function.file()))
                .or_insert((0, function))
                .0 += sign * i128::from(count);
        }
    }
    let mut changes = Vec::from_iter(changes.into_values().filter(|&(change, _)| change != 0));
    changes.sort_by_key(|&(change, function)| (-change.abs(), &function.name, &function.object));
    changes
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIXTURE: &str = include_str!("../../fixtures/count-v1.json");
    const EVENTS: &[Event] = &[Event::Instructions];

    #[test]
    fn a_regression_names_its_function_in_any_checkout() {
        let before = parse(FIXTURE, EVENTS).unwrap();
        let slower = FIXTURE
            .replace("100000", "102000")
            .replace("70000", "72000")
            .replace("/src/", "/ci/");
        let now = parse(&slower, EVENTS).unwrap();
        let failed = compare(&before, &now, Some(1.0));
        assert_eq!(failed.regressions, EVENTS);
        assert!(
            failed
                .text
                .contains("+2.00%\n            +2,000  parse (prog)\n\n"),
            "{}",
            failed.text
        );
        assert_eq!(compare(&before, &now, Some(2.0)).regressions, []);
        assert_eq!(compare(&now, &before, Some(0.0)).regressions, []);
    }

    #[test]
    fn unlike_runs_are_pointed_out() {
        let run = |status, cpu: &str| Report {
            cpu: Some(cpu.into()),
            status,
            ..parse(FIXTURE, EVENTS).unwrap()
        };
        let (usual, without_cpu) = (run(0, "AMD"), parse(FIXTURE, EVENTS).unwrap());
        assert!(doubts(&usual, &usual).is_empty() && doubts(&without_cpu, &usual).is_empty());
        let [status, cpu] = doubts(&run(3, "Intel"), &usual).try_into().unwrap();
        assert!(status.contains("status 3 in the baseline") && cpu.contains("was Intel"));
    }

    #[test]
    fn reads_a_file_as_editors_save_it() {
        let saved = format!("\u{feff}{}\r\n", FIXTURE.replace('\n', "\r\n"));
        assert_eq!(
            parse(&saved, EVENTS).unwrap(),
            parse(FIXTURE, EVENTS).unwrap()
        );
    }

    #[test]
    fn refuses_what_it_cannot_compare() {
        let complaint = |text: &str, events| parse(text, events).unwrap_err().to_string();
        assert!(complaint(FIXTURE, &[Event::Calls]).contains("no count of calls"));
        assert!(complaint(r#"{"version": 2}"#, EVENTS).contains("later tallyvm"));
        assert!(complaint("{}", EVENTS).contains("version"));
    }
}
