//! Kernel files, whole and damaged.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use zerocopy::IntoBytes;

use super::*;

const CODE: &[u8; 4] = b"code";
const LOAD_AT: u64 = 0x20_0000;

fn file(size: usize, parts: &[(usize, &[u8])]) -> Vec<u8> {
    let mut bytes = vec![0; size];
    for (offset, part) in parts {
        bytes[*offset..][..part.len()].copy_from_slice(part);
    }
    bytes
}

/// Linked at a high address, which its entry point has too.
fn elf() -> Vec<u8> {
    const LINKED_AT: u64 = 0xffff_8000_0000_0000;
    let (executable, x86_64, load) = (2u16, 62u16, 1u64);
    let segment = [load, 120, LINKED_AT, LOAD_AT, 4, 4];
    let parts: [(usize, &[u8]); 6] = [
        (0, b"\x7fELF\x02\x01\x01"),
        (16, &[executable, x86_64].map(u16::to_le_bytes).concat()),
        (24, &[LINKED_AT, 64].map(u64::to_le_bytes).concat()),
        (54, &[56, 0, 1, 0]),
        (64, segment.as_bytes()),
        (120, CODE),
    ];
    file(124, &parts)
}

/// With no ELF header: the multiboot header gives the addresses.
fn flat_multiboot() -> Vec<u8> {
    let (magic, flags, at) = (0x1bad_b002u32, 1 << 16, LOAD_AT as u32);
    let checksum = (magic + flags).wrapping_neg();
    let header = [magic, flags, checksum, at + 4, at, at + 36, 0, at];
    file(36, &[(0, CODE), (4, header.as_bytes())])
}

fn bzimage() -> Vec<u8> {
    let (setup_sectors, paragraphs, is_64_bit) = (1, 0x21, 1);
    let parts: [(usize, &[u8]); 5] = [
        (0x1f1, &[setup_sectors]),
        (0x1f4, &[paragraphs]),
        (0x202, b"HdrS\x0f\x02"),
        (0x236, &[is_64_bit]),
        (0x600, CODE),
    ];
    file(0x610, &parts)
}

/// Loads the file into 4 MiB, and gives its kind and the bytes at its entry.
fn boot(bytes: &[u8], cmdline: &str) -> Result<(KernelKind, Option<[u8; 4]>), Error> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let boot = Boot::open(file.path(), None, cmdline)?;
    let memory = memory::allocate(4 * MIB).unwrap();
    let (Entry::Linux(entry) | Entry::Multiboot(entry)) = boot.load(&memory, 1)?;
    Ok((
        boot.kernel.kind(),
        memory.read_obj(GuestAddress(entry)).ok(),
    ))
}

#[test]
fn each_format_is_entered_at_its_code() {
    for (bytes, kind) in [
        (elf(), KernelKind::BareElf),
        (flat_multiboot(), KernelKind::Multiboot),
        (bzimage(), KernelKind::BzImage),
    ] {
        assert_eq!(boot(&bytes, "").unwrap(), (kind, Some(*CODE)));
    }
}

#[test]
fn no_part_of_a_kernel_passes_for_a_whole_one() {
    for whole in [elf(), flat_multiboot(), bzimage()] {
        for size in 0..whole.len() {
            assert!(
                boot(&whole[..size], "").is_err(),
                "{size} of {} bytes",
                whole.len()
            );
        }
    }
}

#[test]
fn limits_are_refused_by_name() {
    let mut high = elf();
    high[88..96].copy_from_slice(&(8 * MIB).to_le_bytes());
    assert!(matches!(boot(&high, ""), Err(Error::NoRoom { needs: 9 })));
    assert!(boot(&elf(), &"x".repeat(2047)).is_ok());
    assert!(matches!(
        boot(&elf(), &"x".repeat(2048)),
        Err(Error::LongCmdline { length: 2048, .. })
    ));
}

#[test]
fn the_tables_of_the_largest_machine_fit() {
    assert!(acpi::tables(crate::cpuid::MAX_CPUS).len() as u64 <= ACPI.end - ACPI.start);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::with_cases(2000) })]

    #[test]
    fn a_damaged_kernel_loads_or_is_refused(
        mut bytes in prop::sample::select(vec![elf(), flat_multiboot(), bzimage()]),
        damage in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..12),
    ) {
        for (place, byte) in damage {
            *place.get_mut(&mut bytes) = byte;
        }
        // This error would blame the file system for what the checks let through.
        let slipped_through = matches!(boot(&bytes, ""), Err(Error::Unreadable { .. }));
        prop_assert!(!slipped_through);
    }
}
