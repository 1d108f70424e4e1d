//! What a recording's numbers stand for, in words that are safe to show.

use std::borrow::Cow;
use std::collections::HashMap;

use crate::recording::wire::{Frame, Record};
use crate::recording::{Object, Source};
use crate::{State, inert};

pub(crate) const UNKNOWN: &str = "[unknown]";
/// Stands where a VM's name would.
pub(crate) const NO_VM: &str = "-";

/// All text here is inert but the objects' paths, which must still lead to files.
#[derive(Default)]
pub(crate) struct Catalog {
    pub(crate) sources: Vec<Source>,
    pub(crate) objects: Vec<Object>,
    pub(crate) frames: Vec<Frame>,
    texts: Vec<Box<str>>,
    /// How many VMs have asked for each name.
    namesakes: HashMap<String, u32>,
}

impl Catalog {
    /// Takes in a source, an object, a text or a frame.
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
            _ => {}
        }
    }

    pub(crate) fn add_text(&mut self, text: &str) -> u32 {
        self.texts.push(shown(text).into());
        (self.texts.len() - 1) as u32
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
