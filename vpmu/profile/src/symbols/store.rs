//! Finds the files that belong to an object.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::binary::{Binary, Depth, Identity};
use super::folder::{Error, Folder};
use super::search::{Contents, SYSTEM_DEBUG, Search, by_build_id};
use super::{hex, image};
use crate::recording::Object;
use crate::{Layer, inert};

const MOST_MISSES: usize = 4096;
/// Once so many bytes of debug information are in memory, no more is read.
const MOST_DWARF: usize = 1 << 30;

/// Opens each file that a guest has under a path.
type GuestFiles<'a> = &'a dyn Fn(&str) -> Vec<Box<dyn Contents>>;
/// Fetches the debug file of a build.
type Server = Box<dyn FnMut(&[u8]) -> Option<PathBuf> + Send>;

/// A program or library on this machine.
pub(crate) struct CodeFile {
    pub(crate) path: String,
    pub(crate) binary: Binary,
}

/// Whose source lines to read. That takes far longer than their names do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinesOf {
    /// Nobody's.
    Nothing,
    /// All but those in the system's debug files, which will still be there later.
    OwnFiles,
    /// All that can be found.
    Everything,
}

/// Binaries by ID, each read once.
pub struct Store {
    folder: Option<Folder>,
    server: Option<Server>,
    lines: LinesOf,
    found: HashMap<Vec<u8>, Arc<Binary>>,
    dwarf_bytes: usize,
    /// Searches that failed. The same build may yet turn up in other places.
    misses: HashSet<(Object, Vec<PathBuf>)>,
    /// The IDs of all objects asked about.
    wanted: HashSet<Vec<u8>>,
    /// Files that have the name of an object whose symbols were not found.
    suspects: BTreeMap<PathBuf, (Identity, Vec<Object>)>,
}

impl Store {
    /// `folder` is the user's, from `--symbols`.
    pub fn new(folder: Option<&Path>) -> Result<Self, Error> {
        Ok(Self {
            folder: folder.map(Folder::new).transpose()?,
            server: None,
            lines: LinesOf::Everything,
            found: HashMap::new(),
            dwarf_bytes: 0,
            misses: HashSet::new(),
            wanted: HashSet::new(),
            suspects: BTreeMap::new(),
        })
    }

    /// Adds a last resort for programs and libraries: `fetch` takes a build ID, and gives the path
    /// of its debug file.
    pub fn set_server(&mut self, fetch: impl FnMut(&[u8]) -> Option<PathBuf> + Send + 'static) {
        self.server = Some(Box::new(fetch));
    }

    /// Limits the lines that it reads from now on.
    pub fn set_lines(&mut self, lines: LinesOf) {
        self.lines = lines;
    }

    pub(crate) fn has_folder(&self) -> bool {
        self.folder.is_some()
    }

    /// Looks for this very build of `object`: at `places`, in the folder, and among the system's
    /// debug files. A stripped binary and its debug file come back as one.
    pub fn find(&mut self, object: &Object, places: &[PathBuf]) -> Option<Arc<Binary>> {
        self.find_in_guest(object, places, &|_| Vec::new())
    }

    /// The same, but if the host has no copy it asks `guest` for the files that have a path there.
    pub fn find_in_guest(
        &mut self,
        object: &Object,
        places: &[PathBuf],
        guest: GuestFiles,
    ) -> Option<Arc<Binary>> {
        if let Some(binary) = self.found.get(&object.id) {
            return Some(binary.clone());
        }
        let search = (object.clone(), places.to_vec());
        if object.id.is_empty() || self.misses.contains(&search) {
            return None;
        }
        self.expect(object);
        let Some(binary) = self.search(object, places, guest).map(Arc::new) else {
            self.suspect_namesakes(object);
            if self.misses.len() == MOST_MISSES {
                self.misses.clear();
            }
            self.misses.insert(search);
            return None;
        };
        self.found.insert(object.id.clone(), binary.clone());
        if self.lacks_names(object) {
            self.suspect_namesakes(object);
        }
        Some(binary)
    }

    /// Whether a file in the folder could have helped. The folder is not meant for the host's
    /// stripped libraries.
    fn lacks_names(&self, object: &Object) -> bool {
        (self.found.get(&object.id))
            .is_none_or(|binary| object.layer.is_guest() && !binary.has_full_symbols())
    }

    /// Says that a file of this build has a right to be in the folder.
    pub(crate) fn expect(&mut self, object: &Object) {
        if self.folder.is_some() {
            self.wanted.insert(object.id.clone());
        }
    }

    fn search(&mut self, object: &Object, places: &[PathBuf], guest: GuestFiles) -> Option<Binary> {
        let has_room = self.dwarf_bytes < MOST_DWARF && self.lines != LinesOf::Nothing;
        let depth = if has_room {
            Depth::Everything
        } else {
            Depth::AllButDwarf
        };
        let mut search = Search::new(&object.id, depth);
        search.visit(places.iter().cloned());
        if let Some(folder) = &self.folder {
            search.visit(by_build_id(&folder.path, &search.id));
            search.visit([folder.as_root(object), folder.path.join(object.name())]);
            search.visit(by_build_id(&folder.path.join("usr/lib/debug"), &search.id));
            if !search.is_over() {
                search.visit(folder.files_of(&search.id));
                // A file found by its digest has just told us its build ID.
                search.visit(folder.files_of(&search.id));
            }
        }
        let [file, debug_file] = by_build_id(Path::new(SYSTEM_DEBUG), &search.id);
        if self.lines == LinesOf::OwnFiles {
            search.depth = Depth::AllButDwarf;
        }
        search.visit([file, debug_file.clone()]);
        search.depth = depth;
        if !search.best.as_ref().is_some_and(Binary::has_unwind_tables) {
            search.visit_contents(guest(&object.path));
            if search.lacks_dwarf() {
                search.visit_contents(guest(&debug_file.to_string_lossy()));
            }
        }
        let mut server = self
            .server
            .as_mut()
            .filter(|_| has_room && object.is_in_user_mode());
        let mut fetch = |id: &[u8]| server.as_mut()?(id);
        if search.lacks_dwarf() {
            search.visit(fetch(&search.id));
        }

        let mut binary = search.best?;
        if let Some(dwarf) = &mut binary.dwarf {
            if let Some((path, id)) = dwarf.link.clone() {
                let mut paths = vec![search.debug_folder.join(&path)];
                paths.extend(by_build_id(Path::new(SYSTEM_DEBUG), &id));
                let within = path.strip_prefix("/").ok().zip(self.folder.as_ref());
                paths.extend(within.map(|(path, folder)| folder.path.join(path)));
                (paths.iter().find_map(|path| dwarf.follow_link(path)))
                    .or_else(|| dwarf.follow_link(&fetch(&id)?));
            }
            self.dwarf_bytes += dwarf.size();
        }
        Some(binary)
    }

    /// The file that has the object's code.
    pub(crate) fn find_code(&self, object: &Object) -> Option<CodeFile> {
        let in_folder = self
            .folder
            .iter()
            .flat_map(|folder| folder.files_of(&object.id));
        let own = object.own_path().filter(|_| object.is_in_user_mode())?;
        [own].into_iter().chain(in_folder).find_map(|path| {
            Identity::of(&path).filter(|file| file.is(&object.id))?;
            let binary = Binary::read(&image::open(&path)?, Depth::AllButDwarf)?;
            let path = path
                .canonicalize()
                .ok()?
                .into_os_string()
                .into_string()
                .ok()?;
            let is_usable = binary.has_unwind_tables() && !path.contains(char::is_control);
            is_usable.then_some(CodeFile { path, binary })
        })
    }

    fn suspect_namesakes(&mut self, object: &Object) {
        // A vmlinux is taken to be meant for a guest.
        let Some(folder) = self
            .folder
            .as_ref()
            .filter(|_| object.layer != Layer::HostKernel)
        else {
            return;
        };
        for (path, identity) in folder
            .files()
            .iter()
            .filter(|(path, _)| has_name_of(path, object))
        {
            let entry = self.suspects.entry(path.clone());
            let (_, objects) = entry.or_insert_with(|| (identity.clone(), Vec::new()));
            if !objects.contains(object) {
                objects.push(object.clone());
            }
        }
    }

    /// An inert message for each file in the folder that has an object's name but is another build,
    /// unless the right build's symbols were found too or the file is right for another object.
    pub fn mismatches(&self) -> Vec<String> {
        let message = |(path, (file, objects)): (&PathBuf, &(Identity, Vec<Object>))| {
            if self.wanted.contains(&file.id) || self.wanted.contains(&file.digest) {
                return None;
            }
            let object = objects.iter().find(|object| self.lacks_names(object))?;
            let owner = if object.layer.is_guest() {
                "guest"
            } else {
                "host"
            };
            let what = if object.is_kernel_image() {
                "kernel"
            } else {
                &object.path
            };
            Some(inert(&format!(
                "{} is build {}, but the {owner}'s {what} is build {}, so its symbols were not used; \
                 give --symbols the file of the build that ran",
                path.display(),
                hex(&file.id),
                hex(&object.id),
            )))
        };
        self.suspects.iter().filter_map(message).collect()
    }
}

fn has_name_of(path: &Path, object: &Object) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    if object.is_kernel_image() {
        name.starts_with("vmlinux")
    } else {
        name == object.name() || name.strip_suffix(".debug") == Some(object.name())
    }
}
