//! The host's file behind a block device.

use std::fs::{File, TryLockError};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::block::SECTOR;
use crate::error::{Context, DiskError, Result};

/// A raw image or a block device, open and locked against any other VM's writes.
#[derive(Clone)]
pub struct Disk {
    pub(crate) path: PathBuf,
    pub(crate) file: Arc<File>,
    pub(crate) size: u64,
    pub(crate) is_writable: bool,
    /// The serial number of one that belongs to the machine rather than to its user.
    pub(crate) own_serial: Option<String>,
}

impl Disk {
    /// As [`Self::open_raw`], but it refuses a file that starts as another format's image does.
    pub fn open(path: &Path, is_writable: bool) -> Result<Self> {
        let (disk, mut start) = (Self::open_raw(path, is_writable)?, [0; 8]);
        disk.file
            .read_exact_at(&mut start, 0)
            .context("read a disk")?;
        match other_format(&start) {
            Some(format) => Err(DiskError::NotRaw(path.into(), format).into()),
            None => Ok(disk),
        }
    }

    /// Bytes after the last whole sector are out of the guest's reach.
    pub fn open_raw(path: &Path, is_writable: bool) -> Result<Self> {
        let failed = |cause: io::Error| DiskError::Open {
            path: path.into(),
            remedy: match cause.kind() {
                io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem
                    if is_writable =>
                {
                    "make it writable, or add `,ro`"
                }
                io::ErrorKind::NotFound if path.to_string_lossy().contains(',') => {
                    "only `,ro`, `,rw` and `,format=raw` may follow its name"
                }
                _ => "give a raw image that you can read",
            },
            cause,
        };
        // Checked first, since opening a FIFO would block.
        let kind = path.metadata().map_err(failed)?.file_type();
        if !kind.is_file() && !kind.is_block_device() {
            return Err(failed(io::Error::other("it is neither a file nor a block device")).into());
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
            return Err(DiskError::InUse(path.into()).into());
        }
        let size = file.seek(SeekFrom::End(0)).map_err(failed)?;
        if size < SECTOR {
            return Err(DiskError::Empty(path.into()).into());
        }
        Ok(Self {
            path: canonical,
            file: file.into(),
            own_serial: None,
            size,
            is_writable,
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

    /// Whether the guest may change it.
    pub fn is_writable(&self) -> bool {
        self.is_writable
    }
}

/// The format that starts with these bytes: a magic number, and a version that exists.
fn other_format(start: &[u8; 8]) -> Option<&'static str> {
    match start {
        [b'Q', b'F', b'I', 0xfb, 0, 0, 0, 1..=3] => Some("qcow2"),
        [b'K', b'D', b'M', b'V', 1..=3, 0, 0, 0] => Some("VMDK"),
        b"vhdxfile" => Some("VHDX"),
        _ => None,
    }
}
