//! A program's address space, as far as it decides which code may be translated.

use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use vpmu_guest::{AddressSpace, PagingRegisters};
use zerocopy::IntoBytes;

use super::form::CODE_LIMIT;
use crate::op::Size;
use crate::page::HostPage;

const CR4_LA57: u64 = 1 << 12;
const ADDRESS: u64 = 0x000f_ffff_ffff_f000;
/// Present, and for user mode.
const USERS: u64 = 5;
const WRITABLE: u64 = 1 << 1;
const LARGE: u64 = 1 << 7;
const NO_EXECUTE: u64 = 1 << 63;
/// The bits of an entry that say where code is, and who may do what with it.
const MEANING: u64 = ADDRESS | USERS | WRITABLE | LARGE | NO_EXECUTE;
/// Enough for 64 GiB in small pages. A guest's tables can form a loop.
const MOST_TABLES: u32 = 32 << 10;

/// An entry of the guest's page tables, as it once was.
#[derive(Clone, Copy)]
pub(super) struct Entry<'m> {
    table: HostPage<'m>,
    /// The entry's own, in physical memory.
    pub(super) address: u64,
    value: u64,
}

impl Entry<'_> {
    pub(super) fn is_unchanged(&self) -> bool {
        (self.table.load(self.address, Size::Quad))
            .is_some_and(|now| (now ^ self.value) & MEANING == 0)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Space<'m> {
    pub(super) memory: &'m GuestMemoryMmap,
    pub(super) paging: PagingRegisters,
}

impl<'m> Space<'m> {
    pub(super) fn root(&self) -> u64 {
        self.paging.cr3 & ADDRESS
    }

    pub(super) fn has_five_levels(&self) -> bool {
        self.paging.cr4 & CR4_LA57 != 0
    }

    /// The lowest bit of an address that indexes the root table.
    fn top_shift(&self) -> u32 {
        if self.has_five_levels() { 48 } else { 39 }
    }

    pub(super) fn view(&self) -> AddressSpace<'m> {
        AddressSpace::new(self.memory, self.paging)
    }

    /// The frame of a page that user mode can run but not write. It gives `visit` each entry on the way.
    pub(super) fn frame_of_code(&self, page: u64, mut visit: impl FnMut(Entry<'m>)) -> Option<u64> {
        let (mut next, mut is_writable) = (self.root(), true);
        for shift in (12..=self.top_shift()).rev().step_by(9) {
            let (table, address) = (
                HostPage::new(self.memory, GuestAddress(next))?,
                next + 8 * ((page >> shift) % 512),
            );
            let value = (table.load(address, Size::Quad))
                .filter(|value| value & (USERS | NO_EXECUTE) == USERS)?;
            visit(Entry {
                table,
                address,
                value,
            });
            (next, is_writable) = (value & ADDRESS, is_writable && value & WRITABLE != 0);
            if shift == 12 || value & LARGE != 0 {
                let offset = (1 << shift) - 1;
                return (!is_writable && page < CODE_LIMIT)
                    .then_some(next & !offset | page & offset);
            }
        }
        None
    }

    /// Whether user mode might write to this frame at any address.
    pub(super) fn can_write(&self, frame: u64) -> bool {
        self.search(
            self.root(),
            256,
            self.top_shift(),
            frame,
            &mut MOST_TABLES.clone(),
        )
    }

    fn search(&self, table: u64, length: usize, shift: u32, frame: u64, budget: &mut u32) -> bool {
        const RIGHTS: u64 = USERS | WRITABLE;
        let Some(left) = budget.checked_sub(1) else {
            return true;
        };
        *budget = left;
        let mut entries = [0u64; 512];
        let entries = &mut entries[..length];
        // A table that is not in RAM maps nothing.
        let _ = (self.memory).read_slice(entries.as_mut_bytes(), GuestAddress(table));
        if shift == 12 {
            // Without an early exit, so that it is vectorized.
            let is_it = |entry: &u64| entry & (ADDRESS | RIGHTS) == frame | RIGHTS;
            return entries
                .iter()
                .fold(false, |found, entry| found | is_it(entry));
        }
        let mut writable = entries.iter().filter(|&entry| entry & RIGHTS == RIGHTS);
        writable.any(|entry| match entry & LARGE {
            0 => self.search(entry & ADDRESS, 512, shift - 9, frame, budget),
            _ => (entry & ADDRESS ^ frame) >> shift == 0,
        })
    }
}
