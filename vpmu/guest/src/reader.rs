//! Many small reads of a stopped guest, with cached translations and a limit on their number.

use std::cell::Cell;

use vm_memory::{ByteValued, GuestAddress, GuestMemoryBackend, GuestMemoryMmap};
use vm_memory::{VolatileMemory, VolatileSlice};

use crate::{AddressSpace, LinearAddress, PagingRegisters};

pub(crate) const PAGE: u64 = 4096;
const CACHED_PAGES: usize = 32;
/// However the guest's structures are nested or tangled, a walk ends after this many reads.
const MOST_READS: u32 = 200_000;

pub(crate) struct Reader<'a> {
    memory: &'a GuestMemoryMmap,
    registers: PagingRegisters,
    pages: [Cell<Option<(u64, VolatileSlice<'a>)>>; CACHED_PAGES],
    reads_left: Cell<u32>,
}

impl<'a> Reader<'a> {
    pub(crate) fn new(memory: &'a GuestMemoryMmap, registers: PagingRegisters) -> Self {
        Self {
            memory,
            registers,
            pages: Default::default(),
            reads_left: Cell::new(MOST_READS),
        }
    }

    /// A reader of another address space in the same paging mode.
    pub(crate) fn under(&self, cr3: u64) -> Self {
        let registers = PagingRegisters {
            cr3,
            ..self.registers
        };
        Self::new(self.memory, registers)
    }

    /// The entries of a `list_head` or an `hlist_head`, whose links are at `link` in each.
    pub(crate) fn list(&self, head: u64, link: u64) -> impl Iterator<Item = u64> {
        let next = move |&node: &u64| self.pointer(node, 0).filter(|&next| next != head);
        std::iter::successors(next(&head), next).map(move |node| node.wrapping_sub(link))
    }

    pub(crate) fn translate(&self, address: u64) -> Option<u64> {
        let space = AddressSpace::new(self.memory, self.registers);
        Some(space.translate(LinearAddress(address))?.0)
    }

    pub(crate) fn physical_page(&self, address: u64) -> Option<VolatileSlice<'a>> {
        let page = self.memory.get_slice(GuestAddress(address), PAGE as usize);
        page.ok()
    }

    /// From `address` to the end of its page.
    fn rest_of_page(&self, address: u64) -> Option<VolatileSlice<'a>> {
        self.reads_left.set(self.reads_left.get().checked_sub(1)?);
        let number = address / PAGE;
        let slot = &self.pages[number as usize % CACHED_PAGES];
        let page = match slot.get() {
            Some((cached, page)) if cached == number => page,
            _ => self.physical_page(self.translate(number * PAGE)?)?,
        };
        slot.set(Some((number, page)));
        page.offset((address % PAGE) as usize).ok()
    }

    /// The field at `offset` of the structure at `base`. It must not straddle pages.
    pub(crate) fn field<T: ByteValued>(&self, base: u64, offset: u64) -> Option<T> {
        let rest = self.rest_of_page(base.wrapping_add(offset))?;
        Some(rest.get_ref(0).ok()?.load())
    }

    pub(crate) fn word(&self, base: u64, offset: u64) -> Option<u64> {
        self.field(base, offset)
    }

    /// A field that points somewhere.
    pub(crate) fn pointer(&self, base: u64, offset: u64) -> Option<u64> {
        self.word(base, offset).filter(|&pointer| pointer != 0)
    }

    /// Fills as much of `bytes` as is present without a gap, and says how much that was.
    pub(crate) fn fill(&self, address: u64, bytes: &mut [u8]) -> usize {
        let mut done = 0;
        while done < bytes.len()
            && let Some(rest) = self.rest_of_page(address.wrapping_add(done as u64))
        {
            done += rest.copy_to(&mut bytes[done..]);
        }
        done
    }

    /// The caller bounds `length`.
    pub(crate) fn bytes(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        (self.fill(address, &mut bytes) == length).then_some(bytes)
    }

    /// A C string, cut short at `LONGEST` bytes.
    pub(crate) fn string<const LONGEST: usize>(&self, base: u64, offset: u64) -> Option<String> {
        let mut bytes = [0; LONGEST];
        let present = self.fill(base.wrapping_add(offset), &mut bytes);
        (present > 0).then(|| String::from_utf8_lossy(until_nul(&bytes)).into_owned())
    }
}

pub(crate) fn until_nul(bytes: &[u8]) -> &[u8] {
    &bytes[..memchr::memchr(0, bytes).unwrap_or(bytes.len())]
}

/// `N` bytes of a copy of guest memory.
pub(crate) fn array_at<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

pub(crate) fn u32_at(bytes: &[u8], at: usize) -> Option<u32> {
    array_at(bytes, at).map(u32::from_le_bytes)
}

pub(crate) fn u64_at(bytes: &[u8], at: usize) -> Option<u64> {
    array_at(bytes, at).map(u64::from_le_bytes)
}
