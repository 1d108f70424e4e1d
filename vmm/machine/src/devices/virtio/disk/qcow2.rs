//! qcow2 images with their backing files, and the overlay that makes any disk ephemeral.
//!
//! An image may come from a stranger. So we open the files that it names, and the library none.

use std::path::{Path, PathBuf};
use std::{env, io};

use imago::qcow2::Qcow2;
use imago::raw::Raw;
use imago::{
    DenyImplicitOpenGate, FormatAccess, FormatCreateBuilder, FormatDriverBuilder, Mapping,
};

use super::image_file::ImageFile;
use super::{Backend, DiskAccess, DiskFormat, DiskOptions, LockedFile, SECTOR};
use crate::error::DiskError;

const MOST_BACKING_FILES: usize = 16;
const LARGEST_DISK: u64 = 64 << 40;
const OVERLAY_CLUSTER: u64 = 64 << 10;
/// How many runs of clusters are checked when an image is opened: 16 GiB, at the usual size.
const MOST_CHECKED: usize = 1 << 18;

type Layer = FormatAccess<ImageFile>;

pub(super) struct Image {
    top: Layer,
    is_ephemeral: bool,
}

impl Image {
    pub(super) fn open(file: LockedFile, options: DiskOptions) -> Result<Self, DiskError> {
        let path = file.path.clone();
        let chain = Chain {
            folder: path.parent().filter(|_| !options.allows_any_backing),
        };
        let format = options.format.unwrap_or_default();
        let mut top = chain.open(file, format, options.access == DiskAccess::Writable, 0)?;
        if format == DiskFormat::Qcow2 {
            check_extent(&top).map_err(damaged(&path))?;
        }
        let is_ephemeral = options.access == DiskAccess::Ephemeral;
        if is_ephemeral {
            // /tmp is often in memory.
            let folder = env::var_os("TMPDIR").map_or("/var/tmp".into(), PathBuf::from);
            top = overlay(top, &folder).map_err(|cause| DiskError::Overlay(folder, cause))?;
        }
        Ok(Self { top, is_ephemeral })
    }

    pub(super) fn size(&self) -> u64 {
        self.top.size()
    }
}

/// The cause may quote the image.
fn damaged(path: &Path) -> impl Fn(io::Error) -> DiskError {
    |cause| {
        let cause = cause.to_string().escape_debug().to_string();
        DiskError::Damaged(path.into(), cause)
    }
}

struct Chain<'a> {
    /// The folder that every backing file must be in.
    folder: Option<&'a Path>,
}

impl Chain<'_> {
    fn open(
        &self,
        LockedFile { path, file, size }: LockedFile,
        format: DiskFormat,
        is_writable: bool,
        depth: usize,
    ) -> Result<Layer, DiskError> {
        if format == DiskFormat::Raw {
            let raw = Raw::open_image(ImageFile::new(file, size, 1), false);
            return raw.map(Layer::new).map_err(damaged(&path));
        }
        let unsupported = |what| DiskError::Unsupported(path.clone(), what);
        let mut header = [[0; 4]; 9];
        (file.read_bytes(header.as_flattened_mut(), 0)).map_err(damaged(&path))?;
        let [magic, _, _, _, _, cluster_bits, _, _, encryption] = header.map(u32::from_be_bytes);
        if magic != u32::from_be_bytes(*b"QFI\xfb") {
            return Err(DiskError::NotQcow2(path));
        }
        // The library would take the ciphertext for the disk.
        if encryption != 0 {
            return Err(unsupported("is encrypted"));
        }
        // It refuses a cluster size that is out of range.
        let file = ImageFile::new(file, size, 1 << cluster_bits.min(32));
        let mut image = Qcow2::<_, Layer>::open_image(file, is_writable).map_err(damaged(&path))?;
        if image.requires_external_data_file() {
            return Err(unsupported("has an external data file"));
        }
        let backing = match image.implicit_backing_file() {
            Some(_) if depth == MOST_BACKING_FILES => {
                return Err(unsupported("is in a loop, or beneath 16 other images"));
            }
            Some(name) => {
                let format = image.implicit_backing_format().map(String::as_str);
                Some(self.open_backing(&path, name, format, depth + 1)?)
            }
            None => None,
        };
        image.set_data_file(None);
        image.set_backing(backing);
        let layer = Layer::new(image);
        match layer.size() {
            SECTOR..=LARGEST_DISK => Ok(layer),
            _ => Err(unsupported("has no sector, or more than 64 TiB")),
        }
    }

    fn open_backing(
        &self,
        image: &Path,
        name: &str,
        format: Option<&str>,
        depth: usize,
    ) -> Result<Layer, DiskError> {
        let refused = |why: String| DiskError::Backing(image.into(), name.into(), why);
        // A guest may have written another format's header to a raw file.
        let format = match format {
            Some("raw") => DiskFormat::Raw,
            Some("qcow2") => DiskFormat::Qcow2,
            _ => {
                return Err(refused(
                    "the image does not say that it is raw or qcow2, and tallyvm does not guess; \
                     run `qemu-img amend -o compat=1.1` and `qemu-img rebase -u -b FILE -F FORMAT`"
                        .into(),
                ));
            }
        };
        let found = image.parent().unwrap_or(image).join(name).canonicalize();
        let path = found.map_err(|error| {
            refused(format!(
                "{error}; put it back, or name another with `qemu-img rebase -u`"
            ))
        })?;
        if self.folder.is_some_and(|folder| !path.starts_with(folder)) {
            return Err(refused(
                "it is outside the image's folder; add `,backing=anywhere` if you trust the image"
                    .into(),
            ));
        }
        self.open(LockedFile::open(&path, false)?, format, false, depth)
    }
}

/// Finds a truncated file now, rather than as an I/O error in the guest.
fn check_extent(image: &Layer) -> io::Result<()> {
    let (mut offset, mut last_compressed) = (0, None);
    for _ in 0..MOST_CHECKED {
        let (mapping, length) = image.get_mapping(offset, image.size() - offset)?;
        match mapping {
            _ if length == 0 => break,
            Mapping::Raw {
                storage, offset, ..
            } => storage.check_has(offset + length - 1)?,
            Mapping::Special { .. } => last_compressed = Some(offset + length - 1),
            _ => {}
        }
        offset += length;
    }
    // qemu-img writes those in order.
    last_compressed.map_or(Ok(()), |offset| image.read(&mut [0][..], offset))
}

/// An empty image on top of `base`, in a file that vanishes with this process.
fn overlay(base: Layer, folder: &Path) -> io::Result<Layer> {
    let file = ImageFile::temporary(tempfile::tempfile_in(folder)?, OVERLAY_CLUSTER);
    let mut image = Qcow2::<_, Layer>::create_builder(file)
        .cluster_size(OVERLAY_CLUSTER as usize)
        .size(base.size() / SECTOR * SECTOR)
        .create_open(DenyImplicitOpenGate::default(), |file| {
            Ok(Qcow2::builder(file).backing(None).write(true))
        })?;
    image.set_backing(Some(base));
    Ok(Layer::new(image))
}

impl Backend for Image {
    fn read_bytes(&self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        self.top.read(bytes, offset)
    }

    fn write_bytes(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.top.write(bytes, offset)
    }

    fn write_back(&self) -> io::Result<()> {
        self.top.flush()
    }

    fn sync(&self) -> io::Result<()> {
        if self.is_ephemeral {
            return Ok(());
        }
        // A table must not reach the disk before the clusters that it points to.
        self.top.sync()?;
        self.top.flush()?;
        self.top.sync()
    }

    fn next_data(&self, mut offset: u64) -> Option<u64> {
        const MOST_SKIPPED: usize = 4096;
        for _ in 0..MOST_SKIPPED {
            match self.top.get_mapping(offset, self.size() - offset) {
                Ok((Mapping::Zero { .. }, length)) => offset += length,
                Ok((Mapping::Eof { .. }, _)) => return None,
                _ => break,
            }
        }
        Some(offset)
    }
}
