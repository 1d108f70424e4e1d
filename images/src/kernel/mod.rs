//! Finding a Linux kernel and its modules.

mod compression;
mod default;
mod headers;
mod image;
pub(crate) mod modules;
mod package;
mod places;

use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::cache::{self, Cache, Shelf};
use crate::progress::Progress;
use crate::{apt, suite};
pub use headers::Error as HeadersError;
pub(crate) use headers::relocate as relocate_headers;
pub use image::Error as ImageError;
pub(crate) use image::has_pvh_entry;
use image::{Format, Image};
use package::Extent;

const UNPACKED: Shelf = Shelf {
    name: "vmlinux",
    keep: 6,
};

/// Why there is no kernel to boot.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error("cannot read the kernel {0}; give --kernel a bzImage or vmlinux that you can read")]
    Read(PathBuf, #[source] io::Error),
    #[error("cannot boot {0}")]
    Image(PathBuf, #[source] ImageError),
    #[error("this machine's kernel is not readable; run `sudo chmod a+r {0}`, or use --kernel")]
    HostKernelUnreadable(PathBuf),
    #[error("apt offers no guest kernel here, and there is no /boot/vmlinuz-{0}; use --kernel")]
    NoHostKernel(String),
    #[error("apt has no package {0}; `apt-cache search linux-image` lists the kernels it has")]
    NoSuchPackage(String),
    #[error("the package {0} holds no kernel; name a linux-image package")]
    NotAKernelPackage(String),
    #[error("cannot download {0}; check that `apt-get update` works, or use --kernel")]
    Download(String, #[source] apt::Error),
    #[error("{0} is not in the cache, and a lab has no network; fetch it outside the lab first")]
    Offline(String),
    #[error(transparent)]
    Cache(#[from] cache::Error),
}

/// A Linux kernel for x86-64.
#[derive(Clone, Debug)]
pub struct Kernel {
    image: PathBuf,
    format: Format,
    release: String,
    modules: Option<PathBuf>,
}

impl Kernel {
    /// Debian's cloud kernel, downloaded on first use; or the host's own, if that cannot be had.
    pub fn find_default(cache: &Cache) -> Result<Self, Error> {
        Self::from_file(cache, &default::image(cache)?)
    }

    /// The kernel of an apt package or metapackage, such as `linux-image-cloud-amd64`.
    ///
    /// It is downloaded and unpacked once, and then kept whatever apt offers later.
    pub fn from_package(cache: &Cache, name: &str) -> Result<Self, Error> {
        let kernel = Self::from_file(cache, &package::image(cache, name, Extent::Whole)?)?;
        kernel.elf(cache)?;
        Ok(kernel)
    }

    /// The bzImage or ELF file at `path`.
    ///
    /// Its modules are looked for in its folder, in `../lib/modules` from there, in the cache and in
    /// `/lib/modules`. Their absence matters only to [`initramfs::build`](crate::initramfs::build).
    pub fn from_file(cache: &Cache, path: &Path) -> Result<Self, Error> {
        let unreadable = |error| Error::Read(path.into(), error);
        let image = path.canonicalize().map_err(unreadable)?;
        let Image { format, release } = match unpacked_release(cache, &image) {
            Some(release) => Image {
                format: Format::Elf,
                release,
            },
            None => Image::identify(&image).map_err(|error| match error {
                ImageError::Io(error) => unreadable(error),
                error => Error::Image(path.into(), error),
            })?,
        };
        let roots = (cache.entries(package::PACKAGES))
            .chain(cache.entries(suite::SHELF))
            .chain(["/".into()]);
        let modules = places::modules(&image, &release, roots);
        Ok(Self {
            image,
            format,
            release,
            modules,
        })
    }

    /// What `uname -r` says in it.
    pub fn release(&self) -> &str {
        &self.release
    }

    /// The file as it came. A bzImage decompresses itself, and picks its own address (KASLR).
    pub fn image(&self) -> &Path {
        &self.image
    }

    /// The folder of its modules, if one was found.
    pub fn modules(&self) -> Option<&Path> {
        self.modules.as_deref()
    }

    /// What tells it from other kernels. Its bzImage and its ELF, which share their modules, agree.
    pub(crate) fn identity(&self) -> Vec<u8> {
        let origin = self.modules().unwrap_or(self.image());
        let stamp = cache::stamp(origin).unwrap_or_default();
        [origin.as_os_str().as_encoded_bytes(), &stamp].concat()
    }

    /// The kernel as an ELF file, which boots much faster under emulation but has no KASLR.
    pub fn elf(&self, cache: &Cache) -> Result<PathBuf, Error> {
        let Format::BzImage { payload } = &self.format else {
            return Ok(self.image.clone());
        };
        let stamp = cache::stamp(&self.image).map_err(|e| Error::Read(self.image.clone(), e))?;
        let key = format!("{}-{}", self.release, cache::key(&[&stamp]));
        let entry = cache.find_or_build(UNPACKED, &key, |folder| {
            let _progress = Progress::start(format!("unpacking Linux {}", self.release));
            let elf = image::unpack(&self.image, payload)
                .map_err(|error| Error::Image(self.image.clone(), error))?;
            fs::write(folder.join("vmlinux"), elf)
                .and_then(|()| fs::write(folder.join("release"), &self.release))
                .map_err(|error| Error::from(cache::Error::at(folder)(error)))
        })?;
        Ok(entry.join("vmlinux"))
    }

    /// The form that a lab boots fastest. It can enter an ELF kernel only through PVH.
    pub(crate) fn for_emulator(&self, cache: &Cache) -> Result<PathBuf, Error> {
        let elf = self.elf(cache)?;
        Ok(match image::has_pvh_entry(&elf) {
            true => elf,
            false => self.image.clone(),
        })
    }
}

/// The release of a kernel that [`Kernel::elf`] unpacked, which saves searching it.
fn unpacked_release(cache: &Cache, image: &Path) -> Option<String> {
    let ours = image.starts_with(cache.path().join(UNPACKED.name)) && image.ends_with("vmlinux");
    ours.then(|| fs::read_to_string(image.with_file_name("release")).ok())?
}
