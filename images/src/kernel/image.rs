//! Reading kernel files. The bzImage's fields are in Linux's `Documentation/arch/x86/boot.rst`.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use memchr::memmem;
use object::LittleEndian;
use object::elf::{EM_X86_64, FileHeader64};
use object::read::ReadCache;
use object::read::elf::{FileHeader, ProgramHeader};

use super::compression::{self, ELF};

const SECTOR: u64 = 512;
const SETUP_SECTS: usize = 0x1f1;
const HEADER: usize = 0x202;
const VERSION: usize = 0x206;
const KERNEL_VERSION: usize = 0x20e;
const XLOADFLAGS: usize = 0x236;
const PAYLOAD_OFFSET: usize = 0x248;
const PAYLOAD_LENGTH: usize = 0x24c;
const XLF_KERNEL_64: u16 = 1;
/// The first protocol with `xloadflags`, from Linux 3.8.
const OLDEST_VERSION: u16 = 0x20c;
/// The header and the version string that it points to lie within this many bytes.
const SETUP_LIMIT: u64 = 0x11000;

/// What is wrong with a kernel file.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error("it is not a Linux kernel for x86-64; use a bzImage or vmlinux, as in /boot/vmlinuz-*")]
    Foreign,
    #[error("it is truncated, at {actual} of {expected} bytes; copy or download it again")]
    Truncated { actual: u64, expected: u64 },
    #[error("it does not unpack ({0}); copy it again, or use the vmlinux from its build")]
    Corrupt(io::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Format {
    /// The compressed ELF file lies at `payload`.
    BzImage {
        payload: Range<u64>,
    },
    Elf,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Image {
    pub(super) format: Format,
    pub(super) release: String,
}

impl Image {
    pub(super) fn identify(path: &Path) -> Result<Self, Error> {
        let mut file = File::open(path)?;
        let size = file.metadata()?.len();
        let mut bytes = Vec::new();
        (&file).take(SETUP_LIMIT).read_to_end(&mut bytes)?;
        if !bytes.starts_with(ELF) {
            return Self::from_setup(&bytes, size);
        }
        let end = elf_end(&bytes).ok_or(Error::Foreign)?;
        check_size(size, end)?;
        // Debug information, which may be most of the file, lies beyond the segments.
        let rest = end.saturating_sub(bytes.len() as u64);
        file.by_ref().take(rest).read_to_end(&mut bytes)?;
        const BANNER: &[u8] = b"Linux version ";
        let release = memmem::find_iter(&bytes, BANNER)
            .find_map(|at| release(&bytes[at + BANNER.len()..]))
            .ok_or(Error::Foreign)?;
        let format = Format::Elf;
        Ok(Self { format, release })
    }

    fn from_setup(setup: &[u8], size: u64) -> Result<Self, Error> {
        let word = |at| field(setup, at).map(u16::from_le_bytes);
        let long = |at| field(setup, at).map(u32::from_le_bytes).map(u64::from);
        if field(setup, HEADER)? != *b"HdrS"
            || word(VERSION)? < OLDEST_VERSION
            || word(XLOADFLAGS)? & XLF_KERNEL_64 == 0
        {
            return Err(Error::Foreign);
        }
        let setup_sectors = match field(setup, SETUP_SECTS)? {
            [0] => 4,
            [sectors] => u64::from(sectors),
        };
        let start = (1 + setup_sectors) * SECTOR + long(PAYLOAD_OFFSET)?;
        let payload = start..start + long(PAYLOAD_LENGTH)?;
        check_size(size, payload.end)?;

        let version = setup.get(SECTOR as usize + usize::from(word(KERNEL_VERSION)?)..);
        Ok(Self {
            format: Format::BzImage { payload },
            release: version.and_then(release).ok_or(Error::Foreign)?,
        })
    }
}

/// The ELF file in a bzImage's `payload`.
pub(super) fn unpack(path: &Path, payload: &Range<u64>) -> Result<Vec<u8>, Error> {
    let mut packed = vec![0; (payload.end - payload.start) as usize];
    File::open(path)?.read_exact_at(&mut packed, payload.start)?;
    compression::unpack_elf(&packed).map_err(Error::Corrupt)
}

/// Whether an ELF kernel has the note `XEN_ELFNOTE_PHYS32_ENTRY`.
pub(crate) fn has_pvh_entry(path: &Path) -> bool {
    const PHYS32_ENTRY: u32 = 18;
    let search = || {
        let file = &ReadCache::new(File::open(path).ok()?);
        let header = FileHeader64::<LittleEndian>::parse(file).ok()?;
        let segments = header.program_headers(LittleEndian, file).ok()?;
        let found = (segments.iter())
            .filter_map(|segment| segment.notes(LittleEndian, file).ok()?)
            .flat_map(|notes| notes.map_while(Result::ok))
            .any(|note| note.name() == b"Xen" && note.n_type(LittleEndian).0 == PHYS32_ENTRY);
        Some(found)
    };
    search().unwrap_or(false)
}

/// Where the segments of an x86-64 ELF file end.
fn elf_end(start: &[u8]) -> Option<u64> {
    let header = FileHeader64::<LittleEndian>::parse(start).ok()?;
    let segments = header.program_headers(LittleEndian, start).ok()?;
    let ranges = segments.iter().map(|it| it.file_range(LittleEndian));
    let end = ranges.map(|(at, size)| at.saturating_add(size)).max();
    end.filter(|_| header.e_machine(LittleEndian) == EM_X86_64)
}

fn field<const N: usize>(setup: &[u8], at: usize) -> Result<[u8; N], Error> {
    let bytes = setup.get(at..).and_then(<[u8]>::first_chunk);
    bytes.copied().ok_or(Error::Foreign)
}

fn check_size(actual: u64, expected: u64) -> Result<(), Error> {
    match actual < expected {
        true => Err(Error::Truncated { actual, expected }),
        false => Ok(()),
    }
}

/// The first word of a version string, if it is plausible. It becomes part of file names.
fn release(version: &[u8]) -> Option<String> {
    let word = version.split(|byte| b" \0".contains(byte)).next()?;
    let plausible = word.first()?.is_ascii_digit()
        && word.len() <= 64
        && word.iter().all(|&it| it.is_ascii_graphic() && it != b'/');
    plausible.then(|| String::from_utf8_lossy(word).into())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn setup() -> Vec<u8> {
        let mut setup = vec![0; 0x400];
        let mut put = |at: usize, bytes: &[u8]| setup[at..][..bytes.len()].copy_from_slice(bytes);
        put(SETUP_SECTS, &[1]);
        put(HEADER, b"HdrS");
        put(VERSION, &[0x0f, 2]);
        put(KERNEL_VERSION, &[0, 1]);
        put(XLOADFLAGS, &[1]);
        put(PAYLOAD_OFFSET, &[0x10]);
        put(PAYLOAD_LENGTH, &[0x20]);
        put(0x300, b"6.12.1+x-amd64 (someone) #1");
        setup
    }

    #[test]
    fn a_bzimage_gives_its_release_and_payload() {
        let image = Image::from_setup(&setup(), 0x430).unwrap();
        let payload = 0x410..0x430;
        assert_eq!(image.release, "6.12.1+x-amd64");
        assert_eq!(image.format, Format::BzImage { payload });
        let short = Image::from_setup(&setup(), 0x42f);
        assert!(matches!(short, Err(Error::Truncated { .. })));
    }

    #[test]
    fn other_files_are_foreign() {
        for path in ["/dev/null", "/dev/zero", "/bin/sh"] {
            let image = Image::identify(path.as_ref());
            assert!(matches!(image, Err(Error::Foreign)), "{path}");
        }
    }

    #[test]
    fn a_release_cannot_leave_its_folder() {
        assert_eq!(release(b"6/../../x "), None);
        assert_eq!(release(b"%s (%s)"), None);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_header_panics(
            damage in proptest::collection::vec((SETUP_SECTS..0x250, any::<u8>()), 0..16),
            length in 0x200..=0x400usize,
            size: u64,
        ) {
            let mut setup = setup();
            damage.into_iter().for_each(|(at, byte)| setup[at] = byte);
            let _ = Image::from_setup(&setup[..length], size);
        }
    }
}
