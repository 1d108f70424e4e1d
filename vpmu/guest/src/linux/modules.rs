//! The guest's loadable modules, each with its symbols and ORC tables.

use std::ops::Range;
use std::sync::Arc;

use super::Code;
use super::btf::Btf;
use super::orc::{self, Numbering, Orc};
use crate::SymbolTable;
use crate::reader::{Reader, u32_at, u64_at, until_nul};

const MOST_MODULES: usize = 1024;
const MOST_CACHED: usize = 16;
/// Of symbols, and of ORC entries.
const MOST_ENTRIES: u32 = 1 << 19;
const MOST_NAME_BYTES: usize = 4 << 20;
const NAME_SIZE: usize = 56;
const ELF_SYMBOL_SIZE: usize = 24;

/// Offsets in `struct module`, and in its `struct mod_kallsyms`.
pub(super) struct Fields {
    list: u64,
    name: u64,
    text: u64,
    text_size: u64,
    kallsyms: u64,
    symbols: u64,
    symbol_count: u64,
    names: u64,
    /// The count, the addresses and the entries.
    orc: Option<[u64; 3]>,
}

impl Fields {
    pub(super) fn read(btf: &Btf) -> Option<Self> {
        let orc = || {
            Some([
                btf.offset("module.arch.num_orcs")?,
                btf.offset("module.arch.orc_unwind_ip")?,
                btf.offset("module.arch.orc_unwind")?,
            ])
        };
        Some(Self {
            list: btf.offset("module.list")?,
            name: btf.offset("module.name")?,
            text: btf.offset_of_either("module.mem.base", "module.core_layout.base")?,
            text_size: btf.offset_of_either("module.mem.size", "module.core_layout.text_size")?,
            kallsyms: btf.offset("module.kallsyms")?,
            symbols: btf.offset("mod_kallsyms.symtab")?,
            symbol_count: btf.offset("mod_kallsyms.num_symtab")?,
            names: btf.offset("mod_kallsyms.strtab")?,
            orc: orc(),
        })
    }
}

pub(super) struct Modules {
    /// The head of the list.
    pub(super) head: u64,
    pub(super) fields: Fields,
    pub(super) numbering: Numbering,
}

/// The modules that were last seen running, by the address of their `struct module`.
pub(super) type Cache = Vec<(u64, Arc<Code>)>;

impl Modules {
    /// The module whose code holds `address`.
    pub(super) fn find(
        &self,
        reader: &Reader,
        cache: &mut Cache,
        address: u64,
    ) -> Option<Arc<Code>> {
        let is_current = |(module, code): &(u64, Arc<Code>)| {
            self.text(reader, *module).as_ref() == Some(&code.text)
                && self.name(reader, *module).as_deref() == code.module.as_deref()
        };
        if let Some(index) = cache
            .iter()
            .position(|(_, code)| code.text.contains(&address))
        {
            if is_current(&cache[index]) {
                return Some(cache[index].1.clone());
            }
            cache.remove(index);
        }

        let next = |&link: &u64| reader.pointer(link, 0).filter(|&next| next != self.head);
        let links = std::iter::successors(next(&self.head), next).take(MOST_MODULES);
        let (module, text) = links
            .map(|link| link.wrapping_sub(self.fields.list))
            .find_map(|module| {
                let text = self.text(reader, module)?;
                text.contains(&address).then_some((module, text))
            })?;
        let code = Arc::new(Code {
            module: Some(self.name(reader, module)?.into()),
            symbols: self.symbols(reader, module, &text).unwrap_or_default(),
            orc: self.orc(reader, module),
            text,
        });
        cache.truncate(MOST_CACHED - 1);
        cache.insert(0, (module, code.clone()));
        Some(code)
    }

    fn name(&self, reader: &Reader, module: u64) -> Option<String> {
        reader.string::<NAME_SIZE>(module, self.fields.name)
    }

    fn text(&self, reader: &Reader, module: u64) -> Option<Range<u64>> {
        let start = reader.word(module, self.fields.text)?;
        let size: u32 = reader.field(module, self.fields.text_size)?;
        Some(start..start.checked_add(size.into())?)
    }

    fn symbols(&self, reader: &Reader, module: u64, text: &Range<u64>) -> Option<SymbolTable> {
        const LONGEST_NAME: usize = 256;
        let tables = reader.pointer(module, self.fields.kallsyms)?;
        let count = count(reader, tables, self.fields.symbol_count)?;
        let symbols = reader.pointer(tables, self.fields.symbols)?;
        let symbols = reader.bytes(symbols, count * ELF_SYMBOL_SIZE)?;
        let functions = symbols.chunks(ELF_SYMBOL_SIZE).filter_map(|symbol| {
            let (name, address) = (u32_at(symbol, 0)? as usize, u64_at(symbol, 8)?);
            (name != 0 && text.contains(&address)).then_some((name, address))
        });

        let (last_name, _) = functions.clone().max()?;
        let mut names = vec![0; (last_name + LONGEST_NAME).min(MOST_NAME_BYTES)];
        reader.fill(reader.pointer(tables, self.fields.names)?, &mut names);
        let mut table = SymbolTable::default();
        let mut room = MOST_NAME_BYTES;
        for (name, address) in functions {
            let name = until_nul(names.get(name..name + LONGEST_NAME)?);
            room = room.checked_sub(name.len() + 1)?;
            table.push(address, name);
        }
        table.sort();
        Some(table)
    }

    fn orc(&self, reader: &Reader, module: u64) -> Option<Orc> {
        let [count_field, ips, entries] = self.fields.orc?;
        let count = count(reader, module, count_field)?;
        let ips_address = reader.pointer(module, ips)?;
        Some(Orc {
            ips_address,
            ips: reader.bytes(ips_address, count * orc::IP_SIZE)?,
            entries: reader.bytes(reader.pointer(module, entries)?, count * orc::ENTRY_SIZE)?,
            numbering: self.numbering,
        })
    }
}

fn count(reader: &Reader, base: u64, offset: u64) -> Option<usize> {
    let count: u32 = reader.field(base, offset)?;
    (count <= MOST_ENTRIES).then_some(count as usize)
}
