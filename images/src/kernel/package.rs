//! Kernels from apt.

use std::fs;
use std::path::{Path, PathBuf};

use super::Error;
use crate::apt::{self, Apt};
use crate::cache::{self, Cache, Shelf};
use crate::lab::Flavour;
use crate::progress::Progress;

/// Unpacked packages, by the name that was asked for.
pub(super) const PACKAGES: Shelf = Shelf {
    name: "kernel",
    keep: 8,
};
/// Remembers which kernel is the default, since finding out may take the network.
const CHOICE: Shelf = Shelf {
    name: "default",
    keep: 1,
};

const DEFAULTS: [&str; 2] = ["linux-image-6.12-cloud-amd64", "linux-image-cloud-amd64"];
/// The dependencies of a kernel package that are part of the kernel.
const PARTS: [&str; 3] = ["linux-image-", "linux-binary-", "linux-modules-"];

/// The package of the default kernel, or `None` if apt has none.
pub(super) fn default_name(cache: &Cache) -> Result<Option<String>, Error> {
    if cache.find(CHOICE, "kernel").is_none() && !apt::is_installed() {
        return Ok(None);
    }
    let entry = cache.find_or_build(CHOICE, "kernel", |folder| {
        for name in DEFAULTS {
            match image(cache, name) {
                Ok(_) => {
                    let noted = fs::write(folder.join("package"), name);
                    return Ok(noted.map_err(cache::Error::at(folder))?);
                }
                Err(Error::NoSuchPackage(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    })?;
    Ok(fs::read_to_string(entry.join("package")).ok())
}

/// The bzImage in the package `name`.
pub(super) fn image(cache: &Cache, name: &str) -> Result<PathBuf, Error> {
    if !is_package_name(name) {
        return Err(Error::NoSuchPackage(name.into()));
    }
    let entry = cache.find_or_build(PACKAGES, name, |root| {
        if Flavour::current().is_some() {
            return Err(Error::Offline(name.into()));
        }
        match fetch(name, &PARTS, root) {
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
        let Some(packages) = parts(apt, name, prefixes) else {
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

/// The package `name` and those that it stands for, if it is a metapackage.
fn parts(apt: &Apt, name: &str, prefixes: &[&str]) -> Option<Vec<String>> {
    let mut packages = vec![name.to_owned()];
    let mut next = 0;
    while let Some(package) = packages.get(next) {
        for part in apt.depends(package)? {
            if prefixes.iter().any(|prefix| part.starts_with(prefix)) && !packages.contains(&part) {
                packages.push(part);
            }
        }
        next += 1;
    }
    Some(packages)
}

fn find_image(root: &Path, name: &str) -> Result<PathBuf, Error> {
    let files = fs::read_dir(root.join("boot"))
        .into_iter()
        .flatten()
        .flatten();
    (files.filter(|file| file.file_name().as_encoded_bytes().starts_with(b"vmlinuz")))
        .map(|file| file.path())
        .max()
        .ok_or_else(|| Error::NotAKernelPackage(name.into()))
}

/// Debian Policy, section 5.6.1. Such a name is also safe as a file name and as an argument.
pub(super) fn is_package_name(name: &str) -> bool {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    name.starts_with(plain) && name.chars().all(|c| plain(c) || "+-.".contains(c))
}
