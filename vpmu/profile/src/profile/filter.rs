//! Drops the samples that a report is not about.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use super::{Event, Profile};
use crate::catalog::{Catalog, HOST_MARK};
use crate::recording::wire::Site;
use crate::{State, inert};

/// Which samples to keep. Names are as reports show them, or as they were recorded.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// Only this VM's.
    pub vm: Option<String>,
    /// Only those in this state.
    pub state: Option<State>,
    /// Only those of processes with this name.
    pub comm: Option<String>,
}

/// More to narrow a profile by than a [`Filter`] has.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Selection {
    /// Only this process.
    pub pid: Option<u32>,
    /// Only this thread.
    pub tid: Option<u32>,
    /// Only threads of this name.
    pub thread: Option<String>,
    /// Only this stretch, counted from the recording's first sample or wait.
    pub time: Option<Range<Duration>>,
}

/// A [`Filter`] or a [`Selection`] would leave no samples.
#[derive(Debug, thiserror::Error)]
#[error("no samples{scope} have the {what} `{wanted}`; they have: {}", list(.present))]
pub struct NoMatch {
    /// The parts of the filter that did match.
    scope: String,
    what: &'static str,
    wanted: String,
    present: BTreeSet<String>,
}

fn list(names: &BTreeSet<String>) -> String {
    const SHOWN: usize = 40;
    let mut sorted = Vec::from_iter(names.iter().map(String::as_str));
    sorted.sort_by_key(|name| name.parse::<u32>().ok());
    let shown = sorted[..names.len().min(SHOWN)].join(", ");
    match names.len() {
        0 => "none, as the recording has no samples".into(),
        1..=SHOWN => shown,
        all => format!("{shown} and {} more", all - SHOWN),
    }
}

type Field = for<'a> fn(&'a Catalog, &Site) -> Cow<'a, str>;

impl Profile {
    /// Drops the samples that `filter` does not want.
    pub fn retain(&mut self, filter: &Filter) -> Result<(), NoMatch> {
        if let Some(vm) = filter.vm.as_deref().map(inert) {
            (self.switches)
                .retain(|&(source, _), _| self.catalog.vm(source, State::Hypervisor) == vm);
        }
        self.require("VM", filter.vm.as_ref(), |catalog, site| {
            catalog.vm(site.source, site.state).into()
        })?;
        self.require("state", filter.state, |_, site| site.state.name().into())?;
        // It may have been copied from a report.
        let comm = (filter.comm.as_deref()).map(|comm| comm.trim_end_matches(HOST_MARK));
        self.require("process name", comm, |catalog, site| {
            catalog.text(site.comm).into()
        })
    }

    /// Drops the samples that are not in `selection`.
    pub fn select(&mut self, selection: &Selection) -> Result<(), NoMatch> {
        self.require_id("process ID", selection.pid, |_, site| {
            site.pid.to_string().into()
        })?;
        self.require_id("thread ID", selection.tid, |_, site| {
            site.tid.to_string().into()
        })?;
        self.require("thread name", selection.thread.as_ref(), |catalog, site| {
            catalog.thread(site).into()
        })?;
        selection.time.iter().try_for_each(|time| self.clip(time))
    }

    /// Where a guest and the host have the same ID, the guest's is meant.
    fn require_id(
        &mut self,
        what: &'static str,
        id: Option<u32>,
        field: Field,
    ) -> Result<(), NoMatch> {
        self.require(what, id, field)?;
        if id.is_some() && self.counts.iter().any(|(site, _)| !site.is_host) {
            (self.events).retain(|event| !self.counts[event.site as usize].0.is_host);
            self.recount();
        }
        Ok(())
    }

    fn require(
        &mut self,
        what: &'static str,
        wanted: Option<impl ToString>,
        field: Field,
    ) -> Result<(), NoMatch> {
        let Some(wanted) = wanted.map(|wanted| inert(&wanted.to_string())) else {
            return Ok(());
        };
        let values = (self.counts.iter()).map(|(site, _)| field(&self.catalog, site));
        let matches = Vec::from_iter(values.clone().map(|value| value == wanted));
        if !matches.contains(&true) {
            return Err(self.no_match(what, wanted, values.map(String::from).collect()));
        }
        self.events.retain(|event| matches[event.site as usize]);
        self.recount();
        let joint = if self.scope.is_empty() { "of" } else { "and" };
        self.scope += &format!(" {joint} the {what} `{wanted}`");
        Ok(())
    }

    /// A wait that crosses either end is cut there.
    fn clip(&mut self, time: &Range<Duration>) -> Result<(), NoMatch> {
        let (first, last) = self.span.unwrap_or_default();
        let [start, end] = [time.start, time.end]
            .map(|since| first.saturating_add(since.as_nanos().try_into().unwrap_or(u64::MAX)));
        let is_off_cpu = self.is_off_cpu;
        let clipped = |event: &Event| {
            if !is_off_cpu {
                return (start..=end).contains(&event.time).then_some(*event);
            }
            let (time, until) = (event.time.max(start), event.end_of_wait().min(end));
            let weight = (until.checked_sub(time)? / 1000) as u32;
            (weight > 0).then_some(Event {
                time,
                weight,
                ..*event
            })
        };
        let kept = Vec::from_iter(self.events.iter().filter_map(clipped));
        if kept.is_empty() {
            let seconds = |time: u64| (time - first) as f64 / 1e9;
            let ends = self.events.first().zip(self.events.last());
            let present = ends.map(|(first, last)| {
                format!("{:.3} to {:.3}", seconds(first.time), seconds(last.time))
            });
            let wanted = match end {
                u64::MAX => format!("{},", seconds(start)),
                _ => format!("{},{}", seconds(start), seconds(end)),
            };
            return Err(self.no_match("times", wanted, present.into_iter().collect()));
        }
        (self.events, self.span) = (kept, Some((start.min(last), end.min(last))));
        // These are totals of the whole recording.
        self.switches.clear();
        self.recount();
        Ok(())
    }

    fn no_match(&self, what: &'static str, wanted: String, present: BTreeSet<String>) -> NoMatch {
        NoMatch {
            scope: self.scope.clone(),
            what,
            wanted,
            present,
        }
    }
}
