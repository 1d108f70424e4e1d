//! An ELF file's identity, symbols, debug information and unwind sections.

use std::ffi::CStr;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use object::elf::{FileHeader32, FileHeader64};
use object::read::elf::{FileHeader, SectionHeader};
use object::{LittleEndian as LE, ReadRef};
use vpmu_base::elf::{self as head, Head, PAGE};

use super::dwarf::{Dwarf, Line};
use super::go::{GoFrame, GoTable};
use super::image::{self, Bounded, Sections};
use super::table::Table;
use crate::inert;
use crate::recording::Object;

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

/// How much of a file to read.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Depth {
    Identity,
    AllButDwarf,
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
    /// From MiniDebugInfo, which has the functions that a stripped file does not export.
    more_symbols: Table,
    go: Option<GoTable>,
    pub(super) dwarf: Option<Dwarf>,
    /// The name and the CRC-32 of its debug file.
    pub(super) debug_link: Option<(String, u32)>,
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

    pub(super) fn read<'a>(data: impl ReadRef<'a>, depth: Depth) -> Option<Self> {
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
            more_symbols: Table::default(),
            go: None,
            dwarf: None,
            debug_link: None,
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
        let Some(file) = Sections::<Elf, _>::parse(data) else {
            return;
        };
        // A kernel's notes lie far beyond its first page.
        if self.identity.id == self.identity.digest
            && let Some(id) = file.build_id()
        {
            self.identity.id = id;
        }
        if depth == Depth::Identity {
            return;
        }
        let section = |name| Some((addresses(file.header(name)?)?, file.raw(name)?.into()));
        self.symbols = Table::read(&file.table, data).unwrap_or_default();
        self.more_symbols = mini_debug_info::<Elf>(file.raw(".gnu_debugdata")).unwrap_or_default();
        self.text = file.header(".text").and_then(addresses);
        self.eh_frame = section(".eh_frame");
        self.eh_frame_hdr = section(".eh_frame_hdr");
        let go = file
            .raw(".gopclntab")
            .or_else(|| file.raw(".data.rel.ro.gopclntab"));
        self.go = (go.zip(self.text())).and_then(|(table, text)| GoTable::parse(table, text.start));
        self.debug_link = file.raw(".gnu_debuglink").and_then(|link| {
            let name = CStr::from_bytes_until_nul(link).ok()?.to_str().ok()?;
            (!name.contains('/')).then_some((name.into(), u32::from_le_bytes(*link.last_chunk()?)))
        });
        if depth == Depth::Everything {
            self.dwarf = Dwarf::read(&file);
        }
    }

    /// Its GNU build ID, else the digest of [`Head::id`].
    pub fn id(&self) -> &[u8] {
        &self.identity.id
    }

    /// The demangled name of the function at `address`, counted from [`Self::base_address`].
    pub fn name(&self, address: u64) -> Option<String> {
        let address = self.base_address().checked_add(address)?;
        (self.go.as_ref().and_then(|go| go.name(address)))
            .or_else(|| self.symbols.name(address))
            .or_else(|| self.more_symbols.name(address))
    }

    /// Where `address` is in the source: first in the function that it belongs to, then in each
    /// function that is inlined there. It is empty if that is unknown.
    pub fn lines(&self, address: u64) -> Vec<Line> {
        let address = self.base_address().wrapping_add(address);
        let lines = self.dwarf.as_ref().and_then(|dwarf| dwarf.lines(address));
        (lines.filter(|lines| !lines.is_empty()))
            .unwrap_or_else(|| Vec::from_iter(self.go.as_ref().and_then(|go| go.line(address))))
    }

    /// What to tell the user, if [`Self::lines`] has had to give up. The text is inert.
    pub fn lack(&self, object: &Object) -> Option<String> {
        self.dwarf.as_ref().filter(|dwarf| dwarf.was_given_up())?;
        Some(inert(&format!(
            "some frames of {} lack their lines and inlined functions, since its debug information \
             is damaged or takes too long to read",
            object.path
        )))
    }

    /// How to find the caller, if `address` is in a Go function.
    pub fn go_frame(&self, address: u64) -> Option<GoFrame> {
        self.go
            .as_ref()?
            .frame(self.base_address().checked_add(address)?)
    }

    /// Whether its own symbol table has `address`, so that any other tool can name that.
    pub(crate) fn has_symbol(&self, address: u64) -> bool {
        (self.symbols.name(self.base_address().wrapping_add(address))).is_some()
    }

    pub(crate) fn build_id(&self) -> Option<&[u8]> {
        (self.identity.id != self.identity.digest).then_some(self.id())
    }

    pub(crate) fn head(&self) -> &Head {
        &self.head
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
        self.symbols.is_full() || self.go.is_some()
    }

    /// Whether it is a program or library itself, and not only the debug file of one.
    pub(super) fn has_unwind_tables(&self) -> bool {
        self.eh_frame.is_some() || self.go.is_some()
    }

    /// Whether no other file of this build could add anything.
    pub(super) fn is_complete(&self) -> bool {
        self.has_full_symbols() && self.has_unwind_tables() && self.dwarf.is_some()
    }

    /// Fills its gaps from another file of the same build.
    pub(super) fn absorb(&mut self, other: Self) {
        if other.symbols.is_better_than(&self.symbols) {
            self.symbols = other.symbols;
        }
        if other.more_symbols.is_better_than(&self.more_symbols) {
            self.more_symbols = other.more_symbols;
        }
        self.go = self.go.take().or(other.go);
        self.dwarf = self.dwarf.take().or(other.dwarf);
        self.text = self.text.take().or(other.text);
        self.eh_frame = self.eh_frame.take().or(other.eh_frame);
        self.eh_frame_hdr = self.eh_frame_hdr.take().or(other.eh_frame_hdr);
    }
}

pub(super) fn addresses(section: &impl SectionHeader<Endian = LE>) -> Option<Range<u64>> {
    let start: u64 = section.sh_addr(LE).into();
    Some(start..start.checked_add(section.sh_size(LE).into())?)
}

/// The symbols of the ELF file that is packed into a section.
fn mini_debug_info<Elf: FileHeader<Endian = LE>>(packed: Option<&[u8]>) -> Option<Table> {
    let image = image::unpack(lzma_rust2::XzReader::new(packed?, false), packed?)?;
    let file = Sections::<Elf, _>::parse(&image[..])?;
    Table::read(&file.table, file.data)
}
