//! Counts by function, and the formats that they are written in.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Write;

use serde::{Deserialize, Serialize};
use tallyvm_machine::Tally;

use super::event::Event;
use super::symbols::Symbols;
use crate::text::inert;

pub(super) const VERSION: u32 = 1;
/// How many functions the text lists.
const LISTED: usize = 20;

pub(super) type Counts = BTreeMap<Event, u64>;

/// As the JSON has it.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Report {
    pub(super) version: u32,
    #[serde(default)]
    pub(super) command: Vec<String>,
    /// The command's exit status.
    #[serde(default)]
    pub(super) status: u8,
    /// The guest's vendor, and the features that it lacked.
    #[serde(default)]
    pub(super) cpu: Option<String>,
    pub(super) total: Counts,
    /// The costliest first.
    pub(super) functions: Vec<Function>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Function {
    pub(super) name: String,
    pub(super) object: String,
    #[serde(rename = "self")]
    pub(super) own: Counts,
}

impl Report {
    pub(super) fn new(
        tally: &Tally,
        symbols: &mut Symbols,
        events: &[Event],
        command: Vec<String>,
        status: u8,
    ) -> Self {
        let mut total = Counts::from_iter(events.iter().map(|&event| (event, 0)));
        let mut functions = BTreeMap::<_, Counts>::new();
        for &(place, block) in &tally.blocks {
            let own = functions
                .entry((symbols.path(place), symbols.function(place)))
                .or_default();
            for (&event, total) in &mut total {
                *total += event.count_in(block);
                *own.entry(event).or_default() += event.count_in(block);
            }
        }
        let function = |((object, name), own): ((&str, _), _)| Function {
            object: object.into(),
            name,
            own,
        };
        let mut functions = Vec::from_iter(functions.into_iter().map(function));
        functions.sort_by(|one, other| other.own.cmp(&one.own));
        let cpu = match tally.missing_features.join(", ").as_str() {
            "" => tally.vendor.clone(),
            missing => format!("{} without {missing}", tally.vendor),
        };
        Self {
            version: VERSION,
            cpu: Some(cpu),
            command,
            status,
            total,
            functions,
        }
    }

    /// The totals, and the functions with the most of the first event.
    pub(super) fn text(&self) -> String {
        let mut text = String::new();
        for (event, &count) in &self.total {
            let _ = writeln!(text, "{:>18}  {event}", grouped(count));
        }
        let Some((event, &total)) = self.total.first_key_value() else {
            return text;
        };
        let _ = writeln!(
            text,
            "\n{:>18}  {:>6}  function",
            event.to_string(),
            "share"
        );
        for function in self.functions.iter().take(LISTED) {
            let count = function.own[event];
            let share = 100.0 * count as f64 / total.max(1) as f64;
            let _ = writeln!(
                text,
                "{:>18}  {share:5.1}%  {}",
                grouped(count),
                function.label()
            );
        }
        if let more @ 1.. = self.functions.len().saturating_sub(LISTED) {
            let _ = writeln!(
                text,
                "\n--format json or callgrind has the other {more} functions."
            );
        }
        text
    }

    /// Callgrind's format, with each function's own cost and no calls.
    pub(super) fn callgrind(&self) -> String {
        let row = |counts: &Counts| Vec::from_iter(counts.values().map(u64::to_string)).join(" ");
        let name = |event: &Event| match event {
            Event::Instructions => "Ir",
            Event::Branches => "Branches",
            Event::ConditionalBranches => "Bc",
            Event::TakenBranches => "Taken",
            Event::Calls => "Calls",
            Event::Returns => "Returns",
        };
        let mut text = format!(
            "# callgrind format\nversion: 1\ncreator: tallyvm\ncmd: {}\npositions: line\nevents: {}\nsummary: {}\n",
            inert(&self.command.join(" ")),
            Vec::from_iter(self.total.keys().map(name)).join(" "),
            row(&self.total),
        );
        let mut namesakes = HashMap::<&str, usize>::new();
        for function in &self.functions {
            *namesakes.entry(&function.name).or_default() += 1;
        }
        // With numbers of their own, names that start with one are not taken for references.
        for (number, Function { name, object, own }) in (1..).zip(&self.functions) {
            // callgrind_annotate would merge them, since it goes by source files.
            let name = match namesakes[name.as_str()] {
                1 => inert(name),
                _ => inert(&format!("{name} ({object})")),
            };
            let object = inert(object);
            let _ = write!(
                text,
                "\nob=({number}) {object}\nfl=({number}) ???\nfn=({number}) {name}\n0 {}\n",
                row(own)
            );
        }
        text
    }
}

impl Function {
    /// The name of its file, which unlike the path is the same in another checkout.
    pub(super) fn file(&self) -> &str {
        self.object.rsplit('/').next().unwrap_or_default()
    }

    pub(super) fn label(&self) -> String {
        inert(&format!("{:.200} ({})", self.name, self.file()))
    }
}

/// With commas between the thousands.
pub(super) fn grouped(count: u64) -> String {
    match count / 1000 {
        0 => count.to_string(),
        thousands => format!("{},{:03}", grouped(thousands), count % 1000),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn report_of(functions: &[[&str; 2]]) -> Report {
        let own = Counts::from([(Event::Instructions, 1_002_003)]);
        let function = |&[name, object]: &[&str; 2]| Function {
            name: name.into(),
            object: object.into(),
            own: own.clone(),
        };
        Report {
            version: VERSION,
            command: vec!["a\nsummary: 1".into()],
            status: 0,
            cpu: None,
            functions: functions.iter().map(function).collect(),
            total: own,
        }
    }

    #[test]
    fn callgrinds_names_are_distinct() {
        let text = report_of(&[["main", "/a"], ["f", "/a"], ["main", "/b"]]).callgrind();
        let names = Vec::from_iter(text.lines().filter(|line| line.starts_with("fn=")));
        assert_eq!(names, ["fn=(1) main (/a)", "fn=(2) f", "fn=(3) main (/b)"]);
    }

    #[test]
    fn a_guests_names_stay_text() {
        let report = report_of(&[["(7)\n0 99\x1b[2J", "/x\ny"]]);
        assert!(
            report
                .text()
                .starts_with("         1,002,003  instructions\n")
        );
        assert_eq!(
            (
                report.text().lines().count(),
                report.callgrind().lines().count()
            ),
            (4, 12)
        );
        assert!(!(report.text() + &report.callgrind()).contains('\x1b'));
    }
}
