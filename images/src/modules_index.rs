//! What `modprobe` needs of a kernel whose package was only unpacked: depmod's index.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use crate::cache::{self, Cache, Shelf};
use crate::lab::Flavour;
use crate::modules_disk::{Error, program};
use crate::progress::Progress;
use crate::{Kernel, tool};

const SHELF: Shelf = Shelf {
    name: "depmod",
    keep: 8,
};

/// The folder that a guest on the host's files should have as `/lib/modules/RELEASE`, if it has
/// modules and they are not there already.
pub fn build(cache: &Cache, kernel: &Kernel) -> Result<Option<PathBuf>, Error> {
    let place = Path::new("lib/modules").join(kernel.release());
    let Some(modules) = kernel.modules() else {
        return Ok(None);
    };
    if modules.join("modules.dep").exists() {
        let usual = Path::new("/").join(place).canonicalize().ok();
        return Ok((usual != modules.canonicalize().ok()).then(|| modules.into()));
    }
    let key = format!("{}-{}", kernel.release(), cache::key(&[&kernel.identity()]));
    // It would take a lab a minute, in each boot. The guest can run depmod itself.
    if Flavour::current().is_some() {
        let entry = cache.find(SHELF, &key);
        return Ok(Some(
            entry.map_or(modules.into(), |entry| entry.join(place)),
        ));
    }
    let entry = cache.find_or_build(SHELF, &key, |entry| {
        let mut depmod = program("depmod")?;
        let _progress = Progress::start(format!(
            "indexing the modules of Linux {}",
            kernel.release()
        ));
        let folder = entry.join(&place);
        let link_all = || {
            fs::create_dir_all(&folder)?;
            fs::read_dir(modules)?.try_for_each(|file| {
                let (file, to) = file.map(|file| (file.path(), folder.join(file.file_name())))?;
                // depmod must not write through a link.
                match file.is_file() {
                    true => fs::copy(file, to).map(drop),
                    false => symlink(file, to),
                }
            })
        };
        link_all().map_err(cache::Error::at(entry))?;
        tool::run(depmod.arg("-b").arg(entry).arg(kernel.release()))?;
        Ok::<_, Error>(())
    })?;
    Ok(Some(entry.join(place)))
}
