//! The cache of everything that is downloaded or built.
//!
//! An entry is a folder that appears whole, by rename, and never changes. So readers take no lock,
//! and a full cache works on a read-only file system.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{env, io};

use sha2::{Digest, Sha256};

use crate::progress::Progress;

/// Why the cache is unusable.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error("there is no home folder for the cache; set XDG_CACHE_HOME")]
    NoHome,
    #[error("cannot use {0}; make room there, or set XDG_CACHE_HOME to a folder of your own")]
    Io(PathBuf, #[source] io::Error),
}

impl Error {
    pub(crate) fn at(path: &Path) -> impl Fn(io::Error) -> Self {
        |error| Self::Io(path.into(), error)
    }
}

/// A folder of entries of one kind.
#[derive(Clone, Copy)]
pub(crate) struct Shelf {
    pub(crate) name: &'static str,
    /// How many entries stay when one is added. Those used least recently go.
    pub(crate) keep: usize,
}

/// The user's cache, which any number of processes may use at once.
#[derive(Clone, Debug)]
pub struct Cache {
    root: PathBuf,
}

impl Cache {
    /// Opens `$XDG_CACHE_HOME/tallyvm`, by default under `~/.cache`, creating it if need be.
    pub fn open() -> Result<Self, Error> {
        let base = env::var_os("XDG_CACHE_HOME")
            .map(PathBuf::from)
            .filter(|base| base.is_absolute())
            .or_else(|| Some(env::home_dir()?.join(".cache")))
            .ok_or(Error::NoHome)?;
        Self::at(&base.join("tallyvm"))
    }

    /// Opens a cache in the folder `root`, creating it if need be.
    pub fn at(root: &Path) -> Result<Self, Error> {
        fs::create_dir_all(root).map_err(Error::at(root))?;
        let root = root.canonicalize().map_err(Error::at(root))?;
        Ok(Self { root })
    }

    /// The cache's folder.
    pub fn path(&self) -> &Path {
        &self.root
    }

    /// The entry `key`, if it has been built.
    pub(crate) fn find(&self, shelf: Shelf, key: &str) -> Option<PathBuf> {
        let entry = self.root.join(shelf.name).join(key);
        // The time only orders eviction, so failing to set it is harmless.
        let _ = File::open(&entry).ok()?.set_modified(SystemTime::now());
        Some(entry)
    }

    /// The entry `key`. If it is missing, `build` makes its contents in an empty folder.
    pub(crate) fn find_or_build<E: From<Error>>(
        &self,
        shelf: Shelf,
        key: &str,
        build: impl FnOnce(&Path) -> Result<(), E>,
    ) -> Result<PathBuf, E> {
        if let Some(entry) = self.find(shelf, key) {
            return Ok(entry);
        }
        let folder = self.root.join(shelf.name);
        let _lock = lock(&folder).map_err(Error::at(&folder))?;
        if let Some(entry) = self.find(shelf, key) {
            return Ok(entry);
        }

        // The lock makes this folder ours, along with whatever a killed build left in it.
        let partial = folder.join(".partial");
        let _ = fs::remove_dir_all(&partial);
        fs::create_dir(&partial).map_err(Error::at(&partial))?;
        if let Err(error) = build(&partial) {
            let _ = fs::remove_dir_all(&partial);
            return Err(error);
        }
        let entry = folder.join(key);
        fs::rename(&partial, &entry).map_err(Error::at(&entry))?;

        let others = self.entries(shelf).filter(|other| *other != entry);
        for old in others.skip(shelf.keep - 1) {
            // Renamed first, so that no half-deleted entry is ever found.
            let _ = fs::rename(old, &partial).and_then(|()| fs::remove_dir_all(&partial));
        }
        Ok(entry)
    }

    /// A shelf's entries, the most recently used first.
    pub(crate) fn entries(&self, shelf: Shelf) -> impl Iterator<Item = PathBuf> + use<> {
        let listing = fs::read_dir(self.root.join(shelf.name));
        let mut entries: Vec<_> = (listing.into_iter().flatten().flatten())
            .filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."))
            .filter_map(|entry| Some((entry.metadata().ok()?.modified().ok()?, entry.path())))
            .collect();
        entries.sort();
        entries.into_iter().rev().map(|(_, path)| path)
    }
}

fn lock(folder: &Path) -> io::Result<File> {
    fs::create_dir_all(folder)?;
    let file = File::create(folder.join(".lock"))?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::Error(error)) => return Err(error),
        Err(TryLockError::WouldBlock) => {
            let _progress = Progress::start("waiting for another tallyvm to fill the cache");
            file.lock()?;
        }
    }
    Ok(file)
}

/// A short name for an entry that depends on `parts`.
pub(crate) fn key(parts: &[&[u8]]) -> String {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update(part.len().to_le_bytes());
        hash.update(part);
    }
    let digest = hash.finalize();
    digest[..8].iter().map(|b| format!("{b:02x}")).collect()
}

/// What tells versions of a file apart without reading it. It is the same when seen from a lab.
pub(crate) fn stamp(path: &Path) -> io::Result<Vec<u8>> {
    let file = fs::metadata(path)?;
    Ok(format!("{} {}.{}", file.len(), file.mtime(), file.mtime_nsec()).into())
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};
    use std::thread;

    use super::*;

    const SHELF: Shelf = Shelf {
        name: "things",
        keep: 2,
    };

    fn fill(folder: &Path) -> Result<(), Error> {
        fs::write(folder.join("file"), "whole").map_err(Error::at(folder))
    }

    #[test]
    fn racing_users_build_once() {
        let root = tempfile::tempdir().unwrap();
        let cache = Cache::at(root.path()).unwrap();
        let builds = AtomicUsize::new(0);
        let user = || {
            let entry = cache.find_or_build(SHELF, "a", |folder| {
                builds.fetch_add(1, Ordering::Relaxed);
                fill(folder)
            });
            assert_eq!(fs::read(entry.unwrap().join("file")).unwrap(), b"whole");
        };
        thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(user))));
        assert_eq!(builds.into_inner(), 1);
    }

    #[test]
    fn failed_and_killed_builds_leave_no_trace() {
        let root = tempfile::tempdir().unwrap();
        let cache = Cache::at(root.path()).unwrap();
        let failed = cache.find_or_build(SHELF, "a", |at| fill(at).and(Err(Error::NoHome)));
        assert!(failed.is_err() && cache.find(SHELF, "a").is_none());

        fs::create_dir_all(root.path().join("things/.partial/litter")).unwrap();
        let entry = cache.find_or_build(SHELF, "a", fill).unwrap();
        assert!(!entry.join("litter").exists());
    }

    #[test]
    fn the_least_recently_used_entry_goes() {
        let root = tempfile::tempdir().unwrap();
        let cache = Cache::at(root.path()).unwrap();
        for key in ["a", "b", "a", "c"] {
            cache.find_or_build(SHELF, key, fill).unwrap();
        }
        let kept = ["a", "b", "c"].map(|key| cache.find(SHELF, key).is_some());
        assert_eq!(kept, [true, false, true]);
    }
}
