//! One address space's translations.

use std::collections::HashMap;

use super::emit::{BLOCK_SIZE, Emitter, jump};
use super::form::{decoder, form};
use super::layout::{CODE, CODE_END, EDGE_COUNTS, LOOKUP, Memory, SIZE, TARGET};
use super::point::{Point, Points, Purpose, Resume};
use super::sources::Sources;
use super::space::Space;
use crate::Outputs;
use crate::instruction::LONGEST;

const MOST_SOURCES: usize = 2048;
/// In bytes. A block that would be longer goes on in another.
const LONGEST_SOURCE: usize = 320;
/// Translating a block costs about as much as comparing this many pages.
const COMPARISONS_PER_BLOCK: u64 = 48;

pub(super) struct Arena<'m> {
    pub(super) memory: Memory<'m>,
    port: u8,
    /// The address space's top-level table.
    pub(super) owner: u64,
    pub(super) last_used: u64,
    pub(super) outputs: Outputs,
    /// How much of the log it may have written.
    pub(super) log_start: u32,
    pub(super) has_x87: bool,
    code_end: u32,
    /// Each block's offset, by the program's address.
    blocks: HashMap<u64, u32>,
    points: Points,
    sources: Sources<'m>,
    /// How many pages have been compared since the last flush, and how often that has led to one.
    comparisons: u64,
    trims: u32,
}

impl<'m> Arena<'m> {
    pub(super) fn new(memory: Memory<'m>, port: u8) -> Self {
        Self {
            owner: 0,
            last_used: 0,
            outputs: Outputs::default(),
            log_start: SIZE,
            has_x87: false,
            code_end: CODE,
            blocks: HashMap::new(),
            points: Points::default(),
            sources: Sources::default(),
            comparisons: 0,
            trims: 0,
            memory,
            port,
        }
    }

    pub(super) fn give_to(&mut self, owner: u64) {
        self.flush();
        (self.owner, self.trims, self.sources) = (owner, 0, Sources::default());
    }

    pub(super) fn points(&self) -> &Points {
        &self.points
    }

    pub(super) fn may_translate(&self, space: &Space, address: u64) -> bool {
        self.sources.may_fetch(space, address)
    }

    /// Drops the translations if they are out of date, or not worth keeping.
    pub(super) fn review(&mut self, space: &Space, last_fault: u64, outputs: Outputs) {
        self.comparisons += self.sources.len() as u64;
        // A flush sheds the pages that only the program's start needed.
        let is_worth_trimming =
            self.comparisons >> self.trims > COMPARISONS_PER_BLOCK * self.blocks.len() as u64;
        if is_worth_trimming {
            self.trims += 2;
            self.flush();
        } else if !self.sources.are_unchanged(space, last_fault) {
            // It may well be a new process with a dead one's table.
            self.trims = 0;
            self.flush();
        } else if self.is_full() || self.outputs != outputs {
            self.flush();
        }
        self.outputs = outputs;
    }

    fn is_full(&self) -> bool {
        self.code_end + BLOCK_SIZE > CODE_END || self.sources.len() >= MOST_SOURCES
    }

    fn flush(&mut self) {
        self.memory.wipe(self.code_end, self.log_start);
        self.blocks.clear();
        self.sources.clear();
        self.points = Points::default();
        (self.code_end, self.log_start) = (CODE, SIZE);
        (self.has_x87, self.comparisons) = (false, 0);
        self.emit(|emitter| emitter.miss());
    }

    /// Returns the offset of what `write` emits.
    fn emit(&mut self, write: impl FnOnce(&mut Emitter)) -> u32 {
        let old_edges = self.points.edges.len();
        let mut emitter = Emitter::new(self.code_end, &mut self.points, self.port, self.outputs);
        write(&mut emitter);
        self.memory.write(self.code_end, &emitter.code);
        self.has_x87 |= emitter.has_x87;
        let start = std::mem::replace(&mut self.code_end, emitter.here());
        // The last owner could write to counts that it had no edge for.
        for edge in old_edges..self.points.edges.len() {
            self.memory.set(EDGE_COUNTS + 8 * edge as u32, 0);
        }
        start
    }

    /// The offset of the translation for `address`, if it has one or can have.
    pub(super) fn block(&mut self, space: &Space<'m>, address: u64) -> Option<u32> {
        if let Some(&block) = self.blocks.get(&address) {
            return Some(block);
        }
        if self.is_full() {
            return None;
        }
        let mut source = self.sources.fetch(space, address, LONGEST_SOURCE)?.to_vec();
        // Only a block's first instruction may run into the next page.
        if source.len() < LONGEST && decoder(&source, address).decode().is_invalid() {
            let rest = self
                .sources
                .fetch(space, address + source.len() as u64, LONGEST)?;
            source.extend(rest);
        }
        form(&decoder(&source, address).decode())?;
        let mut end = address;
        let block = self.emit(|emitter| end = emitter.block(&source, address));
        self.sources.watch(address..end);
        self.blocks.insert(address, block);
        Some(block)
    }

    /// Code has exited at `offset` for want of its next block. Gives it that, so that it need not
    /// exit again, and returns where it is to go on.
    pub(super) fn link(&mut self, space: &Space<'m>, offset: u32) -> Option<u32> {
        let &Point {
            purpose, resume, ..
        } = self
            .points
            .at(offset)
            .filter(|point| point.offset == offset)?;
        match (purpose, resume) {
            (Purpose::Link, Resume::At(target)) => {
                let block = self.block(space, target)?;
                self.memory.write(offset, &jump(offset, block));
                Some(block)
            }
            (Purpose::Miss, _) if !self.is_full() => {
                let target = self.memory.get(TARGET);
                let block = self.block(space, target)?;
                let slot = LOOKUP + 4 * u32::from(target as u16);
                let next = CODE.wrapping_add(self.memory.get(slot) as u32);
                let check = self.emit(|emitter| emitter.check(target, block, next));
                self.memory.write(slot, &(check - CODE).to_le_bytes());
                Some(check)
            }
            _ => None,
        }
    }
}

impl Drop for Arena<'_> {
    fn drop(&mut self) {
        self.memory.wipe(self.code_end, self.log_start);
    }
}
