//! Whether a host has all that a guest has been told of.

use vpmu_core::{Cpuid, Leaf};

const ALL: u32 = u32::MAX;
/// Each leaf and subleaf that lists features, and the bits of its four registers that do.
const FEATURES: [(u32, u32, [u32; 4]); 11] = [
    (1, 0, [0, 0, ALL, ALL]),
    (7, 0, [0, ALL, ALL, ALL]),
    (7, 1, [ALL, 0, 0, ALL]),
    (7, 2, [0, 0, 0, ALL]),
    (0xd, 0, [ALL, 0, 0, ALL]),
    (0xd, 1, [ALL, 0, ALL, 0]),
    (0x4000_0001, 0, [ALL, 0, 0, 0]),
    (0x8000_0001, 0, [0, 0, ALL, ALL]),
    (0x8000_0007, 0, [0, 0, 0, ALL]),
    (ADDRESS_SIZES, 0, [0, ALL, 0, 0]),
    (0x8000_0021, 0, [ALL, 0, ALL, 0]),
];
const ADDRESS_SIZES: u32 = 0x8000_0008;

fn registers(cpuid: &Cpuid, function: u32, index: u32) -> [u32; 4] {
    let is_it = |leaf: &&Leaf| leaf.function == function && leaf.index.unwrap_or(0) == index;
    (cpuid.0.iter().find(is_it)).map_or([0; 4], |leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx])
}

/// The first thing that `guest` has and `host` has not.
pub(super) fn lack(guest: &Cpuid, host: &Cpuid) -> Option<String> {
    for (function, index, masks) in FEATURES {
        let [has, offers] = [guest, host].map(|cpuid| registers(cpuid, function, index));
        for (register, name) in ["EAX", "EBX", "ECX", "EDX"].into_iter().enumerate() {
            if let missing @ 1.. = has[register] & !offers[register] & masks[register] {
                return Some(format!(
                    "its CPU lacks features that the guest has (CPUID {function:#x}.{index}, {name} & {missing:#x})"
                ));
            }
        }
    }
    let [has, offers] = [guest, host].map(|cpuid| registers(cpuid, ADDRESS_SIZES, 0)[0] as u8);
    (has > offers)
        .then(|| format!("its physical addresses have {offers} bits, and the guest's {has}"))
}
