//! A kernel's function names by address. Kernels give no sizes, so each reaches to the next.

use std::ops::Range;

/// Function names by address.
#[derive(Default)]
pub struct SymbolTable {
    names: String,
    symbols: Vec<(u64, Range<u32>)>,
}

impl SymbolTable {
    /// Adds a function. Of several at one address, the first stays.
    pub fn push(&mut self, address: u64, name: &[u8]) {
        let start = self.names.len() as u32;
        self.names += &String::from_utf8_lossy(name);
        self.symbols.push((address, start..self.names.len() as u32));
    }

    /// Must follow the last [`push`](Self::push).
    pub fn sort(&mut self) {
        self.symbols.sort_by_key(|(address, _)| *address);
        self.symbols.dedup_by_key(|(address, _)| *address);
    }

    /// Whether a function starts at `address`.
    pub(crate) fn is_start(&self, address: u64) -> bool {
        self.symbols
            .binary_search_by_key(&address, |(start, _)| *start)
            .is_ok()
    }

    /// The last function that starts at or before `address`.
    pub fn name(&self, address: u64) -> Option<&str> {
        let after = self.symbols.partition_point(|(start, _)| *start <= address);
        let (_, name) = &self.symbols[after.checked_sub(1)?];
        self.names.get(name.start as usize..name.end as usize)
    }
}
