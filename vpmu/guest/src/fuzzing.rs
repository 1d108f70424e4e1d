//! Entry points for fuzzers. Each damages tables of a tiny Linux, and takes a sample of it.

use std::ops::Range;
use std::slice;
use std::sync::Arc;

use crate::Observer;
use crate::testing::{Guest, KALLSYMS, ORC_ENTRIES, ORC_IPS, RELEASES, STACK};

/// The first byte picks the kernel's age. Each three after it are a place and a value.
fn damage(tables: &[Range<u64>], input: &[u8]) {
    let Some((age, changes)) = input.split_first() else {
        return;
    };
    let guest = Guest::new(RELEASES[usize::from(age & 1 | age >> 1 & 2)], age & 2 == 0);
    for &[low, high, value] in changes.as_chunks().0 {
        let place = usize::from(u16::from_le_bytes([low, high]));
        let table = &tables[place % tables.len()];
        let offset = (place / tables.len()) as u64 % (table.end - table.start);
        guest.write(table.start + offset, &[value]);
    }
    let snapshot = Observer::new(Arc::default()).sample(&guest.memory, &guest.state);
    assert!(snapshot.in_kernel && snapshot.kernel.len() <= crate::linux::DEEPEST_STACK);
}

/// The symbols.
pub fn kallsyms(input: &[u8]) {
    damage(slice::from_ref(&(KALLSYMS..KALLSYMS + 0x2000)), input);
}

/// The unwinder's tables, and the stack.
pub fn orc(input: &[u8]) {
    damage(
        &[
            ORC_IPS..ORC_IPS + 8,
            ORC_ENTRIES..ORC_ENTRIES + 12,
            STACK..STACK + 0x100,
        ],
        input,
    );
}
