//! Gathers the files of one build, until it has symbols, unwind tables and debug information.

use std::collections::HashSet;
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};

use object::ReadCache;

use super::binary::{Binary, Depth, Identity};
use super::{hex, image};

pub(super) const SYSTEM_DEBUG: &str = "/usr/lib/debug";
/// For a debug file that has to be matched by its checksum.
const LARGEST_SUMMED: u64 = 1 << 30;

/// A file that the host cannot open by a path. Parts of it may be unreadable.
pub trait Contents: Read + Seek {}

impl<T: Read + Seek> Contents for T {}

/// Where GDB's convention puts the files of a build.
pub(super) fn by_build_id(root: &Path, id: &[u8]) -> [PathBuf; 2] {
    let (first, rest) = id.split_at(1);
    ["", ".debug"]
        .map(|suffix| root.join(format!(".build-id/{}/{}{suffix}", hex(first), hex(rest))))
}

pub(super) struct Search {
    pub(super) id: Vec<u8>,
    pub(super) best: Option<Binary>,
    /// The folder of the file that the debug information came from.
    pub(super) debug_folder: PathBuf,
    pub(super) depth: Depth,
    tried: HashSet<PathBuf>,
}

impl Search {
    pub(super) fn new(id: &[u8], depth: Depth) -> Self {
        Self {
            id: id.into(),
            best: None,
            debug_folder: PathBuf::new(),
            tried: HashSet::new(),
            depth,
        }
    }

    pub(super) fn is_over(&self) -> bool {
        self.best.as_ref().is_some_and(Binary::is_complete)
    }

    pub(super) fn lacks_dwarf(&self) -> bool {
        self.best.as_ref().is_none_or(|best| best.dwarf.is_none())
    }

    pub(super) fn visit(&mut self, paths: impl IntoIterator<Item = PathBuf>) {
        for path in paths {
            if self.is_over()
                || self.tried.contains(&path)
                || !Identity::of(&path).is_some_and(|file| file.is(&self.id))
            {
                continue;
            }
            // Checked again, as the file may have been replaced meanwhile.
            let Some(mut binary) = self.open(&path).filter(|it| it.identity().is(&self.id)) else {
                continue;
            };
            self.id = binary.id().into();
            let link = binary.debug_link.take();
            self.add(binary, &path);
            if let Some(link) = link {
                self.follow_debug_link(&path, link);
            }
            self.tried.insert(path);
        }
    }

    pub(super) fn visit_contents(&mut self, files: Vec<Box<dyn Contents>>) {
        for file in files.into_iter().map(ReadCache::new) {
            let is_it = |binary: Binary| binary.identity().is(&self.id);
            if !self.is_over()
                && Binary::read(&file, Depth::Identity).is_some_and(is_it)
                && let Some(binary) = Binary::read(&file, self.depth)
            {
                self.add(binary, Path::new(""));
            }
        }
    }

    fn open(&self, path: &Path) -> Option<Binary> {
        let depth = if self.lacks_dwarf() {
            self.depth
        } else {
            Depth::AllButDwarf
        };
        Binary::read(&image::open(path)?, depth)
    }

    fn add(&mut self, binary: Binary, path: &Path) {
        if self.lacks_dwarf() && binary.dwarf.is_some() {
            let path = path.canonicalize().unwrap_or_default();
            self.debug_folder = path.parent().unwrap_or(&path).into();
        }
        match &mut self.best {
            Some(best) => best.absorb(binary),
            None => self.best = Some(binary),
        }
    }

    /// Looks where GDB does. Without a build ID only the checksum tells that a file is the right one.
    fn follow_debug_link(&mut self, from: &Path, (name, sum): (String, u32)) {
        let from = from.canonicalize().unwrap_or_default();
        let Some(folder) = from.parent() else { return };
        let system = Path::new(SYSTEM_DEBUG).join(folder.strip_prefix("/").unwrap_or(folder));
        for path in [folder.into(), folder.join(".debug"), system].map(|it| it.join(&name)) {
            let is_it = |file: Identity| match file.id == file.digest {
                true => checksum(&path) == Some(sum),
                false => file.is(&self.id),
            };
            if !self.is_over()
                && path != from
                && Identity::of(&path).is_some_and(is_it)
                && let Some(binary) = self.open(&path)
            {
                self.add(binary, &path);
            }
        }
    }
}

fn checksum(path: &Path) -> Option<u32> {
    let mut file = flate2::CrcReader::new(image::open(path)?.into_inner().take(LARGEST_SUMMED));
    io::copy(&mut file, &mut io::sink()).ok()?;
    Some(file.crc().sum())
}
