//! pprof's format: the messages of its `profile.proto`, gzipped.

use std::collections::HashMap;
use std::io::{self, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use indexmap::IndexSet;
use prost::Message;

use super::Out;
use super::paths::{FRAMES, Kind, Labels, PROCESS, Path, STATE, VM, side};
use crate::recording::wire::Site;
use crate::symbols::hex;
use crate::{Profile, inert};

const SAMPLES_AT_ONCE: usize = 1024;
const MOST_RECENT_TAGS: usize = 4096;

pub(super) fn write(profile: &Profile, out: &mut Out) -> io::Result<()> {
    let (labels, paths) = Labels::with_paths(profile);
    let events = profile
        .catalog
        .sources
        .iter()
        .map(|source| source.event.as_str());
    let mut encoder = Encoder {
        profile,
        labels: &labels,
        events: events.collect(),
        strings: IndexSet::from([String::new()]),
        is_used: vec![false; labels.iter().len()],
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
    /// By label. What a filter has left out stays out of the file.
    is_used: Vec<bool>,
    /// Many stacks have the same, and each takes a dozen look-ups of strings.
    recent_tags: HashMap<Site, Vec<Pair>>,
}

impl Encoder<'_> {
    fn string(&mut self, text: &str) -> i64 {
        let index = self.strings.get_index_of(text);
        index.unwrap_or_else(|| self.strings.insert_full(text.into()).0) as i64
    }

    fn sample(&mut self, path: &Path) -> Sample {
        let (labels, catalog, site) = (self.labels, &self.profile.catalog, path.site);
        let source = &catalog.sources[site.source as usize];
        let weight = path.samples.saturating_mul(source.period);
        let weights =
            (self.events.iter()).map(|&event| if event == source.event { weight } else { 0 });
        let values = [path.samples]
            .into_iter()
            .chain(weights)
            .map(signed)
            .collect();
        let locations = Vec::from_iter((FRAMES..path.len()).rev().map(|depth| {
            let label = labels.at(path, depth);
            self.is_used[label] = true;
            id(label)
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
            tid: 0,
            ..*path.site
        };
        if let Some(tags) = self.recent_tags.get(&site) {
            return tags.clone();
        }
        // Numbers go as text, since pprof drops a numeric label that is 0.
        let (pid, vcpu) = (site.pid.to_string(), site.vcpu.map(|vcpu| vcpu.to_string()));
        let tags = [
            ("vm", Some(labels.text_at(path, VM))),
            ("state", Some(labels.text_at(path, STATE))),
            ("comm", Some(labels.text_at(path, PROCESS))),
            ("pid", Some(&pid)),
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
        piece.sample_types.push(self.pair("samples", "count"));
        for event in self.events.clone() {
            let unit = if event == "cpu-clock" {
                "nanoseconds"
            } else {
                "count"
            };
            piece.sample_types.push(self.pair(event, unit));
        }
        let mut mappings = HashMap::new();
        for (number, label) in self.labels.iter().enumerate() {
            if !self.is_used[number] {
                continue;
            }
            let mapping = match label.kind {
                Kind::Function(object) => *mappings.entry(object).or_insert_with(|| {
                    piece.mappings.push(self.mapping(object));
                    id(object as usize)
                }),
                _ => 0,
            };
            let id = id(number);
            piece.functions.push(Function {
                id,
                name: self.string(&label.text),
            });
            piece.locations.push(Location {
                id,
                mapping,
                lines: vec![Line { function: id }],
            });
        }
        piece.comments = self
            .profile
            .caveats()
            .iter()
            .map(|caveat| self.string(caveat))
            .collect();
        piece.default_sample_type = self.string("samples");
        piece.duration = signed(self.profile.duration());
        piece.strings = self.strings.into_iter().collect();
        piece
    }

    fn mapping(&mut self, number: u32) -> Mapping {
        let (id, object) = (
            id(number as usize),
            &self.profile.catalog.objects[number as usize],
        );
        Mapping {
            id,
            // pprof would merge mappings that touch.
            start: id << 16,
            limit: (id << 16) + 1,
            // pprof opens the files that a profile names, and a guest must not choose them.
            file: self.string(&format!("{}:{}", side(object), inert(&object.path))),
            build_id: self.string(&hex(&object.id)),
            has_functions: true,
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
    #[prost(int64, tag = "5")]
    file: i64,
    #[prost(int64, tag = "6")]
    build_id: i64,
    #[prost(bool, tag = "7")]
    has_functions: bool,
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
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(int64, tag = "2")]
    name: i64,
}
