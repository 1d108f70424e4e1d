//! Loads a kernel and what it expects to find, and sets the first vCPU up to enter it.

mod acpi;
mod entry;
mod image;
mod linux;
mod multiboot;

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

pub(crate) use entry::Entry;
pub(crate) use image::Kernel;
pub use image::KernelKind;

use crate::error::BootError as Error;
use crate::memory::{self, ACPI, CMDLINE, CONVENTIONAL_END, MIB, PCI_ECAM};

/// Linux's limit on x86, with the closing NUL.
const CMDLINE_SIZE: usize = 2048;
const PAGE_SIZE: u64 = 4096;
/// The lowest limit that a 64-bit Linux puts on its initial RAM disk's address.
const INITRD_END: u64 = 2 << 30;

fn unreadable(what: &'static str, path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::Unreadable {
        what,
        path: path.into(),
        cause,
    }
}

/// Opens a regular file and gives its length.
pub(crate) fn open(path: &Path) -> io::Result<(File, u64)> {
    // Checked first, since opening a FIFO would block.
    let metadata = path.metadata()?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    Ok((File::open(path)?, metadata.len()))
}

/// What a machine boots. The files stay open, for its reboots and snapshots.
pub(crate) struct Boot {
    pub(crate) kernel: Kernel,
    pub(crate) initrd: Option<Initrd>,
    pub(crate) cmdline: String,
}

pub(crate) struct Initrd {
    path: PathBuf,
    pub(crate) file: File,
    size: u64,
}

impl Boot {
    pub(crate) fn open(kernel: &Path, initrd: Option<&Path>, cmdline: &str) -> Result<Self, Error> {
        let kernel = Kernel::open(kernel)?;
        if cmdline.len() >= CMDLINE_SIZE {
            return Err(Error::LongCmdline {
                length: cmdline.len(),
                limit: CMDLINE_SIZE - 1,
            });
        }
        let open_initrd = |path: &Path| {
            let (file, size) = open(path).map_err(unreadable("initrd", path))?;
            let path = path.into();
            Ok(Initrd { path, file, size })
        };
        Ok(Self {
            initrd: initrd.map(open_initrd).transpose()?,
            cmdline: cmdline.into(),
            kernel,
        })
    }

    /// Fills the guest's memory, which must be zeros.
    pub(crate) fn load(&self, memory: &GuestMemoryMmap, cpus: u8) -> Result<Entry, Error> {
        let kernel = &self.kernel;
        let initrd_size = self.initrd.as_ref().map_or(0, |initrd| initrd.size);
        let room = memory::low_end(memory).min(INITRD_END);
        let needs = kernel.end().saturating_add(initrd_size + PAGE_SIZE);
        if needs > room {
            let needs = needs.div_ceil(MIB);
            return Err(Error::NoRoom { needs });
        }

        kernel.load(memory)?;
        let start = (room - initrd_size) / PAGE_SIZE * PAGE_SIZE;
        if let Some(Initrd { path, file, size }) = &self.initrd {
            copy_in(memory, start, file, 0..*size).map_err(unreadable("initrd", path))?;
        }
        let initrd = self.initrd.as_ref().map(|_| start..start + initrd_size);
        write_low(memory, CMDLINE, self.cmdline.as_bytes());
        write_low(memory, ACPI.start, &acpi::tables(cpus));

        let entry = match kernel.kind() {
            KernelKind::Multiboot => multiboot::prepare(memory, kernel, initrd),
            _ => linux::prepare(memory, kernel, initrd),
        };
        entry.write_tables(memory);
        Ok(entry)
    }
}

fn copy_in(
    memory: &GuestMemoryMmap,
    address: u64,
    mut file: &File,
    part: Range<u64>,
) -> io::Result<()> {
    if part.is_empty() {
        return Ok(());
    }
    file.seek(SeekFrom::Start(part.start))?;
    let size = (part.end - part.start) as usize;
    (memory.read_exact_volatile_from(GuestAddress(address), &mut file, size))
        .map_err(io::Error::other)
}

fn write_low(memory: &GuestMemoryMmap, address: u64, bytes: &[u8]) {
    memory
        .write_slice(bytes, GuestAddress(address))
        .expect("every machine has its first MiB");
}

/// The E820 types, which multiboot shares.
#[derive(Clone, Copy)]
enum Usage {
    Ram = 1,
    Reserved = 2,
}

fn memory_map(memory: &GuestMemoryMmap) -> Vec<(Range<u64>, Usage)> {
    let mut map = vec![
        (0..CONVENTIONAL_END, Usage::Ram),
        (ACPI.start..MIB, Usage::Reserved),
        (PCI_ECAM, Usage::Reserved),
    ];
    map.extend(memory::ram(memory).map(|ram| (ram.start.max(MIB)..ram.end, Usage::Ram)));
    map.sort_by_key(|(range, _)| range.start);
    map
}

#[cfg(test)]
mod tests;
