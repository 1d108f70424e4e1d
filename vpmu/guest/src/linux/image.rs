//! Finds Linux's image in guest memory, wherever KASLR has put it.

use std::ops::Range;

use memchr::memmem;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use crate::reader::Reader;
use crate::{PagingRegisters, VcpuState};

/// Linux maps its image somewhere in here (Documentation/arch/x86/x86_64/mm.rst).
pub(super) const KERNEL_MAP: Range<u64> = 0xffff_ffff_8000_0000..0xffff_ffff_c000_0000;
/// The image starts at a multiple of this, and is mapped in pages of this size at first.
const ALIGNMENT: usize = 2 << 20;
/// The most that is copied of any one part.
const LARGEST_PART: u64 = 64 << 20;
const MOST_SEARCHED: u64 = 128 << 20;
const MOST_MATCHES: usize = 16;

/// With page-table isolation a process has two roots, and user mode runs on the upper one.
const USER_ROOT: u64 = 1 << 12;

/// A reader that sees all of the kernel, even if the vCPU is in user mode.
pub(super) fn kernel_reader<'a>(memory: &'a GuestMemoryMmap, state: &VcpuState) -> Reader<'a> {
    let own = Reader::new(memory, state.paging);
    if state.paging.cr3 & USER_ROOT == 0 {
        return own;
    }
    // Without isolation the page below is anything, but if it maps the IDT it is a root too.
    let twin = own.under(state.paging.cr3 & !USER_ROOT);
    match twin.translate(state.idt) == own.translate(state.idt) {
        true => twin,
        false => own,
    }
}

/// The image is contiguous in physical memory, so it can be read while the guest runs, with no
/// help from page tables that may be freed meanwhile.
pub(crate) struct Image<'a> {
    memory: &'a GuestMemoryMmap,
    pub(super) addresses: Range<u64>,
    physical_start: u64,
    paging: PagingRegisters,
}

impl<'a> Image<'a> {
    pub(crate) fn locate(memory: &'a GuestMemoryMmap, state: &VcpuState) -> Option<Self> {
        if !state.paging.is_long_mode() {
            return None;
        }
        let reader = kernel_reader(memory, state);
        let mut mapped = (KERNEL_MAP.step_by(ALIGNMENT))
            .filter_map(|address| Some((address, reader.translate(address)?)));
        let (start, physical_start) = mapped.next()?;
        let (last, _) = mapped.last()?;
        Some(Self {
            memory,
            addresses: start..last + ALIGNMENT as u64,
            physical_start,
            paging: state.paging,
        })
    }

    /// The view under the page tables at this address in the image.
    pub(super) fn paging_under(&self, root: u64) -> Option<PagingRegisters> {
        let cr3 = self
            .physical_start
            .checked_add(root.checked_sub(self.addresses.start)?)?;
        Some(PagingRegisters { cr3, ..self.paging })
    }

    /// The first few addresses that hold `text`.
    pub(super) fn find(&self, text: &'static [u8]) -> impl Iterator<Item = u64> {
        let Range { start, end } = self.addresses;
        let in_chunk = move |chunk: u64| {
            let bytes = self.copy(chunk..end.min(chunk + (ALIGNMENT + text.len() - 1) as u64))?;
            let places = memmem::find_iter(&bytes, text).take(MOST_MATCHES);
            Some(places.map(|at| chunk + at as u64).collect::<Vec<_>>())
        };
        let chunks = (start..end.min(start + MOST_SEARCHED)).step_by(ALIGNMENT);
        chunks.map_while(in_chunk).flatten().take(MOST_MATCHES)
    }

    /// The numbers that the release in its banner starts with, such as `6.12.1`.
    pub(super) fn version(&self) -> Option<String> {
        const BANNER: &[u8] = b"Linux version ";
        self.find(BANNER).find_map(|at| {
            let at = at + BANNER.len() as u64;
            let release = self.copy(at..at + 12)?.into_iter().map(char::from);
            let version = release.take_while(|&c| c.is_ascii_digit() || c == '.');
            Some(version.collect::<String>()).filter(|version| !version.is_empty())
        })
    }

    pub(super) fn copy(&self, part: Range<u64>) -> Option<Vec<u8>> {
        let offset = part.start.checked_sub(self.addresses.start)?;
        let length = part.end.checked_sub(part.start)?;
        if length == 0 || length > LARGEST_PART || part.end > self.addresses.end {
            return None;
        }
        let mut bytes = vec![0; length as usize];
        let place = GuestAddress(self.physical_start + offset);
        self.memory.read_slice(&mut bytes, place).ok()?;
        Some(bytes)
    }
}
