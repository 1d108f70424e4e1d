//! Completes a profile's frames: their names, their lines, and the functions inlined into them.

use std::collections::HashMap;

use super::Profile;
use crate::recording::wire::{DEEPEST_STACK, Position};
use crate::symbols::Store;

impl Profile {
    /// Gives names and lines to the frames that lack them. Every guest object is looked up, so that
    /// [`Store::mismatches`] tells of files from the wrong build.
    pub fn symbolize(&mut self, store: &mut Store) {
        let used = self.frames_by_object();
        let catalog = &mut self.catalog;
        let mut texts = HashMap::new();
        for (object, frames) in used.into_iter().enumerate() {
            let object = catalog.objects[object].clone();
            let has_lines = |&frame: &usize| catalog.places[frame].file.is_some();
            let needs_lines = !frames.is_empty() && !frames.iter().any(has_lines);
            let is_complete =
                !needs_lines && (frames.iter()).all(|&frame| catalog.frames[frame].name.is_some());
            if is_complete && !(object.layer.is_guest() && store.has_folder()) {
                store.expect(&object);
                continue;
            }
            let Some(binary) = store.find(&object, object.own_path().as_slice()) else {
                continue;
            };
            for frame in frames {
                let (address, name) = (catalog.frames[frame].address, catalog.frames[frame].name);
                let mut text = |text: String| {
                    *(texts.entry(text)).or_insert_with_key(|text| catalog.add_text(text))
                };
                let name = name.or_else(|| binary.name(address).map(&mut text));
                let lines = needs_lines.then(|| binary.lines(address));
                let positions = Vec::from_iter(lines.into_iter().flatten().map(|line| Position {
                    function: line.function.map(&mut text),
                    file: line.file.map(&mut text),
                    line: line.number,
                }));
                catalog.frames[frame].name = name;
                if !positions.is_empty() {
                    catalog.positions.insert(frame as u32, positions);
                }
            }
            self.notes.extend(binary.lack(&object));
        }
        self.expand_inlined();
    }

    /// Finds this machine's copies of the programs and libraries, for `perf.data` to point to.
    pub fn locate_files(&mut self, store: &Store) {
        let used = self.frames_by_object();
        let objects = (0..).zip(&self.catalog.objects).zip(used);
        let found = objects
            .filter(|(_, frames)| !frames.is_empty())
            .filter_map(|((number, object), _)| Some((number, store.find_code(object)?)));
        self.files = found.collect();
    }

    /// Whether any frame's place in the source is known.
    pub fn has_lines(&self) -> bool {
        self.catalog.places.iter().any(|place| place.file.is_some())
    }

    /// The recorded frames that the samples have.
    fn frames_by_object(&self) -> Vec<Vec<usize>> {
        let catalog = &self.catalog;
        let mut is_used = vec![false; catalog.frames.len()];
        for (site, _) in &self.counts {
            for &frame in self.stack(site.stack) {
                is_used[frame as usize] = true;
            }
        }
        let mut by_object = vec![Vec::new(); catalog.objects.len()];
        for (number, frame) in catalog.frames.iter().enumerate() {
            if is_used[number] && !catalog.places[number].is_inlined {
                by_object[frame.object as usize].push(number);
            }
        }
        by_object
    }

    /// Puts the inlined functions that have become known into the stacks. It works in place, from
    /// the end, since the stacks are most of a profile's memory.
    pub(super) fn expand_inlined(&mut self) {
        let added = self.catalog.add_inlined();
        if added.is_empty() {
            return;
        }
        let mut inlined = vec![0..0; self.catalog.frames.len()];
        for (frame, frames) in added {
            inlined[frame as usize] = frames;
        }
        let growths = Vec::from_iter((0..self.ends.len() as u32).map(|stack| {
            let stack = self.stack(stack);
            let growth: usize = stack
                .iter()
                .map(|&frame| inlined[frame as usize].len())
                .sum();
            if stack.len() + growth <= DEEPEST_STACK {
                growth
            } else {
                0
            }
        }));
        let mut to = self.frames.len() + growths.iter().sum::<usize>();
        self.frames.reserve_exact(to - self.frames.len());
        self.frames.resize(to, 0);
        for (stack, growth) in growths.into_iter().enumerate().rev() {
            let start = stack.checked_sub(1).map_or(0, |before| self.ends[before]);
            for from in (start..std::mem::replace(&mut self.ends[stack], to)).rev() {
                let frame = self.frames[from];
                let within = inlined[frame as usize].clone().filter(|_| growth > 0);
                for frame in within.rev().chain([frame]) {
                    to -= 1;
                    self.frames[to] = frame;
                }
            }
        }
    }

    /// Charges inlined functions to the functions that they are in. Call it after [`Self::symbolize`].
    pub fn hide_inlined(&mut self) {
        let (mut from, mut to) = (0, 0);
        for end in &mut self.ends {
            for index in std::mem::replace(&mut from, *end)..*end {
                let frame = self.frames[index];
                self.frames[to] = frame;
                to += usize::from(!self.catalog.places[frame as usize].is_inlined);
            }
            *end = to;
        }
        self.frames.truncate(to);
        self.catalog.inlined.clear();
    }
}
