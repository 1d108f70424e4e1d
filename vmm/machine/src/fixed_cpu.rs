//! One CPU for each vendor, whatever the host's model: x86-64-v3, with caches of fixed sizes.
//!
//! Libraries choose their code by the features, glibc's `memcpy` by the caches, and its start-up
//! walks the very leaves. So all of those show in a count of instructions.

use vpmu_core::{Cpuid, Identity, Leaf, Vendor};

const ALL: u32 = u32::MAX;
const LAST_BASIC_LEAF: u32 = 0xd;
const AMD_CACHES: u32 = 0x8000_001d;

/// The bits of each register that stay if the host has them. Those that only a kernel uses, such
/// as for its mitigations, all stay.
#[rustfmt::skip]
const MASKS: [(u32, [u32; 4]); 4] = [
    // Up to AVX and F16C, with AES, PCLMULQDQ and RDRAND.
    (1, [ALL, ALL, 0xfffa_3203, ALL]),
    // FSGSBASE, BMI1, AVX2, SMEP, BMI2, ERMS, INVPCID and SMAP; UMIP; the mitigations.
    (7, [0, 0x0010_07a9, 1 << 2, 0xbc00_0400]),
    // The x87, SSE and AVX state.
    (0xd, [7, ALL, ALL, 0]),
    // LAHF, LZCNT, PREFETCHW and AMD's topology.
    (0x8000_0001, [ALL, ALL, 0x0040_0123, ALL]),
];

/// As EAX, EBX and ECX of the leaves for caches: 32 KiB twice, 1 MiB, and 32 MiB.
const CACHES: [[u32; 3]; 5] = [
    [0x121, 0x01c0_003f, 63],
    [0x122, 0x01c0_003f, 63],
    [0x143, 0x03c0_003f, 1023],
    [0x163, 0x03c0_003f, 32767],
    [0; 3],
];

/// Those of its features that a host may lack, with their leaf, register and bit.
const FEATURES: [(&str, u32, usize, u32); 10] = [
    ("AES", 1, 2, 25),
    ("AVX", 1, 2, 28),
    ("AVX2", 7, 1, 5),
    ("BMI1", 7, 1, 3),
    ("BMI2", 7, 1, 8),
    ("F16C", 1, 2, 29),
    ("FMA", 1, 2, 12),
    ("LZCNT", 0x8000_0001, 2, 5),
    ("MOVBE", 1, 2, 22),
    ("RDRAND", 1, 2, 30),
];
const ERMS: u32 = 1 << 9;

fn is_amd(cpuid: &mut Cpuid) -> bool {
    cpuid.leaf(0).ebx == u32::from_le_bytes(*b"Auth")
}

/// A guest's vendor, and what it lacks of the fixed CPU.
pub(crate) fn describe(mut cpuid: Cpuid) -> (String, Vec<String>) {
    let vendor = if is_amd(&mut cpuid) { "AMD" } else { "Intel" };
    let lacking = FEATURES
        .into_iter()
        .filter(|&(_, function, register, bit)| {
            let leaf = cpuid.leaf(function);
            [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx][register] >> bit & 1 == 0
        });
    (vendor.into(), lacking.map(|it| it.0.into()).collect())
}

pub(crate) fn apply(cpuid: &mut Cpuid) {
    let is_amd = is_amd(cpuid);
    cpuid.impersonate(if is_amd {
        Identity::Generic(Vendor::Amd)
    } else {
        Identity::Skylake
    });
    cpuid.leaf(0).eax = LAST_BASIC_LEAF;
    cpuid
        .0
        .retain(|leaf| match (leaf.function, leaf.index.unwrap_or(0)) {
            (7, index) => index == 0,
            (0xd, index) => index <= 2,
            (4 | AMD_CACHES, _) => false,
            (function, _) => !(LAST_BASIC_LEAF + 1..0x4000_0000).contains(&function),
        });
    for (function, masks) in MASKS {
        let Leaf {
            eax, ebx, ecx, edx, ..
        } = cpuid.leaf(function);
        for (register, mask) in [eax, ebx, ecx, edx].into_iter().zip(masks) {
            *register &= mask;
        }
    }
    if is_amd {
        // It came with Zen 3, and gives glibc another `memcpy`.
        cpuid.leaf(7).ebx &= !ERMS;
    }
    for leaf in (cpuid.0.iter_mut()).filter(|leaf| leaf.function == 0xd) {
        match leaf.index {
            // No form of XSAVE but the first, which needs no state of the kernel's own.
            Some(1) => [leaf.eax, leaf.ecx, leaf.edx] = [0; 3],
            Some(2) => {}
            _ => leaf.ecx = 832,
        }
    }

    let mut set = |function, registers| {
        let leaf = cpuid.leaf(function);
        [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx] = registers;
    };
    if is_amd {
        set(0x8000_0005, [0, 0, 0x2008_0140, 0x2008_0140]);
        set(0x8000_0006, [0, 0, 0x0400_8140, 0x0100_8140]);
    } else {
        // One descriptor, which refers to leaf 4.
        set(2, [0xff01, 0, 0, 0]);
    }
    cpuid
        .0
        .extend((0..).zip(CACHES).map(|(index, [eax, ebx, ecx])| Leaf {
            function: if is_amd { AMD_CACHES } else { 4 },
            index: Some(index),
            edx: 0,
            eax,
            ebx,
            ecx,
        }));
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An AMD host with every feature but these of leaf 7.
    fn fixed(without: u32) -> Cpuid {
        let mut cpuid = Cpuid(Vec::new());
        cpuid.leaf(0).ebx = u32::from_le_bytes(*b"Auth");
        for function in [1, 7, 0x8000_0001] {
            let leaf = cpuid.leaf(function);
            [leaf.ebx, leaf.ecx, leaf.edx] = [ALL; 3];
        }
        cpuid.leaf(7).ebx &= !without;
        apply(&mut cpuid);
        cpuid
    }

    #[test]
    fn zen_2_and_later_hosts_give_one_cpu() {
        assert_eq!(fixed(ERMS), fixed(0));
    }

    #[test]
    fn what_a_host_lacks_is_named() {
        assert_eq!(describe(fixed(0)), ("AMD".into(), vec![]));
        assert_eq!(describe(fixed(1 << 5)).1, ["AVX2"]);
    }
}
