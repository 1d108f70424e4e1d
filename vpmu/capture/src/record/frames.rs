//! Turns a user stack into named frames, with the files that its process has mapped.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use vpmu_guest::{Mapping, Stack};
use vpmu_profile::Layer;
use vpmu_profile::recording::{FrameId, Object, ObjectId};
use vpmu_profile::symbols::{Binary, Store};

use super::unwind::{Cache, Cursor, Rules};
use super::{Out, UNKNOWN};

const DEEPEST: usize = 255;
/// The outermost frame of a stack that goes on beyond what was copied, or beyond [`DEEPEST`].
const TRUNCATED: &str = "[truncated]";

/// A file that some process has mapped.
struct Loaded {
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
    /// Where the host may have the file that it calls by this path.
    pub(super) places: &'a dyn Fn(&str) -> Vec<PathBuf>,
}

pub(super) struct Framer {
    pub(super) store: Store,
    loaded: HashMap<ObjectId, Rc<Loaded>>,
    cache: Cache,
}

impl Framer {
    pub(super) fn new(store: Store) -> Self {
        Self {
            store,
            loaded: HashMap::new(),
            cache: Cache::new(),
        }
    }

    /// Appends the stack's frames, innermost first.
    pub(super) fn add_frames(
        &mut self,
        out: &mut Out,
        owner: &Owner,
        stack: &Stack,
        frames: &mut Vec<FrameId>,
    ) {
        let mut cursor = Cursor::new(stack);
        for depth in 0..=DEEPEST {
            let address = cursor.address();
            let Some((mapping, file)) = owner.space.and_then(|space| space.find(address)) else {
                // Further out, an address that is not code means that the walk has gone astray.
                frames.extend((depth == 0).then(|| marker(out, owner.layer, None)));
                break;
            };
            if depth == DEEPEST {
                return frames.push(marker(out, owner.layer, Some(TRUNCATED)));
            }
            let file = file.get_or_init(|| self.load(out, owner, mapping));
            let offset = address.wrapping_sub(mapping.base);
            frames.push(*file.frames.borrow_mut().entry(offset).or_insert_with(|| {
                let name = file.binary.as_ref().and_then(|binary| binary.name(offset));
                out.frame(file.object, offset, name.as_deref())
            }));
            if (cursor.step(file.rules.as_ref(), mapping.base, &mut self.cache)).is_none() {
                break;
            }
        }
        if cursor.left_the_copy() {
            frames.push(marker(out, owner.layer, Some(TRUNCATED)));
        }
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
                true => self
                    .store
                    .find(&description, &(owner.places)(&mapping.path)),
                false => Binary::from_bytes(&mapping.image).map(Arc::new),
            };
            Rc::new(Loaded {
                object,
                rules: binary.as_deref().and_then(Rules::of),
                frames: RefCell::default(),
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
