//! What a recording's numbers stand for, in words that are safe to show.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;

use crate::recording::wire::{Frame, Position, Record, Site};
use crate::recording::{Object, Source};
use crate::{State, inert, is_suspect};

pub(crate) const UNKNOWN: &str = "[unknown]";
/// Follows the name of a process of the host's.
pub(crate) const HOST_MARK: &str = " [host]";
/// Stands where a VM's name would.
pub(crate) const NO_VM: &str = "-";

/// All text here is inert but the objects' paths, which must still lead to files.
#[derive(Default)]
pub(crate) struct Catalog {
    pub(crate) sources: Vec<Source>,
    pub(crate) objects: Vec<Object>,
    pub(crate) frames: Vec<Frame>,
    /// By frame. [`Self::add_inlined`] empties it into the next two.
    pub(crate) positions: HashMap<u32, Vec<Position>>,
    /// One for each frame, from then on.
    pub(crate) places: Vec<Place>,
    /// The frames that were made for the functions inlined into a recorded frame, outermost first.
    pub(crate) inlined: HashMap<u32, Range<u32>>,
    texts: Vec<Box<str>>,
    /// The texts that have letters beyond ASCII but nothing harmful, as they were.
    spelled: HashMap<u32, Box<str>>,
    /// How many VMs have asked for each name.
    namesakes: HashMap<String, u32>,
}

/// Where in the source a frame is.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Place {
    pub(crate) file: Option<u32>,
    pub(crate) line: u32,
    pub(crate) is_inlined: bool,
}

impl Catalog {
    /// Takes in a source, an object, a text, a frame or its lines.
    pub(crate) fn define(&mut self, record: Record) {
        match record {
            Record::Source(source) => {
                let vm = source.vm.as_deref().map(|vm| self.unique(shown(vm)));
                self.sources.push(Source {
                    vm,
                    event: shown(&source.event),
                    ..source
                });
            }
            Record::Object(object) => self.objects.push(object),
            Record::Text(text) => _ = self.add_text(text),
            Record::Frame(frame) => self.frames.push(frame),
            Record::Lines(frame, positions) => _ = self.positions.insert(frame, positions),
            _ => {}
        }
    }

    pub(crate) fn add_text(&mut self, text: &str) -> u32 {
        let number = self.texts.len() as u32;
        if !text.is_ascii() && text.chars().all(|c| c.is_alphanumeric() || !is_suspect(c)) {
            self.spelled.insert(number, text.into());
        }
        self.texts.push(shown(text).into());
        number
    }

    /// Makes a frame of each inlined function, and returns them as [`Self::inlined`] has them.
    pub(crate) fn add_inlined(&mut self) -> HashMap<u32, Range<u32>> {
        self.places.resize(self.frames.len(), Place::default());
        let mut all = Vec::from_iter(self.positions.drain());
        all.sort_unstable_by_key(|&(frame, _)| frame);
        let mut added = HashMap::new();
        for (number, positions) in all {
            let (frame, first) = (self.frames[number as usize], self.frames.len() as u32);
            for (
                depth,
                Position {
                    function,
                    file,
                    line,
                },
            ) in positions.into_iter().enumerate()
            {
                let place = Place {
                    file,
                    line,
                    is_inlined: depth > 0,
                };
                if place.is_inlined {
                    self.frames.push(Frame {
                        name: function,
                        ..frame
                    });
                    self.places.push(place);
                } else {
                    self.frames[number as usize].name = frame.name.or(function);
                    self.places[number as usize] = place;
                }
            }
            if self.frames.len() as u32 > first {
                added.insert(number, first..self.frames.len() as u32);
            }
        }
        self.inlined.extend(added.clone());
        added
    }

    fn unique(&mut self, mut name: String) -> String {
        loop {
            let askers = self.namesakes.entry(name.clone()).or_default();
            *askers += 1;
            if *askers == 1 {
                return name;
            }
            name = format!("{name}#{askers}");
        }
    }

    pub(crate) fn text(&self, text: u32) -> &str {
        &self.texts[text as usize]
    }

    /// A source file's path, for a tool that will open it.
    pub(crate) fn path(&self, text: u32) -> &str {
        self.spelled.get(&text).map_or(self.text(text), |path| path)
    }

    /// A sample's process. One of the host's is marked where it stands among a guest's.
    pub(crate) fn process(&self, comm: u32, state: State, is_host: bool) -> Cow<'_, str> {
        match is_host && state != State::Host {
            true => format!("{}{HOST_MARK}", self.text(comm)).into(),
            false => self.text(comm).into(),
        }
    }

    /// The name of a sample's thread. A process is named after its first thread.
    pub(crate) fn thread(&self, site: &Site) -> &str {
        let name = site.thread.or((site.tid == site.pid).then_some(site.comm));
        name.map_or(UNKNOWN, |name| self.text(name))
    }

    /// The VM that a sample is charged to.
    pub(crate) fn vm(&self, source: u32, state: State) -> &str {
        match &self.sources[source as usize].vm {
            Some(vm) if state != State::Host => vm,
            _ => NO_VM,
        }
    }

    /// A frame's function or, failing that, its object in brackets.
    pub(crate) fn function(&self, frame: &Frame) -> Cow<'_, str> {
        match (frame.name, self.objects[frame.object as usize].name()) {
            (Some(name), _) => self.text(name).into(),
            (None, "") => UNKNOWN.into(),
            (None, object) if object.starts_with('[') => inert(object).into(),
            (None, object) => format!("[{}]", inert(object)).into(),
        }
    }
}

/// Inert, and never blank.
fn shown(text: &str) -> String {
    let is_blank = text.trim_matches([' ', '\t']).is_empty();
    inert(if is_blank { UNKNOWN } else { text })
}
