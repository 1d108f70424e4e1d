//! The view that all exporters share: each sample as a path of labels, from its VM to its leaf.
//!
//! No tree is ever built, since a million distinct stacks would make one of gigabytes. An exporter
//! that wants one [splits](split) the paths a level at a time instead.

use std::borrow::Cow;
use std::collections::HashMap;

use indexmap::IndexSet;

use crate::catalog::UNKNOWN;
use crate::recording::Object;
use crate::recording::wire::Site;
use crate::{Profile, State, inert};

/// The depths of the labels that come before a path's frames.
pub(super) const VM: usize = 0;
pub(super) const STATE: usize = 1;
pub(super) const PROCESS: usize = 2;
pub(super) const FRAMES: usize = 3;

#[derive(PartialEq, Eq, Hash)]
pub(super) struct Label<'a> {
    /// Inert, and never empty.
    pub(super) text: Cow<'a, str>,
    pub(super) kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    Vm,
    State,
    Process,
    Exit,
    /// A function in this object.
    Function(u32),
    /// The leaf of a sample that has no stack.
    Nothing,
}

/// The samples of one site.
pub(super) struct Path<'a> {
    pub(super) site: &'a Site,
    pub(super) samples: u64,
    frames: &'a [u32],
    start: [u32; FRAMES],
    /// A label that stands among the frames, and how many come before it.
    insert: Option<(u16, u32)>,
    /// What [`split`] last sorted by.
    key: u32,
}

impl Path<'_> {
    pub(super) fn len(&self) -> usize {
        FRAMES + self.frames.len() + usize::from(self.insert.is_some())
    }

    /// The depth of its `[exit:REASON]`.
    pub(super) fn exit_depth(&self) -> Option<usize> {
        (self.site.exit.and(self.insert)).map(|(before, _)| FRAMES + usize::from(before))
    }
}

/// A profile's distinct labels, numbered from 0.
pub(super) struct Labels<'a> {
    profile: &'a Profile,
    all: IndexSet<Label<'a>>,
    of_frame: Vec<u32>,
}

impl<'a> Labels<'a> {
    pub(super) fn with_paths(profile: &'a Profile) -> (Self, Vec<Path<'a>>) {
        let catalog = &profile.catalog;
        let mut all = IndexSet::new();
        let mut add = |text, kind| all.insert_full(Label { text, kind }).0 as u32;

        // Many frames share a function, whose name is long and slow to hash.
        let mut known = HashMap::new();
        let of_frame = Vec::from_iter(catalog.frames.iter().map(|frame| {
            let kind = Kind::Function(frame.object);
            *(known.entry((kind, frame.name))).or_insert_with(|| add(catalog.function(frame), kind))
        }));
        let is_guests = Vec::from_iter(
            (catalog.frames.iter())
                .map(|frame| catalog.objects[frame.object as usize].layer.is_guest()),
        );
        let states = State::ALL.map(|state| add(state.name().into(), Kind::State));
        let nothing = add(UNKNOWN.into(), Kind::Nothing);

        let paths = Vec::from_iter(profile.counts.iter().map(|(site, samples)| {
            let frames = profile.stack(site.stack);
            let insert = match site.exit {
                Some(exit) => {
                    let guests = frames
                        .iter()
                        .take_while(|&&frame| is_guests[frame as usize]);
                    let label = add(format!("[exit:{}]", catalog.text(exit)).into(), Kind::Exit);
                    Some((guests.count() as u16, label))
                }
                None => frames.is_empty().then_some((0, nothing)),
            };
            let start = [
                add(catalog.vm(site.source, site.state).into(), Kind::Vm),
                states[site.state as usize],
                add(catalog.text(site.comm).into(), Kind::Process),
            ];
            Path {
                site,
                samples: *samples,
                frames,
                start,
                insert,
                key: 0,
            }
        }));
        (
            Self {
                profile,
                all,
                of_frame,
            },
            paths,
        )
    }

    pub(super) fn iter(&self) -> impl ExactSizeIterator<Item = &Label<'a>> {
        self.all.iter()
    }

    pub(super) fn get(&self, label: usize) -> &Label<'a> {
        &self.all[label]
    }

    /// The number of the label at `depth`, which must be within the path.
    pub(super) fn at(&self, path: &Path, depth: usize) -> usize {
        let label = match (depth.checked_sub(FRAMES), path.insert) {
            (None, _) => path.start[depth],
            (Some(index), Some((before, label))) if index == before.into() => label,
            (Some(index), insert) => {
                let is_shifted = insert.is_some_and(|(before, _)| index > before.into());
                self.of_frame[path.frames[index - usize::from(is_shifted)] as usize]
            }
        };
        label as usize
    }

    pub(super) fn text_at(&self, path: &Path, depth: usize) -> &str {
        &self.get(self.at(path, depth)).text
    }

    pub(super) fn object(&self, label: &Label) -> Option<&'a Object> {
        match label.kind {
            Kind::Function(object) => Some(&self.profile.catalog.objects[object as usize]),
            _ => None,
        }
    }

    /// Where a function lives, as in `guest:libc.so.6`.
    pub(super) fn home(&self, label: &Label) -> Option<String> {
        (self.object(label)).map(|object| format!("{}:{}", side(object), inert(object.name())))
    }
}

pub(super) fn side(object: &Object) -> &'static str {
    if object.layer.is_guest() {
        "guest"
    } else {
        "host"
    }
}

/// Sorts the paths by `key`, and returns the runs that agree in it.
pub(super) fn split<'s, 'a>(
    paths: &'s mut [Path<'a>],
    key: impl Fn(&Path) -> u32,
) -> impl DoubleEndedIterator<Item = &'s mut [Path<'a>]> {
    for path in &mut *paths {
        path.key = key(path);
    }
    paths.sort_unstable_by_key(|path| path.key);
    paths.chunk_by_mut(|a, b| a.key == b.key)
}

pub(super) fn samples(paths: &[Path]) -> u64 {
    paths.iter().map(|path| path.samples).sum()
}

/// A number for each value, which compares as the value does and costs less to.
pub(super) fn ranks<T: Ord>(values: &[T]) -> Vec<u32> {
    let mut order = Vec::from_iter(0..values.len());
    order.sort_unstable_by_key(|&index| &values[index]);
    let mut ranks = vec![0; values.len()];
    for (rank, equals) in (0..).zip(order.chunk_by(|&a, &b| values[a] == values[b])) {
        for &index in equals {
            ranks[index] = rank;
        }
    }
    ranks
}
