//! Recognises a kernel file, and finds the parts of it to load.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use linux_loader::loader::bootparam::{XLF_KERNEL_64, setup_header};
use object::read::ReadCache;
use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian, elf};
use vm_memory::{ByteValued, GuestMemoryMmap};

use super::{Error, copy_in, multiboot, open, unreadable};
use crate::memory::{ACPI, MIB};

const SETUP_HEADER: usize = 0x1f1;
const SECTOR: u64 = 512;
/// A bzImage's 64-bit entry, from the start of its protected-mode code.
const ENTRY_64: u64 = 0x200;

/// The formats that a machine can boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KernelKind {
    /// Compressed Linux, which chooses its own random address.
    BzImage,
    /// Linux's `vmlinux`.
    LinuxElf,
    /// Any other 64-bit ELF kernel. It is entered as Linux is.
    BareElf,
    /// A multiboot 1 kernel, entered in flat 32-bit mode.
    Multiboot,
}

impl KernelKind {
    /// Checks that the file is a whole kernel, and says of which kind.
    pub fn probe(path: &Path) -> Result<Self, crate::error::Error> {
        Ok(Kernel::open(path)?.kind())
    }

    /// Whether it is Linux.
    pub fn is_linux(self) -> bool {
        matches!(self, Self::BzImage | Self::LinuxElf)
    }
}

/// A part of the file, and where it goes.
pub(super) struct Segment {
    pub(super) offset: u64,
    pub(super) file_size: u64,
    pub(super) address: u64,
    pub(super) memory_size: u64,
}

pub(super) struct Image {
    pub(super) kind: KernelKind,
    pub(super) segments: Vec<Segment>,
    pub(super) entry: u64,
    pub(super) setup_header: Option<setup_header>,
}

pub(super) enum Flaw {
    Truncated { needs: u64 },
    Foreign(&'static str),
}

pub(crate) struct Kernel {
    path: PathBuf,
    pub(crate) file: File,
    pub(super) image: Image,
}

impl Kernel {
    pub(crate) fn open(path: &Path) -> Result<Self, Error> {
        let (file, size) = open(path).map_err(unreadable("kernel", path))?;
        let mut head = Vec::new();
        let mut start = (&file).take(multiboot::SEARCH_LIMIT);
        start
            .read_to_end(&mut head)
            .map_err(unreadable("kernel", path))?;

        let path = path.to_owned();
        match recognise(&file, &head, size).and_then(|image| image.checked(size)) {
            Ok(image) => Ok(Self { path, file, image }),
            Err(Flaw::Foreign(why)) => Err(Error::Foreign { path, why }),
            Err(Flaw::Truncated { needs }) => Err(Error::Truncated {
                path,
                has: size,
                needs,
            }),
        }
    }

    pub(crate) fn kind(&self) -> KernelKind {
        self.image.kind
    }

    /// The end of the memory that the kernel takes before it can read the memory map.
    pub(super) fn end(&self) -> u64 {
        let segments = self.image.segments.iter();
        let ends = segments.map(|part| {
            part.address
                .saturating_add(part.memory_size.max(part.file_size))
        });
        let unpacked = (self.image.setup_header)
            .map(|header| header.pref_address.saturating_add(header.init_size.into()));
        ends.chain(unpacked).max().unwrap_or(0)
    }

    pub(super) fn load(&self, memory: &GuestMemoryMmap) -> Result<(), Error> {
        let load = |segment: &Segment| {
            let part = segment.offset..segment.offset + segment.file_size;
            copy_in(memory, segment.address, &self.file, part)
        };
        let loaded = self.image.segments.iter().try_for_each(load);
        loaded.map_err(unreadable("kernel", &self.path))
    }
}

impl Image {
    fn checked(self, file_size: u64) -> Result<Self, Flaw> {
        let ends = self
            .segments
            .iter()
            .map(|part| part.offset.saturating_add(part.file_size));
        match ends.max() {
            None => Err(Flaw::Foreign("it has nothing to load")),
            Some(needs) if needs > file_size => Err(Flaw::Truncated { needs }),
            _ if self.segments.iter().any(|part| part.address < ACPI.end) => Err(Flaw::Foreign(
                "it loads below 1 MiB, where the boot information is",
            )),
            _ => Ok(self),
        }
    }
}

fn recognise(file: &File, head: &[u8], size: u64) -> Result<Image, Flaw> {
    let has = |offset: usize, magic: &[u8]| head.get(offset..offset + magic.len()) == Some(magic);
    let multiboot = multiboot::Header::find(head);
    if let Some(image) = multiboot
        .as_ref()
        .and_then(|header| header.own_layout(size))
    {
        return image;
    }
    if has(0, b"\x7fELF\x01") {
        return parse_elf::<elf::FileHeader32<LittleEndian>>(file, size, multiboot.is_some());
    }
    if has(0, b"\x7fELF") {
        return parse_elf::<elf::FileHeader64<LittleEndian>>(file, size, multiboot.is_some());
    }
    if has(0x202, b"HdrS") {
        return parse_bzimage(head);
    }
    Err(Flaw::Foreign(match () {
        () if head.is_empty() => "the file is empty",
        () if has(0x38, b"ARM\x64") => "it is built for arm64",
        () if has(0, b"\x1f\x8b") || has(0, b"\x28\xb5\x2f\xfd") || has(0, b"\xfd7zXZ") => {
            "it is a compressed file, perhaps an initrd"
        }
        () => "it has no bzImage, ELF or multiboot header",
    }))
}

fn parse_bzimage(head: &[u8]) -> Result<Image, Flaw> {
    let end = SETUP_HEADER + size_of::<setup_header>();
    let bytes = head
        .get(SETUP_HEADER..end)
        .ok_or(Flaw::Truncated { needs: end as u64 })?;
    let mut header = setup_header::default();
    header.as_mut_slice().copy_from_slice(bytes);
    if header.version < 0x20c || header.xloadflags & XLF_KERNEL_64 == 0 {
        return Err(Flaw::Foreign("it is a 32-bit Linux, or older than 3.8"));
    }
    let size = u64::from(header.syssize) * 16;
    Ok(Image {
        kind: KernelKind::BzImage,
        segments: vec![Segment {
            offset: (u64::from(header.setup_sects) + 1) * SECTOR,
            file_size: size,
            address: MIB,
            memory_size: size,
        }],
        entry: MIB + ENTRY_64,
        setup_header: Some(header),
    })
}

fn parse_elf<Elf>(file: &File, size: u64, multiboot: bool) -> Result<Image, Flaw>
where
    Elf: FileHeader<Endian = LittleEndian>,
{
    const ENDIAN: LittleEndian = LittleEndian;
    const OTHER_CPU: Flaw = Flaw::Foreign("it is built for another kind of CPU");
    const PROGRAM: Flaw = Flaw::Foreign("it is an ordinary program, which belongs after `--`");

    let needs = size_of::<Elf>() as u64;
    if size < needs {
        return Err(Flaw::Truncated { needs });
    }
    let data = &ReadCache::new(file);
    let header = Elf::parse(data).map_err(|_| OTHER_CPU)?;
    if ![elf::EM_386, elf::EM_X86_64].contains(&header.e_machine(ENDIAN)) {
        return Err(OTHER_CPU);
    }
    let table = u64::from(header.e_phnum(ENDIAN)) * u64::from(header.e_phentsize(ENDIAN));
    let needs = table.saturating_add(header.e_phoff(ENDIAN).into());
    let headers = header
        .program_headers(ENDIAN, data)
        .map_err(|_| match needs > size {
            true => Flaw::Truncated { needs },
            false => Flaw::Foreign("its ELF headers are damaged"),
        })?;

    let (mut segments, mut linux) = (Vec::new(), false);
    let virtual_entry: u64 = header.e_entry(ENDIAN).into();
    let mut entry = virtual_entry;
    for part in headers {
        if let Ok(Some(mut notes)) = part.notes(ENDIAN, data) {
            while let Ok(Some(note)) = notes.next() {
                linux |= note.name() == b"Linux";
                if note.name() == elf::ELF_NOTE_GNU && note.n_type(ENDIAN) == elf::NT_GNU_ABI_TAG {
                    return Err(PROGRAM);
                }
            }
        }
        let segment = Segment {
            offset: part.p_offset(ENDIAN).into(),
            file_size: part.p_filesz(ENDIAN).into(),
            address: part.p_paddr(ENDIAN).into(),
            memory_size: part.p_memsz(ENDIAN).into(),
        };
        match part.p_type(ENDIAN) {
            elf::PT_INTERP => return Err(PROGRAM),
            elf::PT_LOAD if segment.memory_size > 0 => {
                let into_segment = virtual_entry.wrapping_sub(part.p_vaddr(ENDIAN).into());
                if into_segment < segment.memory_size {
                    entry = segment.address.wrapping_add(into_segment);
                }
                segments.push(segment);
            }
            _ => {}
        }
    }

    let kind = match (multiboot, header.is_type_64(), linux) {
        (true, ..) => KernelKind::Multiboot,
        (_, false, _) => return Err(Flaw::Foreign("it is 32-bit, and has no multiboot header")),
        (_, _, true) => KernelKind::LinuxElf,
        (_, _, false) => KernelKind::BareElf,
    };
    Ok(Image {
        kind,
        segments,
        entry,
        setup_header: None,
    })
}
