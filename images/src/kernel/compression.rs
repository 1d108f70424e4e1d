//! The compression formats of kernels and modules.

use std::io::{self, Read};

/// No kernel is this large.
const LIMIT: usize = 1 << 30;

const GZIP: &[u8] = b"\x1f\x8b";
const XZ: &[u8] = b"\xfd7zXZ\0";
const ZSTD: &[u8] = b"\x28\xb5\x2f\xfd";
const LZ4_LEGACY: &[u8] = b"\x02\x21\x4c\x18";
pub(super) const ELF: &[u8] = b"\x7fELF";

/// The ELF file in `data`, which may be compressed and followed by other bytes.
pub(super) fn unpack_elf(data: &[u8]) -> io::Result<Vec<u8>> {
    let is = |magic| data.starts_with(magic);
    let elf = if is(ELF) {
        data.into()
    } else if is(GZIP) {
        read_all(flate2::bufread::GzDecoder::new(data))?
    } else if is(XZ) {
        read_all(lzma_rust2::XzReader::new(data, false))?
    } else if is(ZSTD) {
        let mut decoder = ruzstd::decoding::FrameDecoder::new();
        // The kernel's build compresses with a 128 MiB window.
        decoder.set_max_window_size(LIMIT as u64);
        let stream = ruzstd::decoding::StreamingDecoder::new_with_decoder(data, decoder);
        read_all(stream.map_err(io::Error::other)?)?
    } else if is(LZ4_LEGACY) {
        lz4_legacy(&data[LZ4_LEGACY.len()..])?
    } else {
        return Err(io::Error::other(
            "its compression is none of zstd, xz, gzip and lz4",
        ));
    };
    match elf.starts_with(ELF) {
        true => Ok(elf),
        false => Err(io::Error::other("it holds no ELF file")),
    }
}

fn read_all(decoder: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    decoder.take(LIMIT as u64).read_to_end(&mut bytes)?;
    check_size(&bytes).map(|()| bytes)
}

/// Sized blocks of up to 8 MiB each. There is no end mark, but Linux appends the total size.
fn lz4_legacy(mut data: &[u8]) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while let Some((size, rest)) = data.split_first_chunk()
        && !rest.is_empty()
    {
        let split = rest.split_at_checked(u32::from_le_bytes(*size) as usize);
        let (block, rest) = split.ok_or(io::ErrorKind::UnexpectedEof)?;
        bytes.extend(lz4_flex::decompress(block, 8 << 20).map_err(io::Error::other)?);
        check_size(&bytes)?;
        data = rest;
    }
    Ok(bytes)
}

fn check_size(bytes: &[u8]) -> io::Result<()> {
    match bytes.len() {
        ..LIMIT => Ok(()),
        _ => Err(io::ErrorKind::FileTooLarge.into()),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use proptest::prelude::*;
    use ruzstd::encoding::{CompressionLevel, compress_to_vec};

    use super::*;

    const PLAIN: &[u8] = b"\x7fELF and the rest";

    #[test]
    fn formats_unpack_despite_the_appended_size() {
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        gzip.write_all(PLAIN).unwrap();
        let block = lz4_flex::compress(PLAIN);
        let lz4 = [LZ4_LEGACY, &(block.len() as u32).to_le_bytes(), &block].concat();
        let zstd = compress_to_vec(PLAIN, CompressionLevel::Fastest);
        for mut packed in [gzip.finish().unwrap(), lz4, zstd] {
            assert!(unpack_elf(&packed[..packed.len() / 2]).is_err());
            packed.extend((PLAIN.len() as u32).to_le_bytes());
            assert_eq!(unpack_elf(&packed).unwrap(), PLAIN);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn rubbish_is_an_error(
            magic in proptest::sample::select(&[GZIP, XZ, ZSTD, LZ4_LEGACY][..]),
            rest in proptest::collection::vec(any::<u8>(), 0..100),
        ) {
            prop_assert!(unpack_elf(&[magic, &rest].concat()).is_err());
        }
    }
}
