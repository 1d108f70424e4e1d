//! Finds the files that belong to an object.

use std::cell::OnceCell;
use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use super::binary::{Binary, Identity};
use super::hex;
use crate::recording::Object;
use crate::{Layer, inert};

const SYSTEM_DEBUG: &str = "/usr/lib/debug";
const MOST_ENTRIES: usize = 100_000;
const MOST_MISSES: usize = 4096;

/// The folder of symbols cannot be read.
#[derive(Debug, thiserror::Error)]
#[error("cannot read the symbols folder {}; --symbols takes a folder that holds unstripped programs, debug files or a vmlinux", .folder.display())]
pub struct Error {
    folder: PathBuf,
    source: io::Error,
}

/// Binaries by ID, each read once.
pub struct Store {
    folder: Option<Folder>,
    found: HashMap<Vec<u8>, Arc<Binary>>,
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
            found: HashMap::new(),
            misses: HashSet::new(),
            wanted: HashSet::new(),
            suspects: BTreeMap::new(),
        })
    }

    /// Looks for this very build of `object`: at `places`, in the folder, and among the system's
    /// debug files. A stripped binary and its debug file come back as one.
    pub fn find(&mut self, object: &Object, places: &[PathBuf]) -> Option<Arc<Binary>> {
        if let Some(binary) = self.found.get(&object.id) {
            return Some(binary.clone());
        }
        let search = (object.clone(), places.to_vec());
        if object.id.is_empty() || self.misses.contains(&search) {
            return None;
        }
        self.expect(object);
        let Some(binary) = self.search(object, places).map(Arc::new) else {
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

    fn search(&self, object: &Object, places: &[PathBuf]) -> Option<Binary> {
        let mut search = Search {
            id: object.id.clone(),
            tried: HashSet::new(),
            best: None,
        };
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
        search.visit(by_build_id(Path::new(SYSTEM_DEBUG), &search.id));
        search.best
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

/// Where GDB's convention puts the files of a build.
fn by_build_id(root: &Path, id: &[u8]) -> [PathBuf; 2] {
    let (first, rest) = id.split_at(1);
    ["", ".debug"]
        .map(|suffix| root.join(format!(".build-id/{}/{}{suffix}", hex(first), hex(rest))))
}

/// Gathers the files of one build until it has both symbols and unwind sections.
struct Search {
    id: Vec<u8>,
    tried: HashSet<PathBuf>,
    best: Option<Binary>,
}

impl Search {
    fn is_over(&self) -> bool {
        self.best.as_ref().is_some_and(Binary::is_complete)
    }

    fn visit(&mut self, paths: impl IntoIterator<Item = PathBuf>) {
        for path in paths {
            if self.is_over()
                || self.tried.contains(&path)
                || !Identity::of(&path).is_some_and(|file| file.is(&self.id))
            {
                continue;
            }
            // Checked again, as the file may have been replaced meanwhile.
            let Some(binary) = Binary::open(&path).filter(|file| file.identity().is(&self.id))
            else {
                continue;
            };
            self.tried.insert(path);
            self.id = binary.id().into();
            match &mut self.best {
                Some(best) => best.absorb(binary),
                None => self.best = Some(binary),
            }
        }
    }
}

struct Folder {
    path: PathBuf,
    files: OnceCell<Vec<(PathBuf, Identity)>>,
}

impl Folder {
    fn new(path: &Path) -> Result<Self, Error> {
        match fs::read_dir(path) {
            Ok(_) => Ok(Self {
                path: path.into(),
                files: OnceCell::new(),
            }),
            Err(source) => Err(Error {
                folder: path.into(),
                source,
            }),
        }
    }

    /// Where the object would be if this were a copy of its root. A guest's `..` leads nowhere.
    fn as_root(&self, object: &Object) -> PathBuf {
        let parts = Path::new(&object.path).components();
        let names = parts.filter(|part| matches!(part, Component::Normal(_)));
        self.path.components().chain(names).collect()
    }

    fn files_of(&self, id: &[u8]) -> Vec<PathBuf> {
        let files = self.files().iter().filter(|(_, file)| file.is(id));
        files.map(|(path, _)| path.clone()).collect()
    }

    fn files(&self) -> &[(PathBuf, Identity)] {
        self.files.get_or_init(|| self.walk())
    }

    /// Every ELF file, shallowest first. Links to folders are not followed, so there are no loops.
    fn walk(&self) -> Vec<(PathBuf, Identity)> {
        let mut files = Vec::new();
        let mut folders = VecDeque::from([self.path.clone()]);
        let mut entries = 0;
        while let Some(folder) = folders.pop_front() {
            for entry in fs::read_dir(folder)
                .into_iter()
                .flatten()
                .map_while(Result::ok)
            {
                entries += 1;
                if entries > MOST_ENTRIES {
                    log::warn!(
                        "searched only the first {MOST_ENTRIES} files of {}; give --symbols a smaller folder",
                        self.path.display()
                    );
                    return files;
                }
                let path = entry.path();
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    folders.push_back(path);
                } else if let Some(identity) = Identity::of(&path) {
                    files.push((path, identity));
                }
            }
        }
        files
    }
}
