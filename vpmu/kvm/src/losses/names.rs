//! The names that a guest's user gave to events which its stock driver passes on as raw ones.

use vpmu_core::{Event, EventKind, Vendor};

/// Linux's encodings for Zen, of the events that `perf stat -ddd` counts and a few more.
const AMD: &[(u64, &str)] = &[
    (0x0287, "stalled-cycles-frontend"),
    (0x00a9, "stalled-cycles-frontend"),
    (0x0187, "stalled-cycles-backend"),
    (0xff60, "cache-references"),
    (0x0964, "cache-misses"),
    (0x1_0000_0120, "ref-cycles"),
    (0x0040, "L1-dcache-loads"),
    (0xc860, "L1-dcache-load-misses"),
    (0xff5a, "L1-dcache-prefetches"),
    (0x0080, "L1-icache-loads"),
    (0x0081, "L1-icache-load-misses"),
    (0xff45, "dTLB-loads"),
    (0xf045, "dTLB-load-misses"),
    (0x0084, "iTLB-loads"),
    (0xff85, "iTLB-load-misses"),
];

/// The same for Skylake. For a CPU that it does not know, Linux has only architectural events.
const INTEL: &[(u64, &str)] = &[
    (0x81d0, "L1-dcache-loads or dTLB-loads"),
    (0x82d0, "L1-dcache-stores or dTLB-stores"),
    (0x0151, "L1-dcache-load-misses"),
    (0x0283, "L1-icache-load-misses"),
    (0x0e08, "dTLB-load-misses"),
    (0x0e49, "dTLB-store-misses"),
    (0x2085, "iTLB-loads"),
    (0x0e85, "iTLB-load-misses"),
];

/// As in `stalled-cycles-frontend (r287)`.
pub(super) fn describe(event: Event) -> String {
    let EventKind::Raw { vendor, config } = event.kind else {
        return event.to_string();
    };
    let names = match vendor {
        Vendor::Amd => AMD,
        Vendor::Intel => INTEL,
    };
    match names.iter().find(|(encoding, _)| *encoding == config) {
        Some((_, name)) => format!("{name} ({event})"),
        None => event.to_string(),
    }
}
