//! pprof's format: the messages of its `profile.proto`, gzipped.

use std::collections::HashMap;
use std::io::{self, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use indexmap::IndexSet;
use prost::Message;

use super::paths::{Labels, Path, STATE, VM, side};
use super::{Out, is_time};
use crate::catalog::Place;
use crate::recording::wire::Site;
use crate::symbols::hex;
use crate::{Profile, inert};

const SAMPLES_AT_ONCE: usize = 1024;
const MOST_RECENT_TAGS: usize = 4096;

pub(super) fn write(profile: &Profile, out: &mut Out) -> io::Result<()> {
    let (labels, paths) = Labels::with_paths(profile);
    let events = (0..profile.periods.len() as u32).map(|source| profile.event_of(source));
    let mut encoder = Encoder {
        profile,
        labels: &labels,
        events: events.collect(),
        strings: IndexSet::from([String::new()]),
        is_used: vec![false; profile.catalog.frames.len() + labels.iter().len()],
        functions: IndexSet::new(),
        recent_tags: HashMap::new(),
    };
    // Messages laid end to end read as one, so the samples need never be in memory together.
    let mut out = GzEncoder::new(out, Compression::fast());
    for paths in paths.chunks(SAMPLES_AT_ONCE) {
        let samples = paths.iter().map(|path| encoder.sample(path)).collect();
        out.write_all(
            &Piece {
                samples,
                ..Piece::default()
            }
            .encode_to_vec(),
        )?;
    }
    out.write_all(&encoder.tables().encode_to_vec())?;
    out.try_finish()
}

struct Encoder<'a> {
    profile: &'a Profile,
    labels: &'a Labels<'a>,
    events: IndexSet<&'a str>,
    strings: IndexSet<String>,
    /// By location: the frames, then the labels. What a filter has left out stays out of the file.
    is_used: Vec<bool>,
    /// Each one's name and file.
    functions: IndexSet<(i64, i64)>,
    /// Many stacks have the same, and each takes a dozen look-ups of strings.
    recent_tags: HashMap<Site, Vec<Pair>>,
}

impl Encoder<'_> {
    fn string(&mut self, text: &str) -> i64 {
        let index = self.strings.get_index_of(text);
        index.unwrap_or_else(|| self.strings.insert_full(text.into()).0) as i64
    }

    fn sample(&mut self, path: &Path) -> Sample {
        let (catalog, site) = (&self.profile.catalog, path.site);
        let own = self.profile.event_of(site.source);
        let weight = self.profile.events_in(site.source, path.samples);
        let weights = (self.events.iter()).map(|&event| if event == own { weight } else { 0 });
        let values = (!self.profile.is_off_cpu)
            .then_some(path.samples)
            .into_iter()
            .chain(weights)
            .map(signed)
            .collect();
        let locations = Vec::from_iter(path.depths().rev().filter_map(|depth| {
            let location = match path.frame(depth) {
                Ok(frame) if catalog.places[frame as usize].is_inlined => return None,
                Ok(frame) => frame as usize,
                Err(label) => catalog.frames.len() + label as usize,
            };
            self.is_used[location] = true;
            Some(id(location))
        }));
        Sample {
            locations,
            values,
            labels: self.tags(path),
        }
    }

    fn tags(&mut self, path: &Path) -> Vec<Pair> {
        let (labels, catalog) = (self.labels, &self.profile.catalog);
        let site = Site {
            stack: 0,
            ..*path.site
        };
        if let Some(tags) = self.recent_tags.get(&site) {
            return tags.clone();
        }
        // Numbers go as text, since pprof drops a numeric label that is 0.
        let [pid, tid] = [site.pid, site.tid].map(|number| number.to_string());
        let vcpu = site.vcpu.map(|vcpu| vcpu.to_string());
        let tags = [
            ("vm", Some(labels.text_at(path, VM))),
            ("state", Some(labels.text_at(path, STATE))),
            ("comm", Some(catalog.text(site.comm))),
            ("side", Some(if site.is_host { "host" } else { "guest" })),
            ("pid", Some(&pid)),
            ("thread", Some(catalog.thread(&site))),
            ("tid", Some(&tid)),
            ("vcpu", vcpu.as_deref()),
            ("exit", site.exit.map(|exit| catalog.text(exit))),
        ];
        let tags: Vec<_> = (tags.into_iter())
            .filter_map(|(key, value)| value.map(|value| self.pair(key, value)))
            .collect();
        if self.recent_tags.len() == MOST_RECENT_TAGS {
            self.recent_tags.clear();
        }
        self.recent_tags.insert(site, tags.clone());
        tags
    }

    fn pair(&mut self, first: &str, second: &str) -> Pair {
        Pair {
            first: self.string(first),
            second: self.string(second),
        }
    }

    /// All that the samples refer to.
    fn tables(mut self) -> Piece {
        let mut piece = Piece::default();
        if !self.profile.is_off_cpu {
            piece.sample_types.push(self.pair("samples", "count"));
        }
        for event in self.events.clone() {
            let unit = if is_time(event) {
                "nanoseconds"
            } else {
                "count"
            };
            piece.sample_types.push(self.pair(event, unit));
        }
        let mut mappings = HashMap::new();
        let (labels, frames) = (self.labels, &self.profile.catalog.frames);
        let used = std::mem::take(&mut self.is_used).into_iter().enumerate();
        for (number, _) in used.filter(|&(_, is_used)| is_used) {
            let (mapping, lines) = match frames.get(number).map(|frame| frame.object) {
                Some(object) => {
                    let mapping = *mappings.entry(object).or_insert_with(|| {
                        piece.mappings.push(self.mapping(object));
                        id(object as usize)
                    });
                    (mapping, self.lines(number as u32))
                }
                None => {
                    let label = labels.get(number - frames.len());
                    (0, vec![self.line(&label.text, Place::default())])
                }
            };
            piece.locations.push(Location {
                id: id(number),
                mapping,
                lines,
            });
        }
        let functions = self.functions.iter().enumerate();
        piece.functions = Vec::from_iter(functions.map(|(index, &(name, file))| Function {
            id: id(index),
            name,
            file,
        }));
        piece.comments = self
            .profile
            .caveats()
            .iter()
            .map(|caveat| self.string(caveat))
            .collect();
        piece.default_sample_type = piece.sample_types.first().map_or(0, |kind| kind.first);
        piece.duration = signed(self.profile.duration());
        piece.strings = self.strings.into_iter().collect();
        piece
    }

    fn line(&mut self, name: &str, place: Place) -> Line {
        let file = place
            .file
            .map_or("", |file| self.profile.catalog.path(file));
        let function = (self.string(name), self.string(file));
        Line {
            function: id(self.functions.insert_full(function).0),
            line: place.line.into(),
        }
    }

    /// A frame's functions, the innermost first.
    fn lines(&mut self, frame: u32) -> Vec<Line> {
        let catalog = &self.profile.catalog;
        let inlined = catalog.inlined.get(&frame).cloned().unwrap_or_default();
        let all = inlined.rev().chain([frame]).map(|frame| frame as usize);
        all.map(|frame| {
            self.line(
                &catalog.function(&catalog.frames[frame]),
                catalog.places[frame],
            )
        })
        .collect()
    }

    fn mapping(&mut self, number: u32) -> Mapping {
        let (id, object) = (
            id(number as usize),
            &self.profile.catalog.objects[number as usize],
        );
        Mapping {
            id,
            // pprof would merge mappings that touch, or that have the same build and offset.
            offset: id << 12,
            start: id << 16,
            limit: (id << 16) + 1,
            // pprof opens the files that a profile names, and a guest must not choose them.
            file: self.string(&format!("{}:{}", side(object), inert(&object.path))),
            build_id: self.string(&hex(&object.id)),
            has_functions: true,
            has_filenames: true,
            has_line_numbers: true,
            has_inline_frames: true,
        }
    }
}

/// pprof keeps 0 for "none".
fn id(index: usize) -> u64 {
    index as u64 + 1
}

fn signed(value: u64) -> i64 {
    value.try_into().unwrap_or(i64::MAX)
}

/// Part of a `Profile`.
#[derive(Message)]
struct Piece {
    #[prost(message, repeated, tag = "1")]
    sample_types: Vec<Pair>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Sample>,
    #[prost(message, repeated, tag = "3")]
    mappings: Vec<Mapping>,
    #[prost(message, repeated, tag = "4")]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    functions: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    strings: Vec<String>,
    #[prost(int64, tag = "10")]
    duration: i64,
    #[prost(int64, repeated, tag = "13")]
    comments: Vec<i64>,
    #[prost(int64, tag = "14")]
    default_sample_type: i64,
}

/// Two strings: a `ValueType`'s name and unit, or a `Label`'s key and value.
#[derive(Clone, Message)]
struct Pair {
    #[prost(int64, tag = "1")]
    first: i64,
    #[prost(int64, tag = "2")]
    second: i64,
}

#[derive(Message)]
struct Sample {
    /// Leaf first.
    #[prost(uint64, repeated, tag = "1")]
    locations: Vec<u64>,
    #[prost(int64, repeated, tag = "2")]
    values: Vec<i64>,
    #[prost(message, repeated, tag = "3")]
    labels: Vec<Pair>,
}

#[derive(Message)]
struct Mapping {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    start: u64,
    #[prost(uint64, tag = "3")]
    limit: u64,
    #[prost(uint64, tag = "4")]
    offset: u64,
    #[prost(int64, tag = "5")]
    file: i64,
    #[prost(int64, tag = "6")]
    build_id: i64,
    #[prost(bool, tag = "7")]
    has_functions: bool,
    #[prost(bool, tag = "8")]
    has_filenames: bool,
    #[prost(bool, tag = "9")]
    has_line_numbers: bool,
    #[prost(bool, tag = "10")]
    has_inline_frames: bool,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    mapping: u64,
    #[prost(message, repeated, tag = "4")]
    lines: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function: u64,
    #[prost(int64, tag = "2")]
    line: i64,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(int64, tag = "2")]
    name: i64,
    #[prost(int64, tag = "4")]
    file: i64,
}
