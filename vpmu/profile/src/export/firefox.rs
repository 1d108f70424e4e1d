//! The Firefox Profiler's processed format, version 55.
//!
//! `fxprof-processed-profile` has no source lines and needs a gigabyte for a million stacks, so it
//! only checks our output, in the tests.

use std::cell::RefCell;
use std::io::{self, Write};

use foldhash::fast::RandomState;
use foldhash::{HashMap, HashMapExt};
use indexmap::{IndexMap, IndexSet};
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::Out;
use super::paths::{Labels, Path};
use crate::catalog::Place;
use crate::profile::Event;
use crate::{Profile, State};

/// By state. Before them comes the grey category that the viewer insists on.
const COLOURS: [&str; 4] = ["green", "blue", "orange", "purple"];

/// A column that is written as it is worked out.
struct Column<I>(RefCell<I>);

impl<I: Iterator<Item: Serialize>> Serialize for Column<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(&mut *self.0.borrow_mut())
    }
}

fn column(out: &mut Out, name: &str, values: impl Iterator<Item: Serialize>) -> io::Result<()> {
    write!(out, r#""{name}":"#)?;
    serde_json::to_writer(&mut *out, &Column(values.into()))?;
    write!(out, ",")
}

pub(super) fn write(profile: &Profile, out: &mut Out) -> io::Result<()> {
    let (labels, paths) = Labels::with_paths(profile);
    // Each thread's paths, and its samples.
    let mut threads = IndexMap::<_, (Vec<u32>, Vec<&Event>), RandomState>::default();
    let thread_of = Vec::from_iter((0..).zip(&paths).map(|(number, path)| {
        let [vm, _, process, thread] = labels.owner(path);
        let entry = threads.entry(((vm, process, path.site.pid), thread));
        let index = entry.index() as u32;
        entry.or_default().0.push(number);
        index
    }));
    for event in &profile.events {
        threads[thread_of[event.site as usize] as usize]
            .1
            .push(event);
    }

    write!(
        out,
        r#"{{"meta":{},"libs":[],"pages":[],"profilerOverhead":[],"counters":[],"threads":["#,
        meta(profile)
    )?;
    let (mut processes, mut uses) = (HashMap::new(), HashMap::new());
    // VMs have the same IDs, and the viewer takes a suffix to tell those apart.
    let mut unique = |is_thread: bool, id: u32| match *uses
        .entry((is_thread, id))
        .and_modify(|uses| *uses += 1)
        .or_insert(0)
    {
        0 => id.to_string(),
        earlier => format!("{id}.{earlier}"),
    };
    let mut stacks = vec![0; paths.len()];
    for (index, ((process, _), (mut own, events))) in threads.into_iter().enumerate() {
        let first = &paths[own[0] as usize];
        let (site, [vm, name, _]) = (first.site, labels.thread(first));
        write!(out, "{}{{", if index > 0 { "," } else { "" })?;
        own.sort_unstable_by_key(|&path| paths[path as usize].frames);
        let mut tables = Tables::new(profile, &labels);
        tables.write_stacks(
            out,
            own.iter().map(|&path| &paths[path as usize]),
            |index, stack| stacks[own[index] as usize] = stack,
        )?;
        write_samples(profile, out, &events, &stacks)?;
        let mut rest = tables.describe();
        rest["name"] = profile.catalog.thread(site).into();
        rest["processName"] = format!("{vm}: {name}").into();
        rest["pid"] = processes
            .entry(process)
            .or_insert_with(|| unique(false, site.pid))
            .as_str()
            .into();
        rest["tid"] = unique(true, site.tid).into();
        rest["isMainThread"] = (site.tid == site.pid).into();
        out.write_all(&serde_json::to_vec(&rest)?[1..])?;
    }
    writeln!(out, "]}}")
}

fn meta(profile: &Profile) -> Value {
    let states = State::ALL.map(State::name).into_iter().zip(COLOURS);
    let categories = [("Other", "grey")].into_iter().chain(states);
    let categories = categories
        .map(|(name, colour)| json!({ "name": name, "color": colour, "subcategories": ["Other"] }));
    json!({
        "categories": Vec::from_iter(categories),
        "debug": false,
        "extensions": { "baseURL": [], "id": [], "length": 0, "name": [] },
        "interval": typical_interval(profile) as f64 / 1e6,
        "markerSchema": [],
        "pausedRanges": [],
        "preprocessedProfileVersion": 55,
        "processType": 0,
        "product": format!("tallyvm: {}", profile.title()),
        "sampleUnits": { "eventDelay": "ms", "threadCPUDelta": "\u{b5}s", "time": "ms" },
        "sourceCodeIsNotOnSearchfox": true,
        // A recording has no time of day.
        "startTime": 0.0,
        "symbolicated": true,
        "usesOnlyOneStackType": true,
        "version": 24,
    })
}

/// The median time from one sample to the next of its thread, which is how wide the viewer draws one.
fn typical_interval(profile: &Profile) -> u64 {
    let mut last = HashMap::new();
    let mut gaps = Vec::from_iter(profile.events.iter().take(10_000).filter_map(|event| {
        let site = &profile.counts[event.site as usize].0;
        Some(event.time - last.insert((site.source, site.tid), event.time)?)
    }));
    gaps.sort_unstable();
    gaps.get(gaps.len() / 2)
        .map_or(1_000_000, |&gap| gap.max(1000))
}

fn write_samples(
    profile: &Profile,
    out: &mut Out,
    events: &[&Event],
    stacks: &[u32],
) -> io::Result<()> {
    write!(out, r#""samples":{{"#)?;
    column(
        out,
        "stack",
        events.iter().map(|event| stacks[event.site as usize]),
    )?;
    let mut last = profile.span.unwrap_or_default().0;
    let gaps = events.iter().map(|event| {
        event
            .time
            .saturating_sub(std::mem::replace(&mut last, event.time))
    });
    column(out, "timeDeltas", gaps.map(|gap| gap as f64 / 1e6))?;
    let weights = events.iter().map(|event| event.weight);
    match profile.is_off_cpu {
        true => column(
            out,
            "weight",
            weights.map(|microseconds| f64::from(microseconds) / 1e3),
        )?,
        false => column(out, "weight", weights)?,
    }
    let kind = if profile.is_off_cpu {
        "tracing-ms"
    } else {
        "samples"
    };
    write!(out, r#""weightType":"{kind}","length":{}}},"#, events.len())
}

#[derive(PartialEq, Eq, Hash)]
struct Frame {
    label: usize,
    place: Place,
    inline_depth: u32,
    colour: State,
}

/// One thread's.
struct Tables<'a> {
    profile: &'a Profile,
    labels: &'a Labels<'a>,
    frames: IndexSet<Frame, RandomState>,
    /// Their numbers, by the profile's frame. A thread's frames each have one colour.
    known: HashMap<u32, u32>,
}

impl<'a> Tables<'a> {
    fn new(profile: &'a Profile, labels: &'a Labels<'a>) -> Self {
        Self {
            frames: IndexSet::default(),
            known: HashMap::new(),
            profile,
            labels,
        }
    }

    fn frame(&mut self, path: &Path, depth: usize) -> u32 {
        let Ok(frame) = path.frame(depth) else {
            return self.add_frame(path, depth);
        };
        self.known.get(&frame).copied().unwrap_or_else(|| {
            let number = self.add_frame(path, depth);
            *self.known.entry(frame).or_insert(number)
        })
    }

    fn add_frame(&mut self, path: &Path, depth: usize) -> u32 {
        let places = &self.profile.catalog.places;
        let place = |depth| {
            path.frame(depth)
                .map_or(Place::default(), |frame| places[frame as usize])
        };
        let label = self.labels.at(path, depth);
        let frame = Frame {
            place: place(depth),
            inline_depth: (0..=depth)
                .rev()
                .take_while(|&depth| place(depth).is_inlined)
                .count() as u32,
            colour: self.labels.colour(self.labels.get(label), path.site.state),
            label,
        };
        self.frames.insert_full(frame).0 as u32
    }

    /// A stack is a frame and its caller's stack. Each path adds those that it does not share with the
    /// last, and `found` gets its own.
    fn write_stacks<'p>(
        &mut self,
        out: &mut Out,
        paths: impl Iterator<Item = &'p Path<'p>> + Clone,
        mut found: impl FnMut(usize, u32),
    ) -> io::Result<()> {
        let mut last: Option<&Path> = None;
        let shared = Vec::from_iter(paths.clone().map(|path| {
            let Some(last) = last.replace(path) else {
                return 0;
            };
            let is_shared =
                |&depth: &usize| depth < last.len() && last.frame(depth) == path.frame(depth);
            path.depths().take_while(is_shared).count() as u16
        }));
        let new = || {
            paths
                .clone()
                .zip(&shared)
                .map(|(path, &shared)| (path, usize::from(shared)))
        };

        write!(out, r#""stackTable":{{"#)?;
        let (mut chain, mut count) = (Vec::<u32>::new(), 0);
        let callers = new().enumerate().flat_map(|(index, (path, shared))| {
            chain.truncate(shared);
            let (first, caller) = (count, chain.last().copied());
            count += (path.depths().len() - shared) as u32;
            chain.extend(first..count);
            found(index, chain.last().copied().unwrap_or_default());
            (first..count).map(move |stack| {
                if stack == first {
                    caller
                } else {
                    Some(stack - 1)
                }
            })
        });
        column(out, "prefix", callers)?;
        let frames = new()
            .flat_map(|(path, shared)| path.depths().skip(shared).map(move |depth| (path, depth)));
        column(
            out,
            "frame",
            frames.map(|(path, depth)| self.frame(path, depth)),
        )?;
        write!(out, r#""length":{count}}},"#)
    }

    /// All of a thread but its names, its stacks and its samples.
    fn describe(&self) -> Value {
        let (mut strings, mut functions) = (IndexSet::new(), IndexSet::new());
        let function_of = Vec::from_iter(self.frames.iter().map(|frame| {
            let name = strings.insert_full(&*self.labels.get(frame.label).text).0;
            let file = (frame.place.file)
                .map(|file| strings.insert_full(self.profile.catalog.path(file)).0);
            functions.insert_full((name, file)).0
        }));
        let of_frames =
            |field: fn(&Frame) -> Value| Value::from_iter(self.frames.iter().map(field));
        let of_functions = |value: Value| Value::from(vec![value; functions.len()]);
        json!({
            "frameTable": {
                "length": self.frames.len(),
                "address": of_frames(|_| json!(-1)),
                "inlineDepth": of_frames(|frame| frame.inline_depth.into()),
                "category": of_frames(|frame| (frame.colour as u8 + 1).into()),
                "subcategory": of_frames(|_| 0.into()),
                "func": function_of,
                "nativeSymbol": of_frames(|_| Value::Null),
                "innerWindowID": of_frames(|_| 0.into()),
                "line": of_frames(|frame| Some(frame.place.line).filter(|&line| line > 0).into()),
                "column": of_frames(|_| Value::Null),
            },
            "funcTable": {
                "length": functions.len(),
                "name": Vec::from_iter(functions.iter().map(|(name, _)| name)),
                "isJS": of_functions(false.into()),
                "relevantForJS": of_functions(false.into()),
                "resource": of_functions(json!(-1)),
                "fileName": Vec::from_iter(functions.iter().map(|(_, file)| file)),
                "lineNumber": of_functions(Value::Null),
                "columnNumber": of_functions(Value::Null),
            },
            "stringArray": Vec::from_iter(strings),
            "markers": { "length": 0, "category": [], "data": [], "endTime": [], "name": [], "phase": [], "startTime": [] },
            "nativeSymbols": { "length": 0, "address": [], "functionSize": [], "libIndex": [], "name": [] },
            "resourceTable": { "length": 0, "lib": [], "name": [], "host": [], "type": [] },
            "pausedRanges": [],
            "processShutdownTime": null,
            "processStartupTime": 0.0,
            "processType": "default",
            "registerTime": 0.0,
            "unregisterTime": null,
            "showMarkersInTimeline": false,
        })
    }
}
