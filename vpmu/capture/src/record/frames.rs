//! Turns a user stack into named frames, with the files that its process has mapped.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use vpmu_guest::Mapping;
use vpmu_profile::Layer;
use vpmu_profile::recording::{FrameId, Object, ObjectId};
use vpmu_profile::symbols::{Binary, Contents, Store};

use super::cfi::Rules;
use super::unwind::{Cursor, Tables};
use super::{Out, UNKNOWN};

const DEEPEST: usize = 255;
/// The outermost frame of a stack that goes on beyond what was copied, or beyond [`DEEPEST`].
const TRUNCATED: &str = "[truncated]";

/// A file that some process has mapped.
struct Loaded {
    description: Object,
    object: ObjectId,
    binary: Option<Arc<Binary>>,
    rules: Option<Rules>,
    /// Demangling is slow.
    frames: RefCell<HashMap<u64, FrameId>>,
}

/// A process's mappings, with those of their files that samples have needed.
pub(super) struct Space {
    pub(super) mappings: Arc<[Mapping]>,
    files: Vec<OnceCell<Rc<Loaded>>>,
}

impl Space {
    pub(super) fn new(mappings: Arc<[Mapping]>) -> Self {
        let files = vec![OnceCell::new(); mappings.len()];
        Self { mappings, files }
    }

    fn find(&self, address: u64) -> Option<(&Mapping, &OnceCell<Rc<Loaded>>)> {
        let index = (self
            .mappings
            .partition_point(|mapping| mapping.start <= address))
        .checked_sub(1)?;
        (address < self.mappings[index].end).then(|| (&self.mappings[index], &self.files[index]))
    }
}

/// Whose stack it is.
pub(super) struct Owner<'a> {
    pub(super) layer: Layer,
    /// `None` if its mappings are unknown.
    pub(super) space: Option<&'a Space>,
    pub(super) code: &'a dyn Code,
}

/// Where to learn about one process's code.
pub(super) trait Code {
    /// Where the host may have the file that the process calls by this path.
    fn places(&self, path: &str) -> Vec<PathBuf>;

    /// What else there is of the file at `path`, which is a mapping's or its debug file's.
    fn open(&self, _mapping: &Mapping, _path: &str) -> Vec<Box<dyn Contents>> {
        Vec::new()
    }

    /// The name of code that was made at run time.
    fn generated(&self, _address: u64) -> Option<String> {
        None
    }
}

pub(super) struct Framer {
    pub(super) store: Store,
    loaded: HashMap<ObjectId, Rc<Loaded>>,
    /// For the user, who has yet to get them.
    pub(super) notes: Vec<String>,
}

impl Framer {
    pub(super) fn new(store: Store) -> Self {
        Self {
            store,
            loaded: HashMap::new(),
            notes: Vec::new(),
        }
    }

    /// Appends the stack's frames, innermost first.
    pub(super) fn add_frames(
        &mut self,
        out: &mut Out,
        owner: &Owner,
        mut cursor: Cursor,
        frames: &mut Vec<FrameId>,
    ) {
        let find = |address| owner.space?.find(address);
        for depth in 0..=DEEPEST {
            let address = cursor.address();
            let Some((mapping, file)) = find(address) else {
                // Further out, an address that is not code means that the walk has gone astray.
                frames.extend((depth == 0).then(|| marker(out, owner.layer, None)));
                break;
            };
            if depth == DEEPEST {
                return frames.push(marker(out, owner.layer, Some(TRUNCATED)));
            }
            let file = file.get_or_init(|| self.load(out, owner, mapping));
            let offset = address.wrapping_sub(mapping.base);
            frames.push(match mapping.id.is_empty() {
                // The same address may have other code by the next sample.
                true => out.frame(
                    file.object,
                    offset,
                    owner.code.generated(address).as_deref(),
                ),
                false => self.frame(out, file, offset),
            });
            let tables = Tables {
                binary: file.binary.as_deref(),
                rules: file.rules.as_ref(),
                base: mapping.base,
            };
            if cursor
                .step(tables, |address| find(address).is_some())
                .is_none()
            {
                break;
            }
        }
        if cursor.left_the_copy() {
            frames.push(marker(out, owner.layer, Some(TRUNCATED)));
        }
    }

    fn frame(&mut self, out: &mut Out, file: &Loaded, offset: u64) -> FrameId {
        *file.frames.borrow_mut().entry(offset).or_insert_with(|| {
            let Some(binary) = &file.binary else {
                return out.frame(file.object, offset, None);
            };
            let frame = out.frame(file.object, offset, binary.name(offset).as_deref());
            out.lines(frame, &binary.lines(offset));
            self.notes.extend(binary.lack(&file.description));
            frame
        })
    }

    fn load(&mut self, out: &mut Out, owner: &Owner, mapping: &Mapping) -> Rc<Loaded> {
        let description = Object {
            layer: owner.layer,
            path: mapping.path.clone(),
            id: mapping.id.clone(),
        };
        let object = out.object(&description);
        let load = || {
            let binary = match mapping.image.is_empty() {
                true => {
                    let places = owner.code.places(&mapping.path);
                    (self.store).find_in_guest(&description, &places, &|path| {
                        owner.code.open(mapping, path)
                    })
                }
                false => Binary::from_bytes(&mapping.image).map(Arc::new),
            };
            Rc::new(Loaded {
                object,
                rules: binary.as_deref().and_then(Rules::of),
                frames: RefCell::default(),
                description,
                binary,
            })
        };
        self.loaded.entry(object).or_insert_with(load).clone()
    }
}

/// A frame that is in no known file.
pub(super) fn marker(out: &mut Out, layer: Layer, name: Option<&str>) -> FrameId {
    let object = out.object(&Object {
        layer,
        path: UNKNOWN.into(),
        id: Vec::new(),
    });
    out.frame(object, 0, name)
}
