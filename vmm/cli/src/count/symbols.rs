//! Names the places of a tally, from the host's copies of its files.

use std::collections::HashMap;
use std::path::PathBuf;

use tallyvm_machine::{CodeObject, Place};
use vpmu_capture::Namer;

const UNKNOWN: &str = "[unknown]";

pub(super) struct Symbols<'a> {
    objects: &'a [CodeObject],
    namer: Namer,
    names: HashMap<Place, String>,
}

impl<'a> Symbols<'a> {
    /// For a guest that saw these folders of the host's.
    pub(super) fn new(objects: &'a [CodeObject], folders: Vec<PathBuf>) -> anyhow::Result<Self> {
        Ok(Self {
            namer: Namer::new(folders, None)?,
            names: HashMap::new(),
            objects,
        })
    }

    pub(super) fn path(&self, place: Place) -> &'a str {
        (self.objects.get(place.object as usize)).map_or(UNKNOWN, |object| &object.mapping.path)
    }

    /// Or else its file, in brackets.
    pub(super) fn function(&mut self, place: Place) -> String {
        let name = self.names.entry(place).or_insert_with(|| {
            let object = self.objects.get(place.object as usize);
            let name = object.and_then(|object| {
                self.namer
                    .function(std::slice::from_ref(&object.mapping), place.offset)
            });
            name.unwrap_or(UNKNOWN.into())
        });
        name.clone()
    }

    /// Whether it is in a function, and not in the PLT, say.
    pub(super) fn is_named(&mut self, place: Place) -> bool {
        !self.function(place).starts_with('[')
    }

    /// The address of the object's lowest segment, as its file has it.
    pub(super) fn link_address(&mut self, object: &CodeObject) -> Option<u64> {
        self.namer.link_address(&object.mapping)
    }
}
