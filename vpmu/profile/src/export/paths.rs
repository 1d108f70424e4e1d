//! The view that all exporters share: each sample as a path of labels, from its VM to its leaf.
//!
//! No tree is ever built, since a million distinct stacks would make one of gigabytes. An exporter
//! that wants one [splits](split) the paths a level at a time instead.

use std::borrow::Cow;
use std::ops::Range;

use foldhash::{HashMap, HashMapExt};
use indexmap::IndexSet;

use crate::catalog::UNKNOWN;
use crate::recording::Object;
use crate::recording::wire::Site;
use crate::{Layer, Profile, State, inert};

/// The depths of the labels that come before a path's frames. The last needs [`View::threads`](crate::View).
pub(super) const VM: usize = 0;
pub(super) const STATE: usize = 1;
pub(super) const PROCESS: usize = 2;
pub(super) const THREAD: usize = 3;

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
    Thread,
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
    pub(super) frames: &'a [u32],
    start: [u32; THREAD + 1],
    head: u8,
    /// A label that stands among the frames, and how many come before it.
    insert: Option<Insert>,
    /// What [`split`] last sorted by.
    key: u32,
}

/// Packed, since there may be a million paths.
#[derive(Clone, Copy)]
#[repr(Rust, packed)]
struct Insert {
    before: u16,
    label: u32,
}

impl Path<'_> {
    /// The depths of its frames.
    pub(super) fn depths(&self) -> Range<usize> {
        self.head.into()..self.len()
    }

    pub(super) fn len(&self) -> usize {
        usize::from(self.head) + self.frames.len() + usize::from(self.insert.is_some())
    }

    /// The depth of its `[exit:REASON]`.
    pub(super) fn exit_depth(&self) -> Option<usize> {
        (self.site.exit.and(self.insert)).map(|it| self.depths().start + usize::from(it.before))
    }

    /// The frame at `depth`, or else the label that stands there.
    #[inline]
    pub(super) fn frame(&self, depth: usize) -> Result<u32, u32> {
        let Some(index) = depth.checked_sub(self.head.into()) else {
            return Err(self.start[depth]);
        };
        match self.insert.map(|it| (usize::from(it.before), it.label)) {
            Some((before, label)) if index == before => Err(label),
            Some((before, _)) if index > before => Ok(self.frames[index - 1]),
            _ => Ok(self.frames[index]),
        }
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
        let frames = catalog.frames.iter().zip(&catalog.places);
        let of_frame = Vec::from_iter(frames.map(|(frame, place)| {
            let kind = Kind::Function(frame.object);
            let line = (place.file.filter(|_| profile.view.lines)).map(|file| (file, place.line));
            *known.entry((kind, frame.name, line)).or_insert_with(|| {
                let function = catalog.function(frame);
                let at_line = line.map(|(file, line)| {
                    let file = catalog.text(file).rsplit('/').next().unwrap_or_default();
                    format!("{function} ({file}:{line})").into()
                });
                add(at_line.unwrap_or(function), kind)
            })
        }));
        let is_guests = Vec::from_iter(
            (catalog.frames.iter())
                .map(|frame| catalog.objects[frame.object as usize].layer.is_guest()),
        );
        let states = State::ALL.map(|state| match profile.is_off_cpu {
            true => add("off-cpu".into(), Kind::State),
            false => add(state.name().into(), Kind::State),
        });
        let (mut exits, mut starts) = (HashMap::new(), HashMap::new());
        let nothing = add(UNKNOWN.into(), Kind::Nothing);

        let paths = Vec::from_iter(profile.counts.iter().map(|(site, samples)| {
            let frames = profile.stack(site.stack);
            let insert = match site.exit {
                Some(exit) => {
                    let guests = frames
                        .iter()
                        .take_while(|&&frame| is_guests[frame as usize]);
                    let label = *exits.entry(exit).or_insert_with(|| {
                        add(format!("[exit:{}]", catalog.text(exit)).into(), Kind::Exit)
                    });
                    Some((guests.count() as u16, label))
                }
                None => frames.is_empty().then_some((0, nothing)),
            };
            let owner = Site {
                stack: 0,
                exit: None,
                vcpu: None,
                ..*site
            };
            let start = *starts.entry(owner).or_insert_with(|| {
                let thread = format!("{} ({})", catalog.thread(site), site.tid);
                [
                    add(catalog.vm(site.source, site.state).into(), Kind::Vm),
                    states[site.state as usize],
                    add(
                        catalog.process(site.comm, site.state, site.is_host),
                        Kind::Process,
                    ),
                    add(thread.into(), Kind::Thread),
                ]
            });
            Path {
                site,
                samples: *samples,
                frames,
                start,
                head: (THREAD + usize::from(profile.view.threads)) as u8,
                insert: insert.map(|(before, label)| Insert { before, label }),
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
    #[inline]
    pub(super) fn at(&self, path: &Path, depth: usize) -> usize {
        path.frame(depth)
            .map_or_else(|label| label, |frame| self.of_frame[frame as usize]) as usize
    }

    /// The numbers of its VM, state, process and thread, whatever the view.
    pub(super) fn owner(&self, path: &Path) -> [usize; THREAD + 1] {
        path.start.map(|label| label as usize)
    }

    /// Its VM, process and thread.
    pub(super) fn thread(&self, path: &Path) -> [&str; 3] {
        [VM, PROCESS, THREAD].map(|depth| &*self.get(self.owner(path)[depth]).text)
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

    /// The state that a label has the colour of, on a path in this state.
    pub(super) fn colour(&self, label: &Label, state: State) -> State {
        match self.object(label).map(|object| object.layer) {
            Some(Layer::GuestUser) => State::GuestUser,
            Some(Layer::GuestKernel) => State::GuestKernel,
            _ => state,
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
