//! A whole recording, summed up.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::{self, Read};

use indexmap::{IndexMap, IndexSet};

use crate::catalog::Catalog;
use crate::recording::wire::{Record, Site};
use crate::recording::{Decoder, Switches};
use crate::symbols::Store;
use crate::{Error, State, inert};

/// A recording's samples, counted by where they fell.
#[derive(Default)]
pub struct Profile {
    pub(crate) catalog: Catalog,
    pub(crate) counts: Vec<(Site, u64)>,
    /// The frames of all stacks, end to end.
    frames: Vec<u32>,
    /// Where each stack ends in `frames`.
    ends: Vec<usize>,
    /// The times of the first and the last sample.
    span: Option<(u64, u64)>,
    /// By source and reason.
    lost: BTreeMap<(u32, String), u64>,
    /// By source and vCPU.
    pub(crate) switches: BTreeMap<(u32, u16), Switches>,
    notes: IndexSet<String>,
    /// Why the recording stops before its end, or before the file's.
    flaw: Option<String>,
}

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

/// A [`Filter`] would leave no samples.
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
    let shown = Vec::from_iter(names.iter().take(SHOWN).map(String::as_str)).join(", ");
    match names.len() {
        0 => "none, as the recording has no samples".into(),
        1..=SHOWN => shown,
        all => format!("{shown} and {} more", all - SHOWN),
    }
}

impl Profile {
    /// Reads a recording up to its last sound record. If that is not its end, a
    /// [caveat](Self::caveats) says so.
    pub fn read(mut input: impl Read) -> Result<Self, Error> {
        let mut profile = Self::default();
        let mut counts = IndexMap::new();
        let mut decoder = Decoder::default();
        let mut buffer = vec![0; 1 << 16];
        let mut is_empty = true;
        let flaw = loop {
            let size = match input.read(&mut buffer) {
                Ok(0) if is_empty => return Err(Error::Empty),
                Ok(0) => break "the recording was cut short".into(),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                result => result?,
            };
            is_empty = false;
            match decoder.feed(&buffer[..size], |record| profile.add(record, &mut counts)) {
                Err(flaw @ (Error::Zeroed(_) | Error::Damaged(_))) => break flaw.to_string(),
                result => result?,
            }
        };
        profile.flaw = match (decoder.has_ended(), decoder.surplus()) {
            (false, _) => Some(format!(
                "{flaw}; this report goes up to its last whole record"
            )),
            (true, 0) => None,
            (true, bytes) => Some(format!(
                "the file goes on after the recording's end, and this report leaves that out \
                 ({bytes} bytes); keep each recording in a file of its own"
            )),
        };
        profile.counts = counts.into_iter().collect();
        Ok(profile)
    }

    fn add(&mut self, record: Record, counts: &mut IndexMap<Site, u64>) {
        match record {
            Record::Stack(frames) => {
                self.frames.extend(frames);
                self.ends.push(self.frames.len());
            }
            Record::Sample(time, site) => {
                let (first, last) = self.span.unwrap_or((time, time));
                self.span = Some((first.min(time), last.max(time)));
                *counts.entry(site).or_default() += 1;
            }
            Record::Lost(lost) => {
                let sum = self.lost.entry((lost.source, inert(lost.why))).or_default();
                *sum = sum.saturating_add(lost.count);
            }
            Record::Switches(source, vcpu, totals) => {
                _ = self.switches.insert((source, vcpu), totals)
            }
            Record::Note(note) => _ = self.notes.insert(inert(note)),
            other => self.catalog.define(other),
        }
    }

    /// How many samples it has.
    pub fn samples(&self) -> u64 {
        self.counts.iter().map(|(_, count)| count).sum()
    }

    /// How many samples are known to be missing, whatever the filter.
    pub fn lost_samples(&self) -> u64 {
        self.lost.values().copied().fold(0, u64::saturating_add)
    }

    /// Nanoseconds from the recording's first sample to its last.
    pub(crate) fn duration(&self) -> u64 {
        self.span.map_or(0, |(first, last)| last - first)
    }

    /// A stack's frames, outermost first.
    pub(crate) fn stack(&self, stack: u32) -> &[u32] {
        let start = stack
            .checked_sub(1)
            .map_or(0, |before| self.ends[before as usize]);
        &self.frames[start..self.ends[stack as usize]]
    }

    /// What a reader must know, a line each: an early end, lost samples and the recorder's notes.
    pub fn caveats(&self) -> Vec<String> {
        let flaw = self.flaw.iter().cloned();
        let lost = self.lost.iter().map(|((source, why), count)| {
            let whose = self.catalog.sources[*source as usize]
                .vm
                .as_deref()
                .unwrap_or("the host");
            let plural = if *count == 1 { "" } else { "s" };
            format!("lost {count} sample{plural} of {whose}: {why}")
        });
        let sources = &self.catalog.sources;
        let is_mixed = (sources.iter())
            .any(|source| (&source.event, source.period) != (&sources[0].event, sources[0].period));
        let mixed = is_mixed.then(|| {
            "the sources differ in event or period, so their samples do not weigh the same".into()
        });
        let is_short = self.switches.values().any(|totals| totals.lost > 0);
        let short = is_short.then(|| {
            "switch records were lost, so the stolen time and the cost of exits are short".into()
        });
        flaw.chain(lost)
            .chain(short)
            .chain(mixed)
            .chain(self.notes.iter().cloned())
            .collect()
    }

    /// Drops the samples that `filter` does not want.
    pub fn retain(&mut self, filter: &Filter) -> Result<(), NoMatch> {
        type Field = for<'a> fn(&'a Catalog, &Site) -> &'a str;
        let tests: [(_, _, Field); 3] = [
            ("VM", filter.vm.as_deref(), |catalog, site| {
                catalog.vm(site.source, site.state)
            }),
            ("state", filter.state.map(State::name), |_, site| {
                site.state.name()
            }),
            ("process name", filter.comm.as_deref(), |catalog, site| {
                catalog.text(site.comm)
            }),
        ];
        if let Some(vm) = filter.vm.as_deref().map(inert) {
            (self.switches)
                .retain(|&(source, _), _| self.catalog.vm(source, State::Hypervisor) == vm);
        }
        let mut scope = String::new();
        for (what, wanted, field) in tests {
            let Some(wanted) = wanted.map(inert) else {
                continue;
            };
            let values = || {
                self.counts
                    .iter()
                    .map(|(site, _)| field(&self.catalog, site))
            };
            if !values().any(|value| value == wanted) {
                let present = values().map(String::from).collect();
                return Err(NoMatch {
                    scope,
                    what,
                    wanted,
                    present,
                });
            }
            self.counts
                .retain(|(site, _)| field(&self.catalog, site) == wanted);
            let joint = if scope.is_empty() { "of" } else { "and" };
            scope += &format!(" {joint} the {what} `{wanted}`");
        }
        Ok(())
    }

    /// Names the frames that have no name. Every guest object is looked up, named or not, so that
    /// [`Store::mismatches`] tells of files from the wrong build.
    pub fn symbolize(&mut self, store: &mut Store) {
        let catalog = &mut self.catalog;
        let mut unnamed = vec![Vec::new(); catalog.objects.len()];
        for (index, frame) in catalog.frames.iter().enumerate() {
            if frame.name.is_none() {
                unnamed[frame.object as usize].push(index);
            }
        }
        let mut texts = HashMap::new();
        for (object, frames) in unnamed.into_iter().enumerate() {
            let object = &catalog.objects[object];
            if frames.is_empty() && !object.layer.is_guest() {
                store.expect(object);
                continue;
            }
            let Some(binary) = store.find(object, &[]) else {
                continue;
            };
            for frame in frames {
                let name = binary.name(catalog.frames[frame].address);
                catalog.frames[frame].name = name.map(|name| {
                    *texts
                        .entry(name)
                        .or_insert_with_key(|name| catalog.add_text(name))
                });
            }
        }
    }
}
