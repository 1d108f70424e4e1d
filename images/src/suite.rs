//! Packages of a Debian release other than this machine's, unpacked so that their programs run here.
//!
//! Such a program needs its own release's libraries, the C library included. So those are unpacked
//! with it, and it is replaced by a script that starts it through their dynamic loader.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::apt::{self, Apt};
use crate::cache::{self, Cache, Shelf};
use crate::lab::Flavour;
use crate::progress::Progress;

pub(crate) const SHELF: Shelf = Shelf {
    name: "suite",
    keep: 6,
};
const LIBRARIES: &str = "usr/lib/x86_64-linux-gnu";
/// The dependencies that are unpacked: libraries, and the parts of a kernel and of its compiler.
const PARTS: [&str; 4] = ["lib", "linux-", "gcc-", "cpp-"];

/// Why the packages are unavailable.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
#[non_exhaustive]
pub enum Error {
    #[error("fetching packages of Debian's {0} needs apt")]
    NoApt(String),
    #[error("Debian's {0} has no package {1}")]
    NoSuchPackage(String, String),
    #[error("cannot download from Debian's {0}")]
    Download(String, #[source] apt::Error),
    #[error("{0} is not in the cache, and a lab has no network; fetch it outside the lab first")]
    Offline(String),
    #[error(transparent)]
    Cache(#[from] cache::Error),
}

/// The root folder of `packages` from `suites`, of which the last is preferred.
///
/// They are downloaded once, and then kept whatever Debian offers later. A kernel's modules are
/// found there by [`Kernel::from_file`](crate::Kernel::from_file). If its headers are among the
/// packages, modules are built with them and with their own compiler.
pub fn unpack(cache: &Cache, suites: &[&str], packages: &[&str]) -> Result<PathBuf, Error> {
    let suite = suites.last().copied().unwrap_or_default();
    let names = [suites, packages].concat().join(" ");
    let first = packages.first().copied().unwrap_or_default();
    let key = format!("{first}-{}", cache::key(&[names.as_bytes()]));
    if let Some(name) = packages.iter().find(|name| !apt::is_package_name(name)) {
        return Err(Error::NoSuchPackage(suite.into(), (*name).into()));
    }
    cache.find_or_build(SHELF, &key, |root| {
        if Flavour::current().is_some() {
            return Err(Error::Offline(format!("{first} of {suite}")));
        }
        if !apt::is_installed() {
            return Err(Error::NoApt(suite.into()));
        }
        let failed = |error| Error::Download(suite.into(), error);
        let lists = root.join("apt");
        let apt = Apt::private_suite(&lists, suites).map_err(failed)?;
        apt.update().map_err(failed)?;
        let is_part =
            |name: &str| PARTS.iter().any(|it| name.starts_with(it)) && !name.ends_with("-dev");
        let all = (apt.with_parts(packages, is_part))
            .map_err(|name| Error::NoSuchPackage(suite.into(), name))?;
        let _progress = Progress::start(format!("downloading {first} of {suite}"));
        apt.extract(&all, root).map_err(failed)?;
        fs::remove_dir_all(lists)
            .and_then(|()| wrap_programs(root, 0))
            .and_then(|()| adapt_headers(root))
            .map_err(|error| cache::Error::at(root)(error).into())
    })
}

/// Wraps each program under `folder`, which is `depth` levels below the root.
fn wrap_programs(folder: &Path, depth: usize) -> io::Result<()> {
    // Listed first, since wrapping adds files.
    for entry in fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()? {
        let (path, kind) = (entry.path(), entry.file_type()?);
        if kind.is_dir() {
            wrap_programs(&path, depth + 1)?;
        } else if kind.is_file() && is_program(&path)? {
            let permissions = entry.metadata()?.permissions();
            fs::rename(&path, path.with_added_extension("elf"))?;
            fs::write(&path, wrapper(depth))?;
            fs::set_permissions(&path, permissions)?;
        }
    }
    Ok(())
}

fn is_program(path: &Path) -> io::Result<bool> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    if name.contains(".so") || path.metadata()?.permissions().mode() & 0o100 == 0 {
        return Ok(false);
    }
    let mut magic = [0; 4];
    File::open(path)?.read_at(&mut magic, 0)?;
    Ok(&magic == b"\x7fELF")
}

/// `LD_LIBRARY_PATH` would reach the program's children, which are this machine's.
fn wrapper(depth: usize) -> String {
    let up = "../".repeat(depth);
    format!(
        r#"#!/bin/sh
self=$0
[ ! -L "$self" ] || self=$(readlink -f "$self")
libraries=${{self%/*}}/{up}{LIBRARIES}
exec "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" --argv0 "$self" "$self.elf" "$@"
"#
    )
}

/// Has any kernel headers under `root` use the compiler that came with them.
fn adapt_headers(root: &Path) -> io::Result<()> {
    for tree in fs::read_dir(root.join("usr/src")).into_iter().flatten() {
        let tree = tree?.path();
        let variables = tree.join(".kernelvariables");
        if let Ok(text) = fs::read_to_string(&variables) {
            crate::kernel::relocate_headers(&tree)?;
            let own = "$(dir $(lastword $(MAKEFILE_LIST)))../../bin/";
            let compiler = "$(CROSS_COMPILE)gcc";
            let text = text.replace(compiler, &format!("$(TALLYVM_BIN){compiler}"));
            fs::write(variables, format!("TALLYVM_BIN := {own}\n{text}"))?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;
    use std::process::Command;

    use super::*;
    use crate::tool;

    #[test]
    fn a_program_starts_through_the_loader_of_its_root_wherever_that_moves() {
        let folder = tempfile::tempdir().unwrap();
        let [built, moved, link] = ["built", "moved", "link"].map(|it| folder.path().join(it));
        let (bin, libraries) = (built.join("usr/bin"), built.join(LIBRARIES));
        fs::create_dir_all(&bin).unwrap();
        fs::create_dir_all(&libraries).unwrap();
        fs::copy("/bin/true", bin.join("program")).unwrap();
        fs::copy("/bin/echo", libraries.join("ld-linux-x86-64.so.2")).unwrap();
        wrap_programs(&built, 0).unwrap();
        fs::rename(built, &moved).unwrap();

        let bin = moved.canonicalize().unwrap().join("usr/bin");
        symlink(bin.join("program"), &link).unwrap();
        let said = tool::run(Command::new("sh").arg(link).arg("word")).unwrap();
        let expected = "--library-path BIN/../../usr/lib/x86_64-linux-gnu \
                        --argv0 BIN/program BIN/program.elf word\n";
        assert_eq!(said.replace(bin.to_str().unwrap(), "BIN"), expected);
    }
}
