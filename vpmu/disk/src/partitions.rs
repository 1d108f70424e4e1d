//! Where a disk's partitions start, by its GPT or its MBR.

use crate::Device;

const SECTOR: u64 = 512;
const MOST_PARTITIONS: u64 = 128;
const PROTECTS_A_GPT: u8 = 0xee;

pub(crate) fn number<const N: usize>(bytes: &[u8], at: usize) -> u64 {
    let mut word = [0; 8];
    word[..N].copy_from_slice(&bytes[at..at + N]);
    u64::from_le_bytes(word)
}

/// In bytes. An MBR's logical partitions are left out.
pub(crate) fn starts(device: &dyn Device) -> Vec<u64> {
    let mut start = [0; 2 * SECTOR as usize];
    if device.read_exact_at(&mut start, 0).is_err() || start[510..512] != [0x55, 0xaa] {
        return Vec::new();
    }
    let (slots, gpt) = (start[446..510].chunks(16), &start[512..]);
    let sectors = if slots.clone().any(|slot| slot[4] == PROTECTS_A_GPT) {
        let (table, size) = (
            number::<8>(gpt, 72).saturating_mul(SECTOR),
            number::<4>(gpt, 84),
        );
        let first_sector = |index: u64| {
            let mut entry = [0; 40];
            device
                .read_exact_at(&mut entry, table.checked_add(index * size)?)
                .ok()?;
            Some(number::<8>(&entry, 32))
        };
        Vec::from_iter((0..number::<4>(gpt, 80).min(MOST_PARTITIONS)).map_while(first_sector))
    } else {
        Vec::from_iter(slots.map(|slot| number::<4>(slot, 8)))
    };
    let used = sectors.into_iter().filter(|&sector| sector != 0);
    used.filter_map(|sector| sector.checked_mul(SECTOR))
        .collect()
}
