//! Choosing the modules that a kernel needs, in the order in which they load.
//!
//! A package that was only unpacked has no `modules.dep`, so each module is asked what it needs.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use memchr::memmem;
use object::LittleEndian;
use object::elf::FileHeader64;
use object::read::elf::{FileHeader, SectionHeader};

use super::{Kernel, compression};
use crate::Cache;

/// Something that a kernel must have, built in or as a module.
#[derive(Clone, Copy)]
pub(crate) struct Driver {
    pub(crate) module: &'static str,
    option: &'static str,
    /// A string that is in the kernel's image only if the driver is built in.
    marker: &'static str,
    is_optional: bool,
}

/// One that the guest gets if the kernel has it.
const fn optional(module: &'static str) -> Driver {
    Driver {
        is_optional: true,
        ..driver(module, "", "")
    }
}

const fn driver(module: &'static str, option: &'static str, marker: &'static str) -> Driver {
    Driver {
        module,
        option,
        marker,
        is_optional: false,
    }
}

const PCI: Driver = driver("virtio_pci", "CONFIG_VIRTIO_PCI", "virtio-pci\0");

/// What init needs for a session.
pub(crate) const SESSION: [Driver; 4] = [
    PCI,
    driver("virtio_console", "CONFIG_VIRTIO_CONSOLE", "virtio-ports\0"),
    driver("virtiofs", "CONFIG_VIRTIO_FS", "virtio-fs: "),
    driver("overlay", "CONFIG_OVERLAY_FS", "overlayfs: "),
];
/// What it needs to boot a disk, and what a root without udev would never load.
pub(crate) const DISK: [Driver; 10] = [
    PCI,
    driver("virtio_blk", "CONFIG_VIRTIO_BLK", "virtio-blk\0"),
    // Ext4 asks for it by name, so that no module depends on it.
    optional("crc32c_generic"),
    driver("ext4", "CONFIG_EXT4_FS", "EXT4-fs"),
    optional("virtio_console"),
    optional("virtiofs"),
    optional("overlay"),
    optional("virtio_rng"),
    optional("button"),
    optional("evdev"),
];
pub(crate) const NETWORK: Driver = driver("virtio_net", "CONFIG_VIRTIO_NET", "virtio_net\0");
const TAP: Driver = optional("tun");
/// What a lab needs beside a session.
pub(crate) const AMD_LAB: [Driver; 2] =
    [driver("kvm_amd", "CONFIG_KVM_AMD", "kvm_amd.nested\0"), TAP];
pub(crate) const INTEL_LAB: [Driver; 3] = [
    driver("virtio_mmio", "CONFIG_VIRTIO_MMIO", "virtio-mmio\0"),
    driver("kvm_intel", "CONFIG_KVM_INTEL", "kvm_intel.nested\0"),
    TAP,
];

/// Why a kernel lacks a driver.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error(
        "Linux {release} needs modules for {options}, and none were found; build those in, or \
         install the modules in /lib/modules/{release} or in ../lib/modules/{release} from the \
         kernel's folder"
    )]
    NoFolder { release: String, options: String },
    #[error("there is no module {module} in {folder}; install it, or use a kernel with {option}")]
    Missing {
        module: String,
        folder: PathBuf,
        option: &'static str,
    },
    #[error("cannot read {0}; make it readable, or install the kernel's modules again")]
    Read(PathBuf, #[source] io::Error),
    #[error(transparent)]
    Kernel(#[from] super::Error),
}

pub(crate) struct Module {
    pub(crate) name: String,
    /// Decompressed, with its signature.
    pub(crate) contents: Vec<u8>,
}

/// The modules that give `kernel` all of `drivers`, each after those that it depends on.
pub(crate) fn resolve(
    cache: &Cache,
    kernel: &Kernel,
    drivers: &[Driver],
) -> Result<Vec<Module>, Error> {
    let Some(folder) = kernel.modules() else {
        return check_built_in(cache, kernel, drivers).map(|()| Vec::new());
    };
    resolve_in(folder, drivers)
}

/// The modules in `folder` that it takes to mount a file system of this kind, if it has them.
pub(crate) fn for_file_system(folder: &Path, kind: &'static str) -> Result<Vec<Module>, Error> {
    resolve_in(folder, &[optional(kind)])
}

fn resolve_in(folder: &Path, drivers: &[Driver]) -> Result<Vec<Module>, Error> {
    let built_in = fs::read_to_string(folder.join("modules.builtin")).unwrap_or_default();
    let mut resolver = Resolver {
        folder,
        files: HashMap::new(),
        present: built_in.lines().filter_map(module_name).collect(),
        order: Vec::new(),
    };
    (resolver.index(folder)).map_err(|error| Error::Read(folder.into(), error))?;
    for driver in drivers {
        if !driver.is_optional || resolver.files.contains_key(driver.module) {
            resolver.require(driver.module, driver)?;
        }
    }
    Ok(resolver.order)
}

fn check_built_in(cache: &Cache, kernel: &Kernel, drivers: &[Driver]) -> Result<(), Error> {
    let elf = kernel.elf(cache)?;
    let image = fs::read(&elf).map_err(|error| Error::Read(elf, error))?;
    let missing: Vec<_> = (drivers.iter())
        .filter(|driver| !driver.is_optional)
        .filter(|driver| memmem::find(&image, driver.marker.as_bytes()).is_none())
        .map(|driver| driver.option)
        .collect();
    match missing[..] {
        [] => Ok(()),
        _ => Err(Error::NoFolder {
            release: kernel.release().into(),
            options: missing.join(", "),
        }),
    }
}

struct Resolver<'a> {
    folder: &'a Path,
    files: HashMap<String, PathBuf>,
    /// Modules that are built in, or already chosen.
    present: HashSet<String>,
    order: Vec<Module>,
}

impl Resolver<'_> {
    fn index(&mut self, folder: &Path) -> io::Result<()> {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let name = entry.file_name();
            if entry.file_type()?.is_dir() {
                // Some distributions keep the kernel's headers here, as a real folder.
                if name != "build" {
                    self.index(&entry.path())?;
                }
            } else if let Some(module) = name.to_str().and_then(module_name) {
                self.files.insert(module, entry.path());
            }
        }
        Ok(())
    }

    fn require(&mut self, name: &str, driver: &Driver) -> Result<(), Error> {
        let name = name.replace('-', "_");
        if !self.present.insert(name.clone()) {
            return Ok(());
        }
        let path = self.files.get(&name).ok_or_else(|| Error::Missing {
            module: name.clone(),
            folder: self.folder.into(),
            option: driver.option,
        })?;
        let unreadable = |error| Error::Read(path.clone(), error);
        let contents = fs::read(path).and_then(|packed| compression::unpack_elf(&packed));
        let contents = contents.map_err(unreadable)?;
        let info = modinfo(&contents).ok_or_else(|| io::Error::other("it has no .modinfo"));
        for dependency in dependencies(info.map_err(unreadable)?) {
            self.require(dependency, driver)?;
        }
        self.order.push(Module { name, contents });
        Ok(())
    }
}

/// The kernel's name for the module in a file such as `kernel/kvm/kvm-amd.ko.xz`.
fn module_name(path: &str) -> Option<String> {
    let (name, compression) = path.rsplit('/').next()?.rsplit_once(".ko")?;
    (["", ".xz", ".zst", ".gz"].contains(&compression)).then(|| name.replace('-', "_"))
}

fn modinfo(module: &[u8]) -> Option<&[u8]> {
    let header = FileHeader64::<LittleEndian>::parse(module).ok()?;
    let sections = header.sections(LittleEndian, module).ok()?;
    let (_, section) = sections.section_by_name(LittleEndian, b".modinfo")?;
    section.data(LittleEndian, module).ok()
}

fn dependencies(modinfo: &[u8]) -> impl Iterator<Item = &str> {
    (modinfo.split(|&byte| byte == 0))
        .filter_map(|field| str::from_utf8(field.strip_prefix(b"depends=")?).ok())
        .flat_map(|names| names.split_terminator(','))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn file_names_become_module_names() {
        assert_eq!(module_name("a.ko/kvm-amd.ko.xz").unwrap(), "kvm_amd");
        assert_eq!(module_name("fuse.ko").unwrap(), "fuse");
        assert_eq!(module_name("fuse.ko.cmd"), None);
        assert_eq!(module_name("modules.order"), None);
    }

    #[test]
    fn dependencies_come_from_modinfo() {
        let list = |modinfo: &'static [u8]| dependencies(modinfo).collect::<Vec<_>>();
        assert_eq!(list(b"a=b\0depends=kvm,ccp\0name=x\0"), ["kvm", "ccp"]);
        assert!(list(b"depends=\0softdepends=x\0").is_empty());
    }
}
