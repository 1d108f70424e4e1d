//! Reads parts of a file that a guest may have written, and may be changing.

use std::io::Read;
use std::ops::Range;
use std::path::Path;

use flate2::bufread::ZlibDecoder;
use object::elf::{FileHeader32, FileHeader64};
use object::read::elf::{CompressionHeader, FileHeader, SectionHeader, SectionTable};
use object::{LittleEndian as LE, ReadRef, elf};
use ruzstd::decoding::StreamingDecoder;
pub(super) use vpmu_base::elf::open;

/// No larger table or section is read. A sparse file can claim any size.
const LARGEST_PART: u64 = 256 << 20;
const MOST_SECTIONS: usize = 4096;
const LARGEST_NOTES: u64 = 16 << 10;
/// Real debug information shrinks to a third or a tenth.
const HIGHEST_RATIO: u64 = 64;

/// Refuses reads beyond [`LARGEST_PART`].
#[derive(Clone, Copy)]
pub(super) struct Bounded<R>(pub(super) R);

impl<'a, R: ReadRef<'a>> ReadRef<'a> for Bounded<R> {
    fn len(self) -> Result<u64, ()> {
        self.0.len()
    }

    fn read_bytes_at(self, offset: u64, size: u64) -> Result<&'a [u8], ()> {
        if size > LARGEST_PART {
            return Err(());
        }
        self.0.read_bytes_at(offset, size)
    }

    fn read_bytes_at_until(self, range: Range<u64>, delimiter: u8) -> Result<&'a [u8], ()> {
        self.0.read_bytes_at_until(range, delimiter)
    }
}

/// A file's sections, by name.
pub(super) struct Sections<'a, Elf: FileHeader, R: ReadRef<'a>> {
    pub(super) table: SectionTable<'a, Elf, R>,
    pub(super) data: R,
}

impl<'a, Elf: FileHeader<Endian = LE>, R: ReadRef<'a>> Sections<'a, Elf, R> {
    pub(super) fn parse(data: R) -> Option<Self> {
        let table = Elf::parse(data).ok()?.sections(LE, data).ok()?;
        (table.len() <= MOST_SECTIONS).then_some(Self { table, data })
    }

    pub(super) fn header(&self, name: &str) -> Option<&'a Elf::SectionHeader> {
        Some(self.table.section_by_name(LE, name.as_bytes())?.1)
    }

    /// A section's bytes as they are in the file.
    pub(super) fn raw(&self, name: &str) -> Option<&'a [u8]> {
        // A debug file keeps the headers of sections whose contents it lacks.
        let header = self
            .header(name)
            .filter(|it| it.sh_type(LE) != elf::SHT_NOBITS)?;
        header.data(LE, self.data).ok()
    }

    /// A section of DWARF, unpacked, and its size in the file.
    pub(super) fn debug(&self, name: &str) -> Option<(Vec<u8>, usize)> {
        let Some(raw) = self.raw(name) else {
            // GNU's older form: `ZLIB`, the size, and the stream.
            let stream = self.raw(&format!(".z{}", name.get(1..)?))?.get(12..)?;
            return Some((unpack(ZlibDecoder::new(stream), stream)?, stream.len()));
        };
        let Some((header, ..)) = self.header(name)?.compression(LE, self.data).ok()? else {
            return Some((raw.into(), raw.len()));
        };
        let stream = raw.get(size_of_val(header)..)?;
        let bytes = match header.ch_type(LE) {
            elf::ELFCOMPRESS_ZLIB => unpack(ZlibDecoder::new(stream), stream),
            elf::ELFCOMPRESS_ZSTD => unpack(StreamingDecoder::new(stream).ok()?, stream),
            _ => None,
        };
        Some((bytes?, raw.len()))
    }

    /// The GNU build ID in any of its notes.
    pub(super) fn build_id(&self) -> Option<Vec<u8>> {
        let small = (self.table.iter()).filter(|it| it.sh_size(LE).into() <= LARGEST_NOTES);
        let mut notes = small.filter_map(|section| section.notes(LE, self.data).ok()?);
        notes.find_map(vpmu_base::elf::build_id)
    }
}

/// All that `decoder` makes of `stream`, unless that is too much.
pub(super) fn unpack(decoder: impl Read, stream: &[u8]) -> Option<Vec<u8>> {
    let limit = (stream.len() as u64 * HIGHEST_RATIO).clamp(1 << 20, LARGEST_PART);
    let mut bytes = Vec::new();
    decoder.take(limit + 1).read_to_end(&mut bytes).ok()?;
    (bytes.len() as u64 <= limit).then_some(bytes)
}

/// The GNU build ID of any ELF file, even of one that holds nothing but DWARF.
pub fn build_id_of(path: &Path) -> Option<Vec<u8>> {
    let file = open(path)?;
    let wide = Sections::<FileHeader64<LE>, _>::parse(Bounded(&file)).and_then(|it| it.build_id());
    wide.or_else(|| Sections::<FileHeader32<LE>, _>::parse(Bounded(&file))?.build_id())
}
