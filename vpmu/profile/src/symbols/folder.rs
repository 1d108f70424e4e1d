//! The folder that the user has named with `--symbols`.

use std::cell::OnceCell;
use std::collections::VecDeque;
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use super::binary::Identity;
use crate::recording::Object;

const MOST_ENTRIES: usize = 100_000;

/// The folder of symbols cannot be read.
#[derive(Debug, thiserror::Error)]
#[error("cannot read the symbols folder {}; --symbols takes a folder that holds unstripped programs, debug files or a vmlinux", .folder.display())]
pub struct Error {
    folder: PathBuf,
    source: io::Error,
}

pub(super) struct Folder {
    pub(super) path: PathBuf,
    files: OnceCell<Vec<(PathBuf, Identity)>>,
}

impl Folder {
    pub(super) fn new(path: &Path) -> Result<Self, Error> {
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
    pub(super) fn as_root(&self, object: &Object) -> PathBuf {
        let parts = Path::new(&object.path).components();
        let names = parts.filter(|part| matches!(part, Component::Normal(_)));
        self.path.components().chain(names).collect()
    }

    pub(super) fn files_of(&self, id: &[u8]) -> Vec<PathBuf> {
        let files = self.files().iter().filter(|(_, file)| file.is(id));
        files.map(|(path, _)| path.clone()).collect()
    }

    pub(super) fn files(&self) -> &[(PathBuf, Identity)] {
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
