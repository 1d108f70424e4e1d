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

pub(crate) fn apply(cpuid: &mut Cpuid) {
    let is_amd = cpuid.leaf(0).ebx == u32::from_le_bytes(*b"Auth");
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
