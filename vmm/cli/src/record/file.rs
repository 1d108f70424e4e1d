//! The file that a recording goes to.

use std::fs::{self, File};
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, anyhow, ensure};
use vpmu_capture::{Error, Totals};

/// A recording's place. Unless it is [kept](Self::keep), what was there before is put back.
pub(crate) struct Destination {
    path: PathBuf,
    undo: Option<Undo>,
}

enum Undo {
    Remove,
    Restore(PathBuf),
}

impl Destination {
    /// One that somebody else has created.
    pub(crate) fn named(path: &Path) -> Self {
        let (path, undo) = (path.into(), None);
        Self { path, undo }
    }

    pub(crate) fn create(path: &Path, option: &str) -> anyhow::Result<(Self, File)> {
        Self::create_with(path, option, Self::open)
    }

    pub(crate) fn standard_output(option: &str) -> anyhow::Result<(Self, File)> {
        Self::create_with("standard output".as_ref(), option, |_| {
            Ok(io::stdout().as_fd().try_clone_to_owned()?.into())
        })
    }

    fn create_with(
        path: &Path,
        option: &str,
        open: fn(&mut Self) -> io::Result<File>,
    ) -> anyhow::Result<(Self, File)> {
        // Past `ulimit -f`, a write is to fail rather than to kill the process, which may be a VM.
        signal_hook::flag::register(libc::SIGXFSZ, Arc::new(AtomicBool::new(false)))
            .context("cannot catch signals")?;
        let mut destination = Self::named(path);
        let file = open(&mut destination).map_err(|error| {
            anyhow!(
                "cannot write {}: {error}; give {option} another path",
                path.display()
            )
        })?;
        ensure!(
            !file.is_terminal(),
            "a recording is not text; give {option} a file"
        );
        Ok((destination, file))
    }

    /// The file is always a new one, since others may have the old one open.
    fn open(&mut self) -> io::Result<File> {
        let mut options = File::options();
        options.append(true).mode(0o600);
        match fs::metadata(&self.path) {
            Ok(found) if !found.is_file() => return options.open(&self.path),
            Ok(_) if self.path.starts_with("/dev/fd") || self.path == Path::new("/dev/stdout") => {
                return options.open(&self.path);
            }
            Ok(_) => {
                let old = self.path.with_added_extension("old");
                fs::rename(&self.path, &old)?;
                self.undo = Some(Undo::Restore(old));
            }
            Err(_) => {}
        }
        let file = options.create_new(true).open(&self.path)?;
        self.undo.get_or_insert(Undo::Remove);
        Ok(file)
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn keep(&mut self) {
        self.undo = None;
    }

    /// Tells the user how the recording went, and returns whether all was well.
    pub(crate) fn announce(&self, outcome: Result<Totals, Error>) -> bool {
        let path = self.path.display();
        match &outcome {
            Ok(Totals {
                samples: 0,
                lost: 0,
                ..
            }) => log::warn!(
                "0 samples are in {path}: the VM was idle, or the event did not occur often enough; \
                 `tallyvm stat NAME -e EVENT` counts it"
            ),
            Ok(Totals {
                samples, lost: 0, ..
            }) => log::info!("{samples} samples are in {path}"),
            Ok(Totals { samples, lost, .. }) => {
                log::warn!(
                    "{samples} samples are in {path}, and {lost} were lost; lower -F or raise -c"
                )
            }
            Err(Error::Write(error)) => log::error!(
                "cannot write {path}: {error}; it holds what came before, and no VM is harmed"
            ),
            Err(error) => log::error!("the recording is cut short: {error}"),
        }
        outcome.is_ok_and(|totals| !totals.had_wrong_symbols)
    }
}

impl Drop for Destination {
    fn drop(&mut self) {
        let _ = match self.undo.take() {
            Some(Undo::Remove) => fs::remove_file(&self.path),
            Some(Undo::Restore(old)) => fs::rename(old, &self.path),
            None => Ok(()),
        };
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn an_earlier_recording_is_never_lost() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a.rec");
        drop(Destination::create(&path, "-o").unwrap());
        assert!(!path.exists());

        fs::write(&path, "earlier").unwrap();
        drop(Destination::create(&path, "-o").unwrap());
        assert_eq!(fs::read(&path).unwrap(), b"earlier");

        Destination::create(&path, "-o").unwrap().0.keep();
        assert_eq!(
            fs::read(folder.path().join("a.rec.old")).unwrap(),
            b"earlier"
        );
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0);
    }
}
