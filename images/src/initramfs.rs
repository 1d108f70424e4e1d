//! The initramfs: this very binary as `/init`, the libraries it runs on, and a few modules.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use object::LittleEndian;
use object::elf::{FileHeader64, PT_LOAD};
use object::read::ReadCache;
use object::read::elf::{FileHeader, ProgramHeader};

use crate::cache::{self, Cache, Shelf};
use crate::kernel::modules::{self, Driver, Module};
use crate::kmod::Kmod;
use crate::progress::Progress;
use crate::{Kernel, init, kmod, sys};
pub use modules::Error as ModuleError;

/// Every new tallyvm binary needs its own entries, so this shelf turns over fastest.
const SHELF: Shelf = Shelf {
    name: "initramfs",
    keep: 8,
};

/// The running binary, even if its file has been replaced since.
const OWN_BINARY: &str = "/proc/self/exe";

/// Why the initramfs could not be built.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error("cannot copy {0} into the guest's initramfs; make it readable")]
    Program(PathBuf, #[source] io::Error),
    #[error(transparent)]
    Modules(#[from] ModuleError),
    #[error(transparent)]
    Kmod(#[from] kmod::Error),
    #[error(transparent)]
    Cache(#[from] cache::Error),
}

/// The initramfs with which `kernel` runs a [session](crate::session).
///
/// Boot it with [`init::KERNEL_ARGS`]. The calling program's `main` must hand over to
/// [`init::main`] when [`init::is_guest_init`].
pub fn build(cache: &Cache, kernel: &Kernel) -> Result<PathBuf, Error> {
    build_for(cache, kernel, Needs::default())
}

/// What a guest needs beyond a session on the host's files.
#[derive(Clone, Copy, Debug, Default)]
pub struct Needs {
    /// The driver for the `paravirt` model.
    pub paravirt: bool,
    /// A root on a disk.
    pub disk: bool,
    /// A network card.
    pub network: bool,
}

/// The same with what else the guest `needs`.
pub fn build_for(cache: &Cache, kernel: &Kernel, needs: Needs) -> Result<PathBuf, Error> {
    let mut drivers = match needs.disk {
        true => modules::DISK.to_vec(),
        false => modules::SESSION.to_vec(),
    };
    drivers.extend(needs.network.then_some(modules::NETWORK));
    build_with(
        cache,
        kernel,
        "guest",
        &drivers,
        needs.paravirt.then_some(&kmod::GUEST),
    )
}

/// The same, and the driver for the `paravirt` model.
pub fn build_for_paravirt(cache: &Cache, kernel: &Kernel) -> Result<PathBuf, Error> {
    let needs = Needs {
        paravirt: true,
        ..Needs::default()
    };
    build_for(cache, kernel, needs)
}

/// The same with a lab's `drivers`, and perhaps the host's module.
pub(crate) fn build_for_lab(
    cache: &Cache,
    kernel: &Kernel,
    drivers: &[Driver],
    host_kmod: bool,
) -> Result<PathBuf, Error> {
    let drivers = [&modules::SESSION[..], drivers].concat();
    build_with(
        cache,
        kernel,
        "lab",
        &drivers,
        host_kmod.then_some(&kmod::HOST),
    )
}

fn build_with(
    cache: &Cache,
    kernel: &Kernel,
    role: &str,
    drivers: &[Driver],
    own: Option<&Kmod>,
) -> Result<PathBuf, Error> {
    let own_module = own.map(|own| own.build(cache, kernel)).transpose()?;
    let unreadable = |error| Error::Program(OWN_BINARY.into(), error);

    let key = cache::key(&[
        crate::own_path()
            .map_err(unreadable)?
            .as_os_str()
            .as_bytes(),
        &cache::stamp(OWN_BINARY.as_ref()).map_err(unreadable)?,
        &kernel.identity(),
        String::from_iter(drivers.iter().map(|driver| driver.module)).as_bytes(),
        own_module
            .as_ref()
            .map_or(&[], |path| path.as_os_str().as_bytes()),
    ]);
    let key = format!("{role}-{}-{key}", kernel.release());
    let entry = cache.find_or_build(SHELF, &key, |folder| {
        let mut modules = modules::resolve(cache, kernel, drivers)?;
        if let (Some(own), Some(path)) = (own, &own_module) {
            let contents = std::fs::read(path).map_err(cache::Error::at(path))?;
            let name = own.name.into();
            modules.push(Module { name, contents });
        }
        let _progress = Progress::start(format!("building the {role}'s initramfs"));
        let mut files = programs()?;
        for (index, module) in modules.into_iter().enumerate() {
            let path = format!("{}/{index:02}-{}.ko", init::MODULES, module.name);
            files.push((path.into(), module.contents));
        }
        let written = File::create(folder.join("initramfs.cpio"))
            .and_then(|file| archive(BufWriter::new(file), &files));
        written.map_err(|error| Error::from(cache::Error::at(folder)(error)))
    })?;
    Ok(entry.join("initramfs.cpio"))
}

/// This binary and what it has loaded, each with its path in the guest.
fn programs() -> Result<Vec<(PathBuf, Vec<u8>)>, Error> {
    let read = |path: &Path| Program::read(path).map_err(|e| Error::Program(path.into(), e));
    let own = read(OWN_BINARY.as_ref())?;
    let mut files = vec![(init::PATH.into(), own.contents)];
    let libraries = sys::loaded_libraries();
    // The guest has no ld.so.cache, but a loader always searches the folder of its own libc.
    let libc = libraries.iter().find(|path| path.ends_with("libc.so.6"));
    for library in &libraries {
        let is_loader = Some(library) == own.loader.as_ref();
        let path = match (libc, library.file_name()) {
            (Some(libc), Some(name)) if !is_loader => libc.with_file_name(name),
            _ => library.clone(),
        };
        files.push((path, read(library)?.contents));
    }
    Ok(files)
}

/// An ELF file without the symbols and debug information that follow its last loaded segment.
struct Program {
    contents: Vec<u8>,
    loader: Option<PathBuf>,
}

impl Program {
    fn read(path: &Path) -> io::Result<Self> {
        let (end, loader) = Self::survey(&ReadCache::new(File::open(path)?))
            .map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
        let mut contents = Vec::new();
        File::open(path)?.take(end).read_to_end(&mut contents)?;
        Ok(Self { contents, loader })
    }

    fn survey(file: &ReadCache<File>) -> object::Result<(u64, Option<PathBuf>)> {
        let (mut end, mut loader) = (0, None);
        let header = FileHeader64::<LittleEndian>::parse(file)?;
        for segment in header.program_headers(LittleEndian, file)? {
            if segment.p_type(LittleEndian) == PT_LOAD {
                let (offset, size) = segment.file_range(LittleEndian);
                end = end.max(offset + size);
            }
            if let Some(path) = segment.interpreter(LittleEndian, file)? {
                loader = Some(std::ffi::OsStr::from_bytes(path).into());
            }
        }
        Ok((end, loader))
    }
}

/// Writes `files` as a cpio archive. It is not compressed, which would only slow the boot.
fn archive(mut out: impl Write, files: &[(PathBuf, Vec<u8>)]) -> io::Result<()> {
    let folders: BTreeSet<&Path> = (files.iter())
        .flat_map(|(path, _)| path.ancestors().skip(1))
        .chain([init::MODULES.as_ref()])
        .filter(|folder| folder.parent().is_some())
        .collect();
    let folders = (folders.into_iter()).map(|path| (path, libc::S_IFDIR, &[][..]));
    let files = (files.iter()).map(|(path, contents)| (&**path, libc::S_IFREG, &**contents));
    for (inode, (path, kind, contents)) in (1..).zip(folders.chain(files)) {
        let size = contents.len().try_into().map_err(io::Error::other)?;
        let mut entry = cpio::NewcBuilder::new(path.to_string_lossy().trim_start_matches('/'))
            .ino(inode)
            .mode(kind | 0o755)
            .write(&mut out, size);
        entry.write_all(contents)?;
        entry.finish()?;
    }
    cpio::newc::trailer(out)?.flush()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_binary_is_cut_and_brings_its_loader() {
        let own = Program::read(OWN_BINARY.as_ref()).unwrap();
        assert!((own.contents.len() as u64) < std::fs::metadata(OWN_BINARY).unwrap().len());
        let files = programs().unwrap();
        let packed = |loader| files.iter().any(|(path, _)| *path == loader);
        assert!(own.loader.is_none_or(packed));
    }

    #[test]
    fn folders_come_before_their_files() {
        let mut bytes = Vec::new();
        archive(&mut bytes, &[("/a/b/c".into(), b"odd".into())]).unwrap();
        let (mut rest, mut names) = (&bytes[..], Vec::new());
        while !rest.is_empty() {
            let reader = cpio::NewcReader::new(rest).unwrap();
            names.push(reader.entry().name().to_owned());
            rest = reader.finish().unwrap();
        }
        assert_eq!(names, ["a", "a/b", "modules", "a/b/c", "TRAILER!!!"]);
    }
}
