//! What the first page of an ELF file tells: which build it is, and how it is laid out in memory.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use object::elf::{self, FileHeader32, FileHeader64};
use object::read::elf::{FileHeader, NoteIterator, ProgramHeader};
use object::{LittleEndian as LE, ReadCache, ReadRef};
use sha2::{Digest, Sha256};

/// The size of a [`Head`].
pub const PAGE: usize = 4096;
const DIGEST_SIZE: usize = 20;
const LONGEST_BUILD_ID: usize = 64;

/// The first page of a program or library, which is all that a guest is sure to have mapped.
#[derive(Clone, Debug)]
pub struct Head {
    id: Vec<u8>,
    is_64_bit: bool,
    segments: Vec<Segment>,
    /// The address of the lowest segment's page.
    lowest: u64,
}

#[derive(Clone, Debug)]
struct Segment {
    offset: u64,
    size: u64,
    address: u64,
    is_executable: bool,
}

impl Head {
    /// Returns `None` unless this is the start of a little-endian ELF file with something to load.
    pub fn parse(first_page: &[u8]) -> Option<Self> {
        let page = padded(first_page);
        Self::parse_as::<FileHeader64<LE>>(&page)
            .or_else(|| Self::parse_as::<FileHeader32<LE>>(&page))
    }

    /// The head of a regular file.
    pub fn read(path: &Path) -> Option<Self> {
        let file = &open(path)?;
        Self::parse(
            file.read_bytes_at(0, file.len().ok()?.min(PAGE as u64))
                .ok()?,
        )
    }

    fn parse_as<Elf: FileHeader<Endian = LE>>(page: &[u8]) -> Option<Self> {
        let header = Elf::parse(page)
            .ok()
            .filter(|header| header.is_little_endian())?;
        let headers = header.program_headers(LE, page).ok()?;
        let segments: Vec<_> = (headers.iter())
            .filter(|header| header.p_type(LE) == elf::PT_LOAD)
            .map(|header| Segment {
                offset: header.p_offset(LE).into(),
                size: header.p_filesz(LE).into(),
                address: header.p_vaddr(LE).into(),
                is_executable: header.p_flags(LE).contains(elf::PF_X),
            })
            .collect();
        // A kernel's per-CPU segment is linked at 0, but never loaded there.
        let is_kernel = segments.iter().any(|segment| segment.address >> 63 == 1);
        let addresses = segments.iter().map(|segment| segment.address);
        let lowest = addresses
            .filter(|&address| address != 0 || !is_kernel)
            .min()?;
        let mut notes = headers
            .iter()
            .filter_map(|header| header.notes(LE, page).ok()?);
        Some(Self {
            id: notes.find_map(build_id).unwrap_or_else(|| digest(page)),
            is_64_bit: header.is_class_64(),
            segments,
            lowest: page_of(lowest),
        })
    }

    /// The GNU build ID if this page has it, else a digest of the page.
    pub fn id(&self) -> &[u8] {
        &self.id
    }

    /// Whether it is ELF64.
    pub fn is_64_bit(&self) -> bool {
        self.is_64_bit
    }

    /// The run-time address of the lowest segment's page, given that the page at `file_offset` is
    /// mapped executable at `start`.
    pub fn base(&self, start: u64, file_offset: u64) -> Option<u64> {
        // lld puts several segments in one page of the file, and maps it once for each.
        let segment = (self.segments.iter())
            .filter(|segment| {
                let end = segment.offset.saturating_add(segment.size);
                (page_of(segment.offset)..end).contains(&file_offset)
            })
            .min_by_key(|segment| !segment.is_executable)?;
        let linked = page_of(segment.address).checked_add(file_offset - page_of(segment.offset))?;
        start.checked_sub(linked.checked_sub(self.lowest)?)
    }

    /// Each executable segment's addresses, counted from [`Self::lowest`], and its offset in the file.
    pub fn code(&self) -> impl Iterator<Item = (Range<u64>, u64)> {
        let code = self.segments.iter().filter(|segment| segment.is_executable);
        code.filter_map(|segment| {
            let start = segment.address.checked_sub(self.lowest)?;
            Some((start..start.checked_add(segment.size)?, segment.offset))
        })
    }

    /// The link-time address of the lowest segment's page.
    pub fn lowest(&self) -> u64 {
        self.lowest
    }
}

/// Opens a regular file. It is read and not mapped, since a mapped file that shrinks raises SIGBUS.
pub fn open(path: &Path) -> Option<ReadCache<File>> {
    let open = |path: &Path, flags| {
        File::options()
            .read(true)
            .custom_flags(flags)
            .open(path)
            .ok()
    };
    let is_regular = |file: &File| file.metadata().is_ok_and(|metadata| metadata.is_file());
    // Merely opening a device can have effects, so pin the inode and look at it first.
    let pinned = open(path, libc::O_PATH).filter(is_regular)?;
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    let file = match Path::new("/proc/self/fd") {
        descriptors if descriptors.exists() => {
            open(&descriptors.join(pinned.as_raw_fd().to_string()), flags)
        }
        _ => open(path, flags).filter(is_regular),
    };
    file.map(ReadCache::new)
}

/// The GNU build ID among raw ELF notes, such as those of `/sys/kernel/notes`.
pub fn build_id_in_notes(notes: &[u8]) -> Option<Vec<u8>> {
    build_id(NoteIterator::<FileHeader32<LE>>::new(LE, 4, notes).ok()?)
}

/// The GNU build ID among parsed notes.
pub fn build_id<Elf: FileHeader<Endian = LE>>(notes: NoteIterator<Elf>) -> Option<Vec<u8>> {
    (notes.map_while(Result::ok))
        .find(|note| note.name() == elf::ELF_NOTE_GNU && note.n_type(LE) == elf::NT_GNU_BUILD_ID)
        .map(|note| note.desc())
        .filter(|id| (1..=LONGEST_BUILD_ID).contains(&id.len()))
        .map(Vec::from)
}

/// The ID of a file that has no build ID.
pub fn digest(first_page: &[u8]) -> Vec<u8> {
    Sha256::digest(padded(first_page))[..DIGEST_SIZE].into()
}

/// The page as a mapping of the file shows it.
fn padded(bytes: &[u8]) -> Vec<u8> {
    let mut page = bytes[..bytes.len().min(PAGE)].to_vec();
    page.resize(PAGE, 0);
    page
}

fn page_of(address: u64) -> u64 {
    address & !(PAGE as u64 - 1)
}
