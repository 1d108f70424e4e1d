//! An ELF file's identity, symbols and unwind sections.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use object::elf::{self, FileHeader32, FileHeader64};
use object::read::elf::{FileHeader, SectionHeader, SectionTable};
use object::{LittleEndian as LE, ReadRef};

use super::image::{self, Bounded};
use super::table::Table;
use vpmu_base::elf::{self as head, Head, PAGE};

const MOST_SECTIONS: usize = 4096;
const LARGEST_NOTES: u64 = 16 << 10;

/// A section's link-time addresses and its contents.
type Section = (Range<u64>, Arc<[u8]>);

/// The two IDs that a file answers to. Whoever saw only its first page may have missed the build ID.
#[derive(Clone, Debug)]
pub(super) struct Identity {
    pub(super) id: Vec<u8>,
    pub(super) digest: Vec<u8>,
}

impl Identity {
    /// Reads no more of the file than it takes.
    pub(super) fn of(path: &Path) -> Option<Self> {
        Binary::read(&image::open(path)?, Depth::Identity).map(|binary| binary.identity)
    }

    pub(super) fn is(&self, id: &[u8]) -> bool {
        self.id == id || self.digest == id
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Depth {
    Identity,
    Everything,
}

/// What a profiler needs of a program, a library or a kernel.
///
/// A table or section above 256 MiB counts as absent, as do all of a file with over 4096 sections.
#[derive(Debug)]
pub struct Binary {
    identity: Identity,
    head: Head,
    symbols: Table,
    text: Option<Range<u64>>,
    eh_frame: Option<Section>,
    eh_frame_hdr: Option<Section>,
}

impl Binary {
    /// Returns `None` for anything but a regular file that holds loadable ELF.
    pub fn open(path: &Path) -> Option<Self> {
        Self::read(&image::open(path)?, Depth::Everything)
    }

    /// The same for a file in memory, such as a vDSO.
    pub fn from_bytes(image: &[u8]) -> Option<Self> {
        Self::read(image, Depth::Everything)
    }

    fn read<'a>(data: impl ReadRef<'a>, depth: Depth) -> Option<Self> {
        let page = data
            .read_bytes_at(0, data.len().ok()?.min(PAGE as u64))
            .ok()?;
        let head = Head::parse(page)?;
        let mut binary = Self {
            identity: Identity {
                id: head.id().into(),
                digest: head::digest(page),
            },
            head,
            symbols: Table::default(),
            text: None,
            eh_frame: None,
            eh_frame_hdr: None,
        };
        if binary.is_64_bit() {
            binary.read_sections::<FileHeader64<LE>>(Bounded(data), depth);
        } else {
            binary.read_sections::<FileHeader32<LE>>(Bounded(data), depth);
        }
        Some(binary)
    }

    fn read_sections<'a, Elf: FileHeader<Endian = LE>>(
        &mut self,
        data: impl ReadRef<'a>,
        depth: Depth,
    ) {
        let sections = Elf::parse(data).and_then(|header| header.sections(LE, data));
        let Some(sections) = sections.ok().filter(|all| all.len() <= MOST_SECTIONS) else {
            return;
        };
        if self.identity.id == self.identity.digest {
            // A kernel's notes lie far beyond its first page.
            let small = sections
                .iter()
                .filter(|section| section.sh_size(LE).into() <= LARGEST_NOTES);
            let mut notes = small.filter_map(|section| section.notes(LE, data).ok()?);
            if let Some(id) = notes.find_map(head::build_id) {
                self.identity.id = id;
            }
        }
        if depth == Depth::Everything {
            self.symbols = Table::read(&sections, data).unwrap_or_default();
            let text = sections.section_by_name(LE, b".text");
            self.text = text.and_then(|(_, section)| addresses(section));
            self.eh_frame = contents(&sections, data, ".eh_frame");
            self.eh_frame_hdr = contents(&sections, data, ".eh_frame_hdr");
        }
    }

    /// Its GNU build ID, else the digest of [`Head::id`].
    pub fn id(&self) -> &[u8] {
        &self.identity.id
    }

    /// The demangled name of the function at `address`, counted from [`Self::base_address`].
    pub fn name(&self, address: u64) -> Option<String> {
        self.symbols.name(self.base_address().checked_add(address)?)
    }

    /// The link-time address of its lowest segment's page.
    pub fn base_address(&self) -> u64 {
        self.head.lowest()
    }

    /// Whether it is ELF64.
    pub fn is_64_bit(&self) -> bool {
        self.head.is_64_bit()
    }

    /// The link-time addresses of `.text`.
    pub fn text(&self) -> Option<Range<u64>> {
        self.text.clone()
    }

    /// The link-time addresses and the contents of `.eh_frame`.
    pub fn eh_frame(&self) -> Option<(Range<u64>, Arc<[u8]>)> {
        self.eh_frame.clone()
    }

    /// The link-time addresses and the contents of `.eh_frame_hdr`.
    pub fn eh_frame_hdr(&self) -> Option<(Range<u64>, Arc<[u8]>)> {
        self.eh_frame_hdr.clone()
    }

    pub(super) fn identity(&self) -> &Identity {
        &self.identity
    }

    /// Whether it is not stripped.
    pub(super) fn has_full_symbols(&self) -> bool {
        self.symbols.is_full()
    }

    /// Whether no other file of this build could add anything.
    pub(super) fn is_complete(&self) -> bool {
        self.symbols.is_full() && self.eh_frame.is_some()
    }

    /// Fills its gaps from another file of the same build.
    pub(super) fn absorb(&mut self, other: Self) {
        if other.symbols.is_better_than(&self.symbols) {
            self.symbols = other.symbols;
        }
        self.text = self.text.take().or(other.text);
        self.eh_frame = self.eh_frame.take().or(other.eh_frame);
        self.eh_frame_hdr = self.eh_frame_hdr.take().or(other.eh_frame_hdr);
    }
}

pub(super) fn addresses(section: &impl SectionHeader<Endian = LE>) -> Option<Range<u64>> {
    let start: u64 = section.sh_addr(LE).into();
    Some(start..start.checked_add(section.sh_size(LE).into())?)
}

fn contents<'a, Elf: FileHeader<Endian = LE>, R: ReadRef<'a>>(
    sections: &SectionTable<'a, Elf, R>,
    data: R,
    name: &str,
) -> Option<Section> {
    let (_, section) = sections.section_by_name(LE, name.as_bytes())?;
    // A debug file keeps the headers of sections whose contents it lacks.
    if section.sh_type(LE) == elf::SHT_NOBITS {
        return None;
    }
    Some((addresses(section)?, section.data(LE, data).ok()?.into()))
}
