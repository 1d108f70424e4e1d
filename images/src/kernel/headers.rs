//! The headers with which modules are built for a kernel.

use std::path::{Path, PathBuf};
use std::{fs, io};

use super::{Kernel, package};
use crate::apt;
use crate::cache::{self, Cache, Shelf};
use crate::lab::Flavour;

const SHELF: Shelf = Shelf {
    name: "headers",
    keep: 4,
};
/// The dependencies of a headers package that are part of them.
const PARTS: [&str; 2] = ["linux-headers-", "linux-kbuild-"];

/// Why there are no headers.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error(
        "our modules need the headers of Linux {0}, and apt has no linux-headers-{0}; \
         install them as /lib/modules/{0}/build or, if that kernel is an outdated download, \
         delete {1}"
    )]
    Missing(String, PathBuf),
    #[error("cannot download linux-headers-{0}; check that `apt-get update` works, or install it")]
    Download(String, #[source] apt::Error),
    #[error(
        "the headers of Linux {0} are not in the cache, and a lab has no network; run this kernel \
         with model=paravirt once outside the lab, or install linux-headers-{0}"
    )]
    Offline(String),
    #[error(transparent)]
    Cache(#[from] cache::Error),
}

impl Kernel {
    /// The folder for `make -C`: beside its modules, the tree that it was built in, or apt's.
    pub(crate) fn headers(&self, cache: &Cache) -> Result<PathBuf, Error> {
        let release = self.release();
        let installed = Path::new("/lib/modules").join(release);
        let beside = self.modules().into_iter().chain([&*installed]);
        let beside = beside.map(|modules| modules.join("build"));
        let trees = self.image().ancestors().map(Path::to_owned).filter(|tree| {
            let built = fs::read_to_string(tree.join("include/config/kernel.release"));
            built.is_ok_and(|built| built.trim() == release)
        });
        match trees
            .chain(beside)
            .find(|tree| tree.join("Module.symvers").exists())
        {
            Some(tree) => Ok(tree),
            None => download(cache, release),
        }
    }
}

fn download(cache: &Cache, release: &str) -> Result<PathBuf, Error> {
    let name = format!("linux-headers-{release}");
    let missing = || Error::Missing(release.into(), cache.path().join(package::PACKAGES.name));
    if !apt::is_package_name(&name) || !apt::is_installed() {
        return Err(missing());
    }
    let tree = Path::new("usr/src").join(&name);
    let entry = cache.find_or_build(SHELF, &name, |root| {
        if Flavour::current().is_some() {
            return Err(Error::Offline(release.into()));
        }
        match package::fetch(&name, &PARTS, root) {
            Ok(true) => Ok(relocate(&root.join(&tree)).map_err(cache::Error::at(root))?),
            Ok(false) => Err(missing()),
            Err(error) => Err(Error::Download(release.into(), error)),
        }
    })?;
    Ok(entry.join(tree))
}

/// Debian's Makefile names the common one, and lately its own folder, as they would be installed.
pub(crate) fn relocate(tree: &Path) -> io::Result<()> {
    let makefile = tree.join("Makefile");
    let text = fs::read_to_string(&makefile)?;
    // kbuild reads it once, in this folder.
    fs::write(makefile, text.replace("/usr/src/", "$(CURDIR)/../"))
}
