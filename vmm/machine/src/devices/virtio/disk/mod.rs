//! The host's files behind a block device.

mod backend;
mod image_file;
mod qcow2;
mod refcount;
#[cfg(test)]
mod tests;

use std::fs::{File, TryLockError};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::error::{Context, DiskError, Result};
pub(crate) use backend::Backend;

pub(super) const SECTOR: u64 = 512;

/// How an image's file holds the disk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum DiskFormat {
    /// Byte for byte.
    #[default]
    Raw,
    /// QEMU's format, perhaps with backing files.
    Qcow2,
}

/// What becomes of the guest's writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DiskAccess {
    /// They go to the image.
    #[default]
    Writable,
    /// They are refused.
    ReadOnly,
    /// They go to an unnamed file in `TMPDIR`, or else in `/var/tmp`.
    Ephemeral,
}

/// How to open a [`Disk`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DiskOptions {
    /// `None` is raw, and refuses a file that starts as another format's image does.
    pub format: Option<DiskFormat>,
    /// What becomes of the guest's writes.
    pub access: DiskAccess,
    /// Whether a qcow2 image may have backing files outside its own folder.
    pub allows_any_backing: bool,
}

impl DiskOptions {
    fn new(format: Option<DiskFormat>, is_writable: bool) -> Self {
        let access = match is_writable {
            true => DiskAccess::Writable,
            false => DiskAccess::ReadOnly,
        };
        Self {
            format,
            access,
            allows_any_backing: false,
        }
    }

    pub(crate) fn raw(is_writable: bool) -> Self {
        Self::new(Some(DiskFormat::Raw), is_writable)
    }
}

/// An image or a block device, open and locked against any other VM's writes.
#[derive(Clone)]
pub struct Disk {
    pub(crate) path: PathBuf,
    pub(crate) backend: Arc<dyn Backend>,
    pub(crate) size: u64,
    pub(crate) options: DiskOptions,
    /// The serial number of one that belongs to the machine rather than to its user.
    pub(crate) own_serial: Option<String>,
}

impl Disk {
    /// As [`Self::open_raw`], but it refuses a file that starts as another format's image does.
    pub fn open(path: &Path, is_writable: bool) -> Result<Self> {
        Self::open_with(path, DiskOptions::new(None, is_writable))
    }

    /// Bytes after the last whole sector are out of the guest's reach.
    pub fn open_raw(path: &Path, is_writable: bool) -> Result<Self> {
        Self::open_with(path, DiskOptions::raw(is_writable))
    }

    /// Opens an image of any format.
    pub fn open_with(path: &Path, options: DiskOptions) -> Result<Self> {
        let file = LockedFile::open(path, options.access == DiskAccess::Writable)?;
        if options.format.is_none() {
            let mut start = [0; 8];
            (file.file.read_bytes(&mut start, 0)).context("read a disk")?;
            match start {
                [b'Q', b'F', b'I', 0xfb, 0, 0, 0, 1..=3] => Err(DiskError::Unnamed(path.into())),
                [b'K', b'D', b'M', b'V', 1..=3, 0, 0, 0] => {
                    Err(DiskError::NotRaw(path.into(), "VMDK"))
                }
                _ if &start == b"vhdxfile" => Err(DiskError::NotRaw(path.into(), "VHDX")),
                _ => Ok(()),
            }?;
        }
        let canonical = file.path.clone();
        let (backend, size): (Arc<dyn Backend>, _) =
            match (options.format.unwrap_or_default(), options.access) {
                (DiskFormat::Raw, DiskAccess::Writable | DiskAccess::ReadOnly) => {
                    (Arc::new(file.file), file.size)
                }
                _ => {
                    let image = qcow2::Image::open(file, options)?;
                    let size = image.size();
                    (Arc::new(image), size)
                }
            };
        Ok(Self {
            path: canonical,
            own_serial: None,
            backend,
            size,
            options,
        })
    }

    /// A read-only disk that the guest finds by `serial`, and that snapshots take along.
    pub fn built_in(path: &Path, serial: &str) -> Result<Self> {
        Ok(Self {
            own_serial: Some(serial.into()),
            ..Self::open_raw(path, false)?
        })
    }

    /// Where it is, without links.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether the guest may write to it.
    pub fn is_writable(&self) -> bool {
        self.options.access != DiskAccess::ReadOnly
    }

    /// Whether those writes change the file.
    pub fn keeps_writes(&self) -> bool {
        self.options.access == DiskAccess::Writable
    }

    /// Reads it as the guest would.
    pub fn read_exact_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        match offset.checked_add(bytes.len() as u64) {
            Some(end) if end <= self.size => self.backend.read_bytes(bytes, offset),
            _ => Err(io::Error::other("it points beyond the end of the disk")),
        }
    }
}

/// One of a disk's files.
struct LockedFile {
    /// Without links.
    path: PathBuf,
    file: File,
    size: u64,
}

impl LockedFile {
    fn open(path: &Path, is_writable: bool) -> Result<Self, DiskError> {
        let failed = |cause: io::Error| DiskError::Open {
            path: path.into(),
            remedy: match cause.kind() {
                io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem
                    if is_writable =>
                {
                    "make it writable, or add `,ro` or `,ephemeral`"
                }
                io::ErrorKind::NotFound if path.to_string_lossy().contains(',') => {
                    "only `,ro`, `,rw` or `,ephemeral`, `,format=raw` or `,format=qcow2`, and \
                     `,backing=anywhere` may follow its name, one of each kind"
                }
                _ => "give a qcow2 or raw image that you can read",
            },
            cause,
        };
        // Checked first, since opening a FIFO would block.
        let kind = path.metadata().map_err(failed)?.file_type();
        if !kind.is_file() && !kind.is_block_device() {
            let cause = io::Error::other("it is neither a file nor a block device");
            return Err(failed(cause));
        }
        let canonical = path.canonicalize().map_err(failed)?;
        let mut file =
            (File::options().read(true).write(is_writable).open(path)).map_err(failed)?;
        let locked = match is_writable {
            true => file.try_lock(),
            false => file.try_lock_shared(),
        };
        // Some file systems have no locks.
        if matches!(locked, Err(TryLockError::WouldBlock)) {
            return Err(DiskError::InUse(path.into()));
        }
        let size = file.seek(SeekFrom::End(0)).map_err(failed)?;
        if size < SECTOR {
            return Err(DiskError::Empty(path.into()));
        }
        Ok(Self {
            path: canonical,
            file,
            size,
        })
    }
}
