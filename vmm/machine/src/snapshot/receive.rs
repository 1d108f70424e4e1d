//! Writes a snapshot's stream into a folder, which appears whole or not at all.

use std::env;
use std::ffi::OsString;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::contents::LONGEST_RUN;
use super::send::Piece;
use super::{Error, INITRD, KERNEL, MEMORY, STATE, disk_name};
use crate::control;
use crate::devices::pci::MAX_DEVICES;

/// A folder that is to be a snapshot. Until then its files are in a hidden one beside it.
pub struct Destination {
    path: PathBuf,
    partial: PathBuf,
    /// The hidden folder, locked. `None` once it has been renamed.
    lock: Option<File>,
}

fn file_names() -> impl Iterator<Item = String> {
    let disks = (0..MAX_DEVICES as usize).map(disk_name);
    [STATE, MEMORY, KERNEL, INITRD]
        .map(String::from)
        .into_iter()
        .chain(disks)
}

/// A snapshot takes an empty folder's place. A shell in that one would be left in a deleted folder.
fn check_replaceable(folder: PathBuf) -> Result<PathBuf, Error> {
    let device = |path: &Path| path.metadata().map(|found| found.dev()).ok();
    if env::current_dir().is_ok_and(|current| current == folder) {
        Err(Error::Irreplaceable(folder, "the current folder"))
    } else if device(&folder) != folder.parent().and_then(device) {
        Err(Error::Irreplaceable(folder, "a mount point"))
    } else {
        Ok(folder)
    }
}

impl Destination {
    /// `path` must not exist, or be an empty folder that is neither current nor a mount point.
    pub fn new(path: &Path) -> Result<Self, Error> {
        let failed = |error| Error::Write(path.into(), error);
        let path = match fs::read_dir(path).map(|mut entries| entries.next()) {
            Ok(Some(_)) => return Err(Error::Occupied(path.into())),
            Ok(None) => check_replaceable(path.canonicalize().map_err(failed)?)?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                std::path::absolute(path).map_err(failed)?
            }
            Err(error) => return Err(failed(error)),
        };
        let name = path.file_name().unwrap_or_default();
        let partial = path.with_file_name(OsString::from_iter([
            ".".as_ref(),
            name,
            ".partial".as_ref(),
        ]));
        // One that a killed writer has left is taken over.
        if let Err(error) = DirBuilder::new().mode(0o700).create(&partial)
            && error.kind() != io::ErrorKind::AlreadyExists
        {
            return Err(failed(error));
        }
        let flags = libc::O_DIRECTORY | libc::O_NOFOLLOW;
        let folder = File::options()
            .read(true)
            .custom_flags(flags)
            .open(&partial)
            .map_err(failed)?;
        let is_own = folder.metadata().map_err(failed)?.uid() == nix::unistd::geteuid().as_raw();
        if !is_own || matches!(folder.try_lock(), Err(TryLockError::WouldBlock)) {
            return Err(Error::Busy(path));
        }
        let lock = Some(folder);
        let destination = Self {
            path,
            partial,
            lock,
        };
        destination.clear();
        Ok(destination)
    }

    fn clear(&self) {
        file_names().for_each(|name| _ = fs::remove_file(self.partial.join(name)));
    }

    fn create(&self, name: &str, size: u64) -> io::Result<File> {
        let mut options = File::options();
        let file = options
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(self.partial.join(name))?;
        file.set_len(size).map(|()| file)
    }

    fn commit(&mut self, files: &[File]) -> io::Result<()> {
        files
            .iter()
            .chain(&self.lock)
            .try_for_each(File::sync_all)?;
        fs::rename(&self.partial, &self.path)?;
        self.lock = None;
        File::open(self.path.parent().unwrap_or(&self.path))?.sync_all()
    }
}

impl Drop for Destination {
    fn drop(&mut self) {
        if self.lock.is_some() {
            self.clear();
            let _ = fs::remove_dir(&self.partial);
        }
    }
}

/// Returns once the snapshot is on the disk. The stream may be another user's, and is not trusted.
pub fn receive(from: &mut impl Read, mut to: Destination) -> Result<(), Error> {
    let path = to.path.clone();
    let failed = |error| Error::Write(path.clone(), error);
    let gone = || Error::BrokenOff("it has ended, or does not answer".into());
    let (mut files, mut buffer) = (Vec::new(), vec![0; 2 * LONGEST_RUN]);
    loop {
        match (control::receive(from).map_err(|_| gone())?, files.last()) {
            (Piece::File(name, size), _) if file_names().any(|known| known == name) => {
                files.push(to.create(&name, size).map_err(failed)?);
            }
            (Piece::Bytes { offset, length }, Some(file)) if length <= buffer.len() => {
                from.read_exact(&mut buffer[..length]).map_err(|_| gone())?;
                file.write_all_at(&buffer[..length], offset)
                    .map_err(failed)?;
            }
            (Piece::Wait, _) => {}
            (Piece::End, _) => return to.commit(&files).map_err(failed),
            (Piece::Failed(why), _) => {
                return Err(Error::BrokenOff(why.escape_debug().to_string()));
            }
            _ => return Err(Error::BrokenOff("what it sends is no snapshot".into())),
        }
    }
}
