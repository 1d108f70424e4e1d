//! Kernels from apt.

use std::fs;
use std::path::{Path, PathBuf};

use super::{Error, places};
use crate::apt::{self, Apt};
use crate::cache::{Cache, Shelf};
use crate::lab::Flavour;
use crate::progress::Progress;

/// Unpacked packages, by the name that was asked for.
pub(super) const PACKAGES: Shelf = Shelf {
    name: "kernel",
    keep: 8,
};

/// How much of a kernel is fetched.
#[derive(Clone, Copy)]
pub(super) enum Extent {
    Whole,
    /// Without the packages of modules, for a kernel whose modules are installed.
    ImageOnly,
}

/// The bzImage in the package `name`.
pub(super) fn image(cache: &Cache, name: &str, extent: Extent) -> Result<PathBuf, Error> {
    if !apt::is_package_name(name) {
        return Err(Error::NoSuchPackage(name.into()));
    }
    let (key, parts): (_, &[_]) = match extent {
        Extent::Whole => (
            name.into(),
            &["linux-image-", "linux-binary-", "linux-modules-"],
        ),
        Extent::ImageOnly => (format!("{name}_only"), &["linux-image-", "linux-binary-"]),
    };
    let entry = cache.find_or_build(PACKAGES, &key, |root| {
        if Flavour::current().is_some() {
            return Err(Error::Offline(name.into()));
        }
        match fetch(name, parts, root) {
            Ok(true) => find_image(root, name).map(drop),
            Ok(false) => Err(Error::NoSuchPackage(name.into())),
            Err(error) => Err(Error::Download(name.into(), error)),
        }
    })?;
    find_image(&entry, name)
}

/// Unpacks the package into `root`, with those of its dependencies whose names have these
/// `prefixes`, and says whether apt has it.
pub(super) fn fetch(name: &str, prefixes: &[&str], root: &Path) -> Result<bool, apt::Error> {
    let attempt = |apt: &Apt| {
        let is_part = |part: &str| prefixes.iter().any(|prefix| part.starts_with(prefix));
        let Ok(packages) = apt.with_parts(&[name], is_part) else {
            return Ok(false);
        };
        let _progress = Progress::start(format!("downloading {name}"));
        apt.extract(&packages, root).map(|()| true)
    };
    match attempt(&Apt::SYSTEM) {
        Ok(true) => return Ok(true),
        result => log::debug!("the machine's package lists do not yield {name}: {result:?}"),
    }
    let lists = root.join("apt");
    let apt = Apt::private(&lists)?;
    let updated = apt.update();
    let found = attempt(&apt)?;
    let _ = fs::remove_dir_all(lists);
    // Only complete lists prove that there is no such package.
    if found {
        Ok(true)
    } else {
        updated.map(|()| false)
    }
}

fn find_image(root: &Path, name: &str) -> Result<PathBuf, Error> {
    places::newest_release(root)
        .and_then(|release| places::images(root, &release).next())
        .ok_or_else(|| Error::NotAKernelPackage(name.into()))
}
