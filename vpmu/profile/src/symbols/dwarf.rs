//! Source lines and inlined functions, from DWARF.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use addr2line::Context;
use gimli::SectionId;
use object::elf::FileHeader64;
use object::read::elf::FileHeader;
use object::{LittleEndian as LE, ReadRef};

use super::image::{self, Bounded, Sections};
use super::metered::{Meter, Metered};
use super::table::demangle;
use crate::recording::wire::{LONGEST_TEXT, MOST_POSITIONS};

/// Parsing all of a real file takes 2 to 10 reads for each byte that it has on disk.
const READS_PER_BYTE: usize = 32;
const FEWEST_READS: usize = 8 << 20;
const MOST_READS: usize = 128 << 20;

const WANTED: [SectionId; 10] = [
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugAranges,
    SectionId::DebugInfo,
    SectionId::DebugLine,
    SectionId::DebugLineStr,
    SectionId::DebugRanges,
    SectionId::DebugRngLists,
    SectionId::DebugStr,
    SectionId::DebugStrOffsets,
];

/// Where in the source one of the functions at an address is.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Line {
    /// Demangled.
    pub function: Option<String>,
    /// The source file, as the compiler named it.
    pub file: Option<String>,
    /// From 1, or 0 if unknown.
    pub number: u32,
}

impl Line {
    /// A known line of a known function.
    pub fn new(function: &str, file: &str, number: u32) -> Self {
        Self {
            function: Some(function.into()),
            file: Some(file.into()),
            number,
        }
    }
}

#[derive(Default)]
struct Parts {
    sections: HashMap<SectionId, Arc<[u8]>>,
    size_on_disk: usize,
}

impl Parts {
    fn read<'a, Elf: FileHeader<Endian = LE>>(file: &Sections<'a, Elf, impl ReadRef<'a>>) -> Self {
        let mut parts = Self::default();
        for id in WANTED {
            if let Some((bytes, size_on_disk)) = file.debug(id.name()) {
                parts.sections.insert(id, bytes.into());
                parts.size_on_disk += size_on_disk;
            }
        }
        parts
    }

    fn reader(&self, id: SectionId, meter: &Arc<Meter>) -> gimli::Result<Metered> {
        let bytes = self.sections.get(&id).cloned().unwrap_or_default();
        Ok(Metered::new(bytes, meter))
    }
}

/// One file's debug information. Each unit is parsed when an address first needs it.
pub(super) struct Dwarf {
    parts: Parts,
    /// The path and build ID of the file that `dwz` has moved shared parts to.
    pub(super) link: Option<(PathBuf, Vec<u8>)>,
    shared: Parts,
    parser: OnceLock<Parser>,
}

struct Parser {
    context: Option<Mutex<Context<Metered>>>,
    meter: Arc<Meter>,
}

impl fmt::Debug for Dwarf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes of DWARF", self.size())
    }
}

impl Dwarf {
    pub(super) fn read<'a, Elf: FileHeader<Endian = LE>>(
        file: &Sections<'a, Elf, impl ReadRef<'a>>,
    ) -> Option<Self> {
        let parts = Parts::read(file);
        let link = file.raw(".gnu_debugaltlink").and_then(|link| {
            let (path, id) = link.split_at(link.iter().position(|&byte| byte == 0)?);
            (id.len() > 1).then(|| (OsStr::from_bytes(path).into(), id[1..].into()))
        });
        (parts.sections.contains_key(&SectionId::DebugInfo)).then(|| Self {
            shared: Parts::default(),
            parser: OnceLock::new(),
            parts,
            link,
        })
    }

    /// Takes the shared parts from this file, if it is the one that [`Self::link`] names.
    pub(super) fn follow_link(&mut self, path: &Path) -> Option<()> {
        let data = image::open(path)?;
        let file = Sections::<FileHeader64<LE>, _>::parse(Bounded(&data))?;
        let id = file.build_id()?;
        self.link.take_if(|(_, wanted)| *wanted == id)?;
        self.shared = Parts::read(&file);
        Some(())
    }

    /// In memory.
    pub(super) fn size(&self) -> usize {
        let sections = (self.parts.sections.values()).chain(self.shared.sections.values());
        sections.map(|bytes| bytes.len()).sum()
    }

    /// Whether it has cost too much to read, so that further addresses get no lines.
    pub(super) fn was_given_up(&self) -> bool {
        (self.parser.get()).is_some_and(|parser| parser.meter.has_run_out())
    }

    fn parser(&self) -> Parser {
        let reads = READS_PER_BYTE * (self.parts.size_on_disk + self.shared.size_on_disk);
        let meter = Meter::new(reads.clamp(FEWEST_READS, MOST_READS));
        meter.enter();
        let context = || {
            let mut dwarf = gimli::Dwarf::load(|id| self.parts.reader(id, &meter))?;
            dwarf.load_sup(|id| self.shared.reader(id, &meter))?;
            Context::from_dwarf(dwarf)
        };
        Parser {
            context: context().ok().map(Mutex::new),
            meter,
        }
    }

    /// For a link-time address. The outermost function is first.
    pub(super) fn lines(&self, address: u64) -> Option<Vec<Line>> {
        let Parser { context, meter } = self.parser.get_or_init(|| self.parser());
        let context = context.as_ref()?.lock().ok()?;
        meter.enter();
        let mut frames = context.find_frames(address).skip_all_loads().ok()?;
        let clip = |text: &str| text[..text.floor_char_boundary(LONGEST_TEXT)].to_owned();
        let mut lines = Vec::new();
        while let Some(frame) = frames.next().ok()? {
            let name = frame.function.as_ref().and_then(|it| it.raw_name().ok());
            let (file, number) = frame.location.map_or((None, None), |it| (it.file, it.line));
            // Past the limit the outer ones give way, but for the function that they are all in.
            lines.truncate(MOST_POSITIONS - 1);
            lines.push(Line {
                function: name.map(|name| demangle(&clip(&name))),
                file: file.map(clip),
                number: number.unwrap_or(0),
            });
        }
        lines.reverse();
        Some(lines)
    }
}
