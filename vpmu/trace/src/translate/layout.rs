//! One arena of the code cache: the memory that the CPU needs to run one address space's
//! translations, and to bring every interrupt and exception back to the VMM.
//!
//! Its offsets are the same in physical and in linear memory. The guest's kernel can reach it by
//! its physical address, and the program can write to its data and log, so nothing that is read
//! from it is trusted.

use std::ops::Range;

use vm_memory::{Bytes, VolatileSlice};

use crate::page::PAGE;

const LARGE_PAGE: u32 = 2 << 20;

// Page tables, which are not mapped themselves. The second is for five-level paging only.
const ROOT: u32 = 0;
const LEVEL_4: u32 = 0x1000;
const LEVEL_3: u32 = 0x2000;
const LEVEL_2: u32 = 0x3000;
const LEVEL_1: u32 = 0x4000;

// For ring 0.
pub(super) const IDT: u32 = 0x5000;
pub(super) const GDT: u32 = 0x6000;
pub(super) const TSS: u32 = 0x6080;
const STACK_TOP: u32 = 0x7000;
pub(super) const HANDLERS: u32 = 0x7000;
pub(super) const HANDLER_SIZE: u32 = 4;

// Words that translated code writes.
const DATA: u32 = 0x8000;
/// The values of the one or two registers that it has borrowed.
pub(super) const BORROWED: [u32; 2] = [DATA, DATA + 8];
/// The target of the last indirect branch, and the offset of its translation.
pub(super) const TARGET: u32 = DATA + 16;
pub(super) const SITE: u32 = DATA + 24;
/// The low bits count instructions down, and the rest count conditional branches up.
pub(super) const BUDGET: u32 = DATA + 32;
pub(super) const BUDGET_BITS: u32 = 24;
/// The budget has run out when it is below this, so that its third byte is zero.
pub(super) const BUDGET_FLOOR: u64 = 1 << 16;
/// The linear address of the log's next record.
pub(super) const LOG_HEAD: u32 = DATA + 40;
/// A count of taken branches for each kind, unless the edges count themselves.
pub(super) const TAKEN: u32 = DATA + 48;

/// A word for each edge that counts how often it is taken. The code has room for fewer edges.
pub(super) const EDGE_COUNTS: u32 = 0x10000;
const EDGE_COUNTS_END: u32 = EDGE_COUNTS + (1 << 20);

/// For each value of a target's low 16 bits, where in the code its chain of checks starts.
pub(super) const LOOKUP: u32 = CODE - (4 << 16);
pub(super) const CODE: u32 = LARGE_PAGE;
pub(super) const CODE_END: u32 = CODE + 3 * LARGE_PAGE;
/// Pairs of source and target. The page after it is not mapped, so a full log faults.
pub(super) const LOG: u32 = CODE_END;
pub(super) const RECORD_SIZE: u32 = 16;
pub(super) const SIZE: u32 = LOG + LARGE_PAGE;

/// `OUT` of AL to a port that follows.
pub(super) const OUT: u8 = 0xe6;

const PRESENT: u64 = 0x61;
const WRITABLE: u64 = 1 << 1;
const USERS: u64 = 1 << 2;
const LARGE: u64 = 1 << 7;
const TABLE: u64 = 0x27;

#[derive(Clone, Copy)]
pub(super) struct Memory<'m> {
    bytes: VolatileSlice<'m>,
    physical: u64,
    /// In the upper half, and aligned so that one table of large pages covers it.
    linear: u64,
}

impl<'m> Memory<'m> {
    /// Sets up its tables and handlers. The handlers exit through `port`.
    pub(super) fn new(bytes: VolatileSlice<'m>, physical: u64, linear: u64, port: u8) -> Self {
        let memory = Self {
            bytes,
            physical,
            linear,
        };
        memory.zero(ROOT..DATA);
        memory.map();
        // A code segment for ring 0, and its stack.
        memory.set(GDT + 8, 0x00af_9b00_0000_ffff);
        memory.set(TSS + 4, memory.linear(STACK_TOP));
        for vector in 0..256 {
            let handler = HANDLERS + vector * HANDLER_SIZE;
            memory.write(handler, &[OUT, port, 0xeb, 0xfc]);
            let address = memory.linear(handler);
            let gate = address & 0xffff | 8 << 16 | 0x8e << 40 | address >> 16 << 48;
            memory.set(IDT + 16 * vector, gate);
            memory.set(IDT + 16 * vector + 8, address >> 32);
        }
        memory
    }

    fn map(&self) {
        let link = |table: u32, shift: u32, offset: u32, to: u32, bits| {
            let index = (self.linear(offset) >> shift) as u32 % 512;
            self.set(table + 8 * index, self.physical(to) | bits);
        };
        link(LEVEL_4, 39, 0, LEVEL_3, TABLE);
        link(LEVEL_3, 30, 0, LEVEL_2, TABLE);
        link(LEVEL_2, 21, 0, LEVEL_1, TABLE);
        for (pages, rights) in [
            (IDT..GDT, 0),
            (GDT..HANDLERS, WRITABLE),
            (HANDLERS..DATA, 0),
            (DATA..DATA + 1, USERS | WRITABLE),
            (EDGE_COUNTS..EDGE_COUNTS_END, USERS | WRITABLE),
            (LOOKUP..CODE, USERS),
        ] {
            for page in pages.step_by(PAGE as usize) {
                link(LEVEL_1, 12, page, page, PRESENT | rights);
            }
        }
        for page in (CODE..SIZE).step_by(LARGE_PAGE as usize) {
            let rights = if page == LOG { WRITABLE } else { 0 };
            link(LEVEL_2, 21, page, page, PRESENT | USERS | LARGE | rights);
        }
    }

    /// Makes the root table the lower half of the guest's, and this arena. Returns its address.
    pub(super) fn build_root(
        &self,
        lower_half: &[u8; PAGE as usize / 2],
        has_five_levels: bool,
    ) -> u64 {
        self.write(ROOT, lower_half);
        let (index, next) = match has_five_levels {
            true => (511, LEVEL_4),
            false => ((self.linear >> 39) as u32 % 512, LEVEL_3),
        };
        self.set(ROOT + 8 * index, self.physical(next) | TABLE);
        self.physical(ROOT)
    }

    /// Leaves nothing of a process for the next to find.
    pub(super) fn wipe(&self, code_end: u32, log_start: u32) {
        for range in [DATA..DATA + 1, LOOKUP..code_end, log_start..SIZE] {
            self.zero(range);
        }
    }

    /// In whole pages.
    fn zero(&self, range: Range<u32>) {
        for page in (range.start / PAGE as u32)..range.end.div_ceil(PAGE as u32) {
            self.write(page * PAGE as u32, &[0; PAGE as usize]);
        }
    }

    fn physical(&self, offset: u32) -> u64 {
        self.physical + u64::from(offset)
    }

    pub(super) fn linear(&self, offset: u32) -> u64 {
        self.linear + u64::from(offset)
    }

    /// The offset of a linear address, if that is in the arena or at its end.
    pub(super) fn offset(&self, address: u64) -> Option<u32> {
        (address.wrapping_sub(self.linear).try_into().ok()).filter(|&offset| offset <= SIZE)
    }

    /// What lies beyond the end reads as zero.
    pub(super) fn get(&self, offset: u32) -> u64 {
        self.bytes.read_obj(offset as usize).unwrap_or(0)
    }

    pub(super) fn set(&self, offset: u32, value: u64) {
        self.write(offset, &value.to_le_bytes());
    }

    pub(super) fn read(&self, offset: u32, into: &mut [u8]) {
        let _ = self.bytes.read(into, offset as usize);
    }

    pub(super) fn write(&self, offset: u32, bytes: &[u8]) {
        (self.bytes.write_slice(bytes, offset as usize)).expect("the layout fits the arena");
    }
}
