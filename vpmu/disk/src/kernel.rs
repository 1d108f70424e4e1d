//! Finds the kernel that a disk's own boot loader would most likely choose: the newest.

use std::io::{self, Read, Write};
use std::rc::Rc;

use crate::{Device, Ext4Error, File, FileSystem, file_systems};

const MOST_NAMES: usize = 4096;
const LARGEST_FILE: u64 = 512 << 20;

/// Why a disk's kernel cannot be had.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
#[non_exhaustive]
pub enum KernelError {
    #[error("it has no ext4 file system, on the whole disk or in a GPT's or an MBR's partition")]
    NoFileSystem,
    #[error("it has no /boot/vmlinuz-VERSION")]
    NoKernel,
    #[error("its file system cannot be read ({0}); check it with e2fsck")]
    Damaged(#[from] io::Error),
    #[error("its kernel or initramfs is larger than {} MiB", LARGEST_FILE >> 20)]
    TooLarge,
}

impl From<Ext4Error> for KernelError {
    fn from(error: Ext4Error) -> Self {
        io::Error::other(error.to_string()).into()
    }
}

/// A kernel in a disk's `/boot`, which may be a partition of its own.
pub struct Kernel {
    /// What follows `vmlinuz-` in its name. It is the guest's text.
    pub version: String,
    /// The UUID of the file system that looks like the root.
    pub root: Option<String>,
    image: File,
    initramfs: Option<File>,
}

impl Kernel {
    /// Takes it from the first file system that has any.
    pub fn find(device: Rc<dyn Device>) -> Result<Self, KernelError> {
        let (mut found, mut root) = (Err(KernelError::NoFileSystem), None);
        for files in file_systems(device) {
            if root.is_none() {
                root = files.as_ref().ok().and_then(uuid_of_a_root);
            }
            let outcome = || newest(&files?);
            found = match found {
                Err(KernelError::NoFileSystem | KernelError::NoKernel) => outcome(),
                // Damage is more worth telling than that another partition has no kernel.
                Err(damage) => outcome().map_err(|_| damage),
                found => found,
            };
            if found.is_ok() && root.is_some() {
                break;
            }
        }
        found.map(|kernel| Self { root, ..kernel })
    }

    /// Copies its files out. Returns whether it has an initramfs.
    pub fn copy_to(self, image: impl Write, initramfs: impl Write) -> Result<bool, KernelError> {
        copy(self.image, image)?;
        let copied = self.initramfs.map(|file| copy(file, initramfs));
        Ok(copied.transpose()?.is_some())
    }
}

fn copy(file: File, to: impl Write) -> Result<(), KernelError> {
    if file.metadata().len() > LARGEST_FILE {
        return Err(KernelError::TooLarge);
    }
    let mut to = io::BufWriter::with_capacity(1 << 18, to);
    io::copy(&mut file.take(LARGEST_FILE), &mut to)?;
    Ok(to.flush()?)
}

fn uuid_of_a_root(files: &FileSystem) -> Option<String> {
    let has = |path: &str| files.symlink_metadata(path).is_ok();
    (has("/sbin") || has("/bin")).then(|| files.uuid().to_string())
}

fn newest(files: &FileSystem) -> Result<Kernel, KernelError> {
    for folder in ["/boot/", "/"] {
        let entries = match files.read_dir(folder) {
            Err(Ext4Error::NotFound | Ext4Error::NotADirectory) => continue,
            entries => entries?,
        };
        let mut versions = Vec::new();
        for entry in entries.take(MOST_NAMES) {
            let entry = entry?;
            let name = entry.file_name().as_str().unwrap_or_default();
            versions.extend(name.strip_prefix("vmlinuz-").map(String::from));
        }
        let Some(version) = versions.into_iter().max_by_key(|it| numbers_in(it)) else {
            continue;
        };
        let open = |name: String| match files.open(&*format!("{folder}{name}")) {
            Err(Ext4Error::NotFound) => None,
            outcome => Some(outcome),
        };
        // Debian's, Fedora's and Arch's, Alpine's, and SUSE's.
        let initramfs = [
            format!("initrd.img-{version}"),
            format!("initramfs-{version}.img"),
            format!("initramfs-{version}"),
            format!("initrd-{version}"),
        ];
        return Ok(Kernel {
            image: open(format!("vmlinuz-{version}")).ok_or(KernelError::NoKernel)??,
            initramfs: initramfs.into_iter().find_map(open).transpose()?,
            root: None,
            version,
        });
    }
    Err(KernelError::NoKernel)
}

fn numbers_in(version: &str) -> Vec<u64> {
    let parts = version.split(|character: char| !character.is_ascii_digit());
    parts.filter_map(|part| part.parse().ok()).collect()
}
