//! An ELF file's functions, by address.

use std::fmt::{self, Write};

use cpp_demangle::DemangleOptions;
use object::read::elf::{FileHeader, SectionHeader, SectionTable, Sym};
use object::{LittleEndian as LE, ReadRef, SectionIndex, elf};

use super::binary::addresses;
use crate::recording::wire::LONGEST_TEXT;

/// How many functions with later starts may lie within the one that holds an address.
const MOST_NESTED: usize = 8;

#[derive(Debug, Default)]
pub(super) struct Table {
    /// Sorted, with one for each start.
    symbols: Vec<Symbol>,
    strings: Vec<u8>,
    /// Whether this is `.symtab`, and not just what `.dynsym` exports.
    is_full: bool,
}

#[derive(Debug)]
struct Symbol {
    start: u64,
    end: u64,
    name: u32,
    /// It has no size, so `end` is that of its section.
    is_label: bool,
    is_local: bool,
}

impl Table {
    pub(super) fn read<'a, Elf: FileHeader<Endian = LE>, R: ReadRef<'a>>(
        sections: &SectionTable<'a, Elf, R>,
        data: R,
    ) -> Option<Self> {
        let find = |kind| sections.iter().find(|section| section.sh_type(LE) == kind);
        let section = find(elf::SHT_SYMTAB).or_else(|| find(elf::SHT_DYNSYM))?;
        let is_full = section.sh_type(LE) == elf::SHT_SYMTAB;
        let strings = sections
            .section(section.link(LE))
            .ok()?
            .data(LE, data)
            .ok()?;

        let code = |symbol: &Elf::Sym| {
            let home = sections
                .section(SectionIndex(symbol.st_shndx(LE).index()?.into()))
                .ok()?;
            let is_code = home.sh_flags(LE).contains(elf::SHF_EXECINSTR)
                && [elf::STT_FUNC, elf::STT_GNU_IFUNC, elf::STT_NOTYPE].contains(&symbol.st_type());
            let (start, size): (u64, u64) = (symbol.st_value(LE).into(), symbol.st_size(LE).into());
            let home = addresses(home).filter(|home| is_code && home.contains(&start))?;
            // Among exports alone, there is no telling where a label's code ends.
            (size > 0 || is_full).then(|| Symbol {
                start,
                end: if size > 0 {
                    start.saturating_add(size)
                } else {
                    home.end
                },
                name: symbol.st_name(LE),
                is_label: size == 0,
                is_local: symbol.st_bind() == elf::STB_LOCAL,
            })
        };
        let entries: &[Elf::Sym] = section.data_as_array(LE, data).ok()?;
        let mut symbols: Vec<_> = entries.iter().filter_map(code).collect();

        // Of several names for one address, the public one: `write`, not `__libc_write`.
        symbols.sort_by_key(|symbol| {
            let name = strings.iter().skip(symbol.name as usize);
            let underscores = name.take(4).take_while(|&&byte| byte == b'_').count();
            (symbol.start, symbol.is_label, symbol.is_local, underscores)
        });
        symbols.dedup_by_key(|symbol| symbol.start);
        // A label within a function is not another function.
        let mut covered = 0;
        symbols.retain(|symbol| {
            if !symbol.is_label {
                covered = symbol.end.max(covered);
            }
            !symbol.is_label || symbol.start >= covered
        });
        Some(Self {
            symbols,
            strings: strings.into(),
            is_full,
        })
    }

    pub(super) fn is_full(&self) -> bool {
        self.is_full
    }

    pub(super) fn is_better_than(&self, other: &Self) -> bool {
        (self.is_full, self.symbols.len()) > (other.is_full, other.symbols.len())
    }

    pub(super) fn name(&self, address: u64) -> Option<String> {
        let before = &self.symbols[..self
            .symbols
            .partition_point(|symbol| symbol.start <= address)];
        let (_, symbol) = (before.iter().rev().take(MOST_NESTED).enumerate())
            .find(|(passed, symbol)| address < symbol.end && (*passed == 0 || !symbol.is_label))?;
        let tail = self.strings.get(symbol.name as usize..)?;
        // What follows an `@` is a symbol version.
        let name = tail[..tail.len().min(LONGEST_TEXT)]
            .split(|byte| b"\0@".contains(byte))
            .next()?;
        (!name.is_empty()).then(|| demangle(&String::from_utf8_lossy(name)))
    }
}

/// Leaves out Rust's hashes and C++'s parameters, as perf does.
pub(super) fn demangle(name: &str) -> String {
    let mut plain = Capped::default();
    let is_done = match rustc_demangle::try_demangle(name) {
        Ok(rust) => write!(plain, "{rust:#}").is_ok(),
        // Without the prefix, a C function called `f` would be read as the type `float`.
        Err(_) if name.starts_with("_Z") => cpp_demangle::Symbol::new(name).is_ok_and(|cpp| {
            let options = DemangleOptions::new().no_params().no_return_type();
            cpp.structured_demangle(&mut plain, &options).is_ok()
        }),
        Err(_) => false,
    };
    if is_done { plain.0 } else { name.into() }
}

/// Back references let a short mangled name stand for gigabytes.
#[derive(Default)]
struct Capped(String);

impl Write for Capped {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if self.0.len() + text.len() > LONGEST_TEXT {
            return Err(fmt::Error);
        }
        self.0.write_str(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rust_and_cpp_are_demangled_and_c_is_left_alone() {
        for (mangled, plain) in [
            ("_ZN4core3fmt5write17h0123456789abcdefE", "core::fmt::write"),
            ("_RNvCs1234_4shop4sell", "shop::sell"),
            ("_ZN4shop4Till3addEi", "shop::Till::add"),
            ("_Z3maxIiET_S0_S0_", "max<int>"),
            ("f", "f"),
            ("_Z!", "_Z!"),
        ] {
            assert_eq!(demangle(mangled), plain);
        }
    }
}
