//! The guest's memory, as far as its CPU would reach it with no fault and no update of a table.

use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use vpmu_guest::{AddressSpace, LinearAddress};

use crate::Context;
use crate::op::Size;
use crate::page::{HostPage, PAGE};

const TLB_ENTRIES: usize = 128;

const CR0_PAGING: u64 = 1 << 31;
const CR0_WRITE_PROTECT: u64 = 1 << 16;
const CR4_SMEP: u64 = 1 << 20;
const CR4_SMAP: u64 = 1 << 21;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
    Fetch,
}

type Tlb<'m> = [Option<(u64, HostPage<'m>)>; TLB_ENTRIES];

pub(crate) struct Mmu<'m> {
    memory: &'m GuestMemoryMmap,
    context: Context,
    /// Whether the kernel has lifted SMAP.
    may_touch_user_pages: bool,
    /// For reads and for writes.
    tlbs: Box<[Tlb<'m>; 2]>,
    /// The physical pages that code has been fetched from in this epoch.
    code: Vec<GuestAddress>,
    /// While this stays the same, code that has been fetched is unchanged.
    pub(crate) epoch: u64,
}

impl<'m> Mmu<'m> {
    pub(crate) fn new(memory: &'m GuestMemoryMmap) -> Self {
        Self {
            memory,
            context: Context::default(),
            may_touch_user_pages: false,
            tlbs: Box::new([[None; _]; 2]),
            code: Vec::new(),
            epoch: 0,
        }
    }

    /// Forgets everything, since the guest has run meanwhile.
    pub(crate) fn reset(&mut self, context: Context, may_touch_user_pages: bool) {
        (self.context, self.may_touch_user_pages) = (context, may_touch_user_pages);
        self.tlbs.as_flattened_mut().fill(None);
        self.forget_code();
    }

    fn forget_code(&mut self) {
        self.code.clear();
        self.epoch += 1;
    }

    #[inline]
    pub(crate) fn is_canonical(&self, address: u64) -> bool {
        self.context.paging.is_canonical(address)
    }

    fn translate(&self, address: u64, access: Access) -> Option<(GuestAddress, HostPage<'m>)> {
        let Context {
            paging,
            level,
            is_64_bit,
            ..
        } = self.context;
        let page =
            AddressSpace::new(self.memory, paging).walk(LinearAddress(address & !(PAGE - 1)))?;
        let is_for_us = match (level, access) {
            _ if paging.cr0 & CR0_PAGING == 0 => true,
            (3, _) => page.is_users,
            (_, Access::Fetch) => !page.is_users || paging.cr4 & CR4_SMEP == 0,
            _ => !page.is_users || paging.cr4 & CR4_SMAP == 0 || self.may_touch_user_pages,
        };
        let may_write = page.is_writable || level < 3 && paging.cr0 & CR0_WRITE_PROTECT == 0;
        let is_allowed = match access {
            Access::Fetch => page.is_executable,
            // Only the CPU knows the rights of a protection key.
            Access::Read => page.key == 0,
            Access::Write => page.key == 0 && may_write && page.is_dirty,
        };
        let is_in_reach = if is_64_bit {
            self.is_canonical(address)
        } else {
            address >> 32 == 0
        };
        let bytes = HostPage::new(self.memory, page.physical)?;
        (is_for_us && is_allowed && is_in_reach && page.is_accessed)
            .then_some((page.physical, bytes))
    }

    #[inline(always)]
    fn page(&mut self, address: u64, access: Access) -> Option<HostPage<'m>> {
        let number = address / PAGE;
        match self.tlbs[access as usize][number as usize % TLB_ENTRIES] {
            Some((cached, bytes)) if cached == number => Some(bytes),
            _ => self.fill(address, access),
        }
    }

    #[cold]
    fn fill(&mut self, address: u64, access: Access) -> Option<HostPage<'m>> {
        let (physical, bytes) = self.translate(address, access)?;
        if access == Access::Write && self.code.contains(&physical) {
            self.forget_code();
        }
        let number = address / PAGE;
        self.tlbs[access as usize][number as usize % TLB_ENTRIES] = Some((number, bytes));
        Some(bytes)
    }

    /// Copies code from one page, and watches that page for writes. Returns how much it copied.
    pub(crate) fn fetch(&mut self, address: u64, into: &mut [u8]) -> Option<usize> {
        let (physical, _) = self.translate(address, Access::Fetch)?;
        if !self.code.contains(&physical) {
            self.code.push(physical);
            self.tlbs[Access::Write as usize].fill(None);
        }
        let offset = address % PAGE;
        let length = into.len().min((PAGE - offset) as usize);
        self.memory
            .read(&mut into[..length], GuestAddress(physical.0 + offset))
            .ok()
    }

    #[inline(always)]
    pub(crate) fn load(&mut self, address: u64, size: Size) -> Option<u64> {
        let value = self.page(address, Access::Read)?.load(address, size);
        value.or_else(|| self.load_across(address, size))
    }

    #[cold]
    fn load_across(&mut self, address: u64, size: Size) -> Option<u64> {
        let mut bytes = (0..size.bytes()).rev();
        bytes.try_fold(0, |value, place| {
            Some(value << 8 | self.load(address.wrapping_add(place), Size::Byte)?)
        })
    }

    /// It stores all of the value or none.
    #[inline(always)]
    pub(crate) fn store(&mut self, address: u64, size: Size, value: u64) -> Option<()> {
        let stored = self
            .page(address, Access::Write)?
            .store(address, size, value);
        stored.or_else(|| self.store_across(address, size, value))
    }

    #[cold]
    fn store_across(&mut self, address: u64, size: Size, value: u64) -> Option<()> {
        // The first page is known to be writable, so begin with the second.
        let mut bytes = (0..size.bytes()).rev();
        bytes.try_for_each(|place| {
            self.store(
                address.wrapping_add(place),
                Size::Byte,
                value >> (8 * place),
            )
        })
    }
}
