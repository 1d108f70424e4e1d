//! A disk with all of a kernel's modules, for a root that has none of its own.
//!
//! In the initramfs they would take the guest's RAM, and a shared folder would rule snapshots out.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::cache::{self, Cache, Shelf};
use crate::progress::Progress;
use crate::{Kernel, tool};

/// The serial number by which init finds it. It holds `modules/RELEASE`.
pub const SERIAL: &str = "modules";

const SHELF: Shelf = Shelf {
    name: "modules",
    keep: 4,
};
const BLOCK: u64 = 4096;

/// Why the disk could not be made.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error("giving a disk the kernel's modules takes {0}; run `sudo apt install kmod e2fsprogs`")]
    NoTool(&'static str),
    #[error("cannot make the disk of the kernel's modules")]
    Tool(#[from] tool::Error),
    #[error(transparent)]
    Cache(#[from] cache::Error),
}

/// The image, if `kernel` has modules.
pub fn build(cache: &Cache, kernel: &Kernel) -> Result<Option<PathBuf>, Error> {
    let Some(modules) = kernel.modules() else {
        return Ok(None);
    };
    let key = format!("{}-{}", kernel.release(), cache::key(&[&kernel.identity()]));
    let entry = cache.find_or_build(SHELF, &key, |entry| {
        let (mut depmod, mut mke2fs) = (program("depmod")?, program("mke2fs")?);
        let _progress =
            Progress::start(format!("packing the modules of Linux {}", kernel.release()));
        let (lib, image) = (entry.join("lib"), entry.join("modules.img"));
        let folder = lib.join("modules").join(kernel.release());
        let full = cache::Error::at(entry);
        copy_tree(modules, &folder).map_err(&full)?;
        tool::run(depmod.arg("-b").arg(entry).arg(kernel.release()))?;

        let (files, bytes) = measure(&lib).map_err(&full)?;
        let size = bytes + bytes / 8 + (4 << 20);
        let options = format!(
            "-q -t ext4 -O ^has_journal -m 0 -b {BLOCK} -N {} -d",
            files + 64
        );
        mke2fs.args(options.split(' ')).arg(&lib).arg(&image);
        tool::run(mke2fs.arg((size / BLOCK).to_string()))?;
        fs::remove_dir_all(&lib).map_err(|error| Error::from(full(error)))
    })?;
    Ok(Some(entry.join("modules.img")))
}

/// These are not on an ordinary user's `PATH`.
pub(crate) fn program(name: &'static str) -> Result<Command, Error> {
    let for_root = ["/usr/sbin", "/sbin"].map(|folder| Path::new(folder).join(name));
    let found = tool::find(name).or_else(|| for_root.into_iter().find(|path| path.is_file()));
    found.map(Command::new).ok_or(Error::NoTool(name))
}

/// Links lead to the host's headers, and are left out.
fn copy_tree(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (kind, name) = (entry.file_type()?, entry.file_name());
        if kind.is_dir() && name != "build" {
            copy_tree(&entry.path(), &to.join(name))?;
        } else if kind.is_file() {
            fs::copy(entry.path(), to.join(name))?;
        }
    }
    Ok(())
}

/// The number of files and folders, and the bytes that they take.
fn measure(path: &Path) -> io::Result<(u64, u64)> {
    let metadata = path.metadata()?;
    let own = (1, metadata.len().next_multiple_of(BLOCK) + BLOCK);
    match metadata.is_dir() {
        true => fs::read_dir(path)?.try_fold(own, |sum, entry| {
            measure(&entry?.path()).map(|(files, bytes)| (sum.0 + files, sum.1 + bytes))
        }),
        false => Ok(own),
    }
}
