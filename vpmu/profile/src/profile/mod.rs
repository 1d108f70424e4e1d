//! A whole recording, summed up.

mod filter;
mod frames;

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Read};

use indexmap::IndexSet;

pub use filter::{Filter, NoMatch, Selection};

use crate::catalog::Catalog;
use crate::recording::wire::{Record, Site, Timed};
use crate::recording::{Decoder, Switches};
use crate::symbols::CodeFile;
use crate::{Error, inert};

type Sites = IndexSet<Site, foldhash::fast::RandomState>;

/// A recording's samples or its waits, summed by where they fell.
#[derive(Default)]
pub struct Profile {
    pub(crate) catalog: Catalog,
    /// Each site, with the weight of its events.
    pub(crate) counts: Vec<(Site, u64)>,
    /// By time.
    pub(crate) events: Vec<Event>,
    /// Whether they are waits.
    pub(crate) is_off_cpu: bool,
    /// How many waits the recording has, if they were not read.
    pub(crate) unread_waits: u64,
    /// One for each source.
    pub(crate) periods: Vec<Periods>,
    pub(crate) view: View,
    /// By object.
    pub(crate) files: HashMap<u32, CodeFile>,
    /// The frames of all stacks, end to end.
    frames: Vec<u32>,
    /// Where each stack ends in `frames`.
    ends: Vec<usize>,
    /// When the first sample or wait began, and the last one ended.
    pub(crate) span: Option<(u64, u64)>,
    /// By source and reason.
    lost: BTreeMap<(u32, String), u64>,
    /// By source and vCPU.
    pub(crate) switches: BTreeMap<(u32, u16), Switches>,
    notes: IndexSet<String>,
    /// Why the recording stops before its end, or before the file's.
    flaw: Option<String>,
    /// The filters so far, in words.
    scope: String,
}

/// A sample or a wait.
#[derive(Clone, Copy)]
pub(crate) struct Event {
    pub(crate) time: u64,
    /// Its index in [`Profile::counts`].
    pub(crate) site: u32,
    /// A wait's microseconds, or a sample's period in its source's [unit](Periods::unit).
    pub(crate) weight: u32,
}

impl Event {
    fn end_of_wait(&self) -> u64 {
        self.time.saturating_add(1000 * u64::from(self.weight))
    }
}

/// A source's sample periods.
#[derive(Clone, Copy)]
pub(crate) struct Periods {
    /// The events that a weight of 1 stands for.
    pub(crate) unit: u64,
    pub(crate) shortest: u64,
    pub(crate) longest: u64,
}

/// How finely reports tell samples apart.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct View {
    /// By source line, and not only by function.
    pub lines: bool,
    /// By thread, and not only by process.
    pub threads: bool,
}

impl Profile {
    /// Reads a recording up to its last sound record. If that is not its end, a
    /// [caveat](Self::caveats) says so.
    pub fn read(input: impl Read) -> Result<Self, Error> {
        Self::default().fill(input)
    }

    /// The same for the times that threads spent off the CPU, in place of the samples.
    pub fn read_waits(input: impl Read) -> Result<Self, Error> {
        let empty = Self {
            is_off_cpu: true,
            ..Self::default()
        };
        empty.fill(input)
    }

    fn fill(self, mut input: impl Read) -> Result<Self, Error> {
        let (mut profile, mut sites) = (self, Sites::default());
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
            match decoder.feed(&buffer[..size], |record| profile.add(record, &mut sites)) {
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
        profile.counts = sites.into_iter().map(|site| (site, 0)).collect();
        profile.events.sort_by_key(|event| event.time);
        profile.weigh();
        profile.recount();
        profile.expand_inlined();
        Ok(profile)
    }

    fn add(&mut self, record: Record, sites: &mut Sites) {
        match record {
            Record::Stack(frames) => {
                self.frames.extend(frames);
                self.ends.push(self.frames.len());
            }
            Record::Sample(Timed { time, site, weight }) => {
                self.cover(time, time);
                if !self.is_off_cpu {
                    self.add_event(time, sites.insert_full(site).0, weight);
                }
            }
            Record::Wait(Timed { time, site, weight }) => {
                self.cover(time, time.saturating_add(weight));
                match self.is_off_cpu {
                    true => self.add_event(
                        time,
                        sites.insert_full(site).0,
                        weight.div_ceil(1000).max(1),
                    ),
                    false => self.unread_waits += 1,
                }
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

    fn cover(&mut self, start: u64, end: u64) {
        let (first, last) = self.span.unwrap_or((start, end));
        self.span = Some((first.min(start), last.max(end)));
    }

    fn add_event(&mut self, time: u64, site: usize, weight: u64) {
        let (site, weight) = (site as u32, weight.try_into().unwrap_or(u32::MAX));
        self.events.push(Event { time, site, weight });
    }

    /// Turns periods into weights: multiples of the shortest period that their event adapted to.
    fn weigh(&mut self) {
        let sources = &self.catalog.sources;
        let fixed = |period| Periods {
            unit: period,
            shortest: period,
            longest: period,
        };
        if self.is_off_cpu {
            self.periods = vec![fixed(1000); sources.len()];
            return;
        }
        let source_of = |event: &Event| self.counts[event.site as usize].0.source as usize;
        let mut ranges = vec![None; sources.len()];
        for event in self.events.iter().filter(|event| event.weight > 0) {
            let (range, period) = (&mut ranges[source_of(event)], u64::from(event.weight));
            let (shortest, longest) = range.unwrap_or((period, period));
            *range = Some((period.min(shortest), period.max(longest)));
        }
        let mut units = HashMap::new();
        for (source, range) in sources.iter().zip(&ranges) {
            let unit = units.entry(&source.event).or_insert(u64::MAX);
            *unit = range.map_or(*unit, |(shortest, _)| shortest.min(*unit));
        }
        self.periods = Vec::from_iter(sources.iter().zip(ranges).map(|(source, range)| {
            let unit = units[&source.event];
            range.map_or(fixed(source.period), |(shortest, longest)| Periods {
                unit,
                shortest,
                longest,
            })
        }));
        for event in &mut self.events {
            let unit = self.periods[source_of(event)].unit.max(1);
            event.weight = ((u64::from(event.weight) + unit / 2) / unit).max(1) as u32;
        }
    }

    /// Sums the events by site, and drops the sites that have none.
    fn recount(&mut self) {
        self.counts.iter_mut().for_each(|(_, weight)| *weight = 0);
        for event in &self.events {
            self.counts[event.site as usize].1 += u64::from(event.weight);
        }
        let mut kept = 0;
        let numbers = Vec::from_iter(self.counts.iter().map(|&(_, weight)| {
            kept += u32::from(weight > 0);
            kept.wrapping_sub(1)
        }));
        self.counts.retain(|&(_, weight)| weight > 0);
        for event in &mut self.events {
            event.site = numbers[event.site as usize];
        }
    }

    /// How many samples it has, or waits.
    pub fn samples(&self) -> u64 {
        self.events.len() as u64
    }

    /// Their weight.
    pub(crate) fn total(&self) -> u64 {
        self.counts.iter().map(|(_, weight)| weight).sum()
    }

    /// The events, or a wait's nanoseconds, that this weight of a source's stands for.
    pub(crate) fn events_in(&self, source: u32, weight: u64) -> u64 {
        weight.saturating_mul(self.periods[source as usize].unit)
    }

    /// What a source's weights are of.
    pub(crate) fn event_of(&self, source: u32) -> &str {
        match self.is_off_cpu {
            true => "off-cpu",
            false => &self.catalog.sources[source as usize].event,
        }
    }

    /// Sets how finely its reports tell samples apart.
    pub fn set_view(&mut self, view: View) {
        self.view = view;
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
        let scale = |source| (self.event_of(source), self.events_in(source, 1));
        let is_mixed = (0..self.periods.len() as u32).any(|source| scale(source) != scale(0));
        let mixed = is_mixed.then(|| {
            "the sources differ in event or period, so their samples do not weigh the same".into()
        });
        let is_weighed = !self.is_off_cpu && self.total() != self.samples();
        let weighed = is_weighed.then(|| {
            "the sample period adapted, so each sample is weighed by its own; sums of samples are \
             in units of the shortest"
                .into()
        });
        let is_short = self.switches.values().any(|totals| totals.lost > 0);
        let short = is_short.then(|| {
            "switch records were lost, so the stolen time and the cost of exits are short".into()
        });
        flaw.chain(lost)
            .chain(short)
            .chain(mixed)
            .chain(weighed)
            .chain(self.notes.iter().cloned())
            .collect()
    }
}
