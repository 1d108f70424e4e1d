//! Has the guest's own CPU run copies of a 64-bit program's code, which count and log their branches.
//!
//! The copies lie in a code cache: guest memory that the guest has not been told of. While a vCPU
//! runs them it has a top-level page table of ours, with the program's half of the guest's, and an
//! IDT whose handlers exit at once. Its loads, stores and faults are therefore the hardware's
//! business, and the guest's kernel never runs, or sees an address, in the cache.
//!
//! | Module | Job |
//! |---|---|
//! | `arena` | keeps one address space's translations, and links them |
//! | `recover` | finds the program's state, wherever the vCPU has stopped |
//! | `emit`, `form`, `point` | write the translations, and what each place in them means |
//! | `sources`, `space` | find out whether the program's code has changed |
//! | `layout` | lays an arena's memory out |

mod arena;
mod emit;
mod form;
mod layout;
mod point;
mod recover;
mod sources;
mod space;

use std::hash::{BuildHasher, RandomState};

use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, VolatileSlice};
use vpmu_core::{Branch, Headroom};
use vpmu_guest::{LinearAddress, PagingRegisters};

use crate::instruction::LONGEST;
use crate::page::PAGE;
use crate::{BlockCount, Outputs, Registers};
use arena::Arena;
use emit::BLOCK_LENGTH;
use layout::{
    BUDGET, BUDGET_FLOOR, GDT, IDT, LOG, LOG_HEAD, Memory, RECORD_SIZE, SIZE, TAKEN, TSS,
};
use point::Resume;
use recover::Start;
pub use recover::Stay;
use space::Space;

/// How many address spaces keep their translations.
const ARENAS: usize = 6;
/// The most instructions in one stay.
const LONGEST_STAY: u64 = 8 << 20;
/// Below this much headroom, the interpreter is cheaper than entering the cache.
const LEAST_HEADROOM: Headroom = Headroom {
    instructions: 2 * BLOCK_LENGTH as u64,
    records: 16,
};

/// The registers with which a vCPU enters the code cache. It also needs I/O privilege level 3.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the registers are named by the architecture")]
pub struct Entrance {
    pub rip: u64,
    pub cr3: u64,
    /// The bases of the tables. The GDT has two entries, and the IDT all 256.
    pub gdt: u64,
    pub idt: u64,
    pub tss: u64,
}

/// Why a vCPU is not to enter the code cache just now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Obstacle {
    /// Its next instruction has no translation.
    Instruction,
    /// That is on a page which is absent, or which the program could write to.
    Page,
    /// A PMI is about to be due.
    Headroom,
}

struct Visit {
    arena: usize,
    paging: PagingRegisters,
    start: Start,
}

/// One vCPU's code cache.
pub struct Translator<'m> {
    memory: &'m GuestMemoryMmap,
    cache: VolatileSlice<'m>,
    physical: u64,
    port: u8,
    arenas: Vec<Arena<'m>>,
    entries: u64,
    /// The present or last one.
    visit: Option<Visit>,
}

impl<'m> Translator<'m> {
    /// The size of its cache. Only the part that it uses is touched.
    pub const CACHE_SIZE: u64 = ARENAS as u64 * SIZE as u64;

    /// It uses the part of `cache` from `start`, which must be aligned to 2 MiB. The guest must have
    /// `cache` at the same physical addresses. Translated code exits with an `OUT` to `port`.
    pub fn new(
        memory: &'m GuestMemoryMmap,
        cache: &'m GuestMemoryMmap,
        start: GuestAddress,
        port: u8,
    ) -> Option<Self> {
        Some(Self {
            cache: cache.get_slice(start, Self::CACHE_SIZE as usize).ok()?,
            physical: start.0,
            arenas: Vec::new(),
            entries: 0,
            visit: None,
            memory,
            port,
        })
    }

    /// Prepares the cache for 64-bit user code at `rip`, which will not exceed `headroom`.
    /// `last_fault` is CR2.
    pub fn enter(
        &mut self,
        paging: PagingRegisters,
        rip: u64,
        last_fault: u64,
        headroom: Headroom,
        outputs: Outputs,
    ) -> Result<Entrance, Obstacle> {
        let space = Space {
            memory: self.memory,
            paging,
        };
        let mut code = [0; LONGEST];
        space.view().read_into(LinearAddress(rip), &mut code);
        form::form(&form::decoder(&code, rip).decode()).ok_or(Obstacle::Instruction)?;
        if headroom.instructions < LEAST_HEADROOM.instructions
            || headroom.records < LEAST_HEADROOM.records
        {
            return Err(Obstacle::Headroom);
        }
        let mut lower_half = [0; PAGE as usize / 2];
        (self
            .memory
            .read_slice(&mut lower_half, GuestAddress(space.root())))
        .or(Err(Obstacle::Page))?;

        let index = self.arena_for(space.root());
        let arena = &mut self.arenas[index];
        if !arena.may_translate(&space, rip) {
            return Err(Obstacle::Page);
        }
        arena.review(&space, last_fault, outputs);
        let block = arena.block(&space, rip).ok_or(Obstacle::Page)?;

        // A block is begun only if all of it fits. The VMM logs the record that does not.
        let room = (headroom.records - 1).min(((SIZE - LOG) / RECORD_SIZE).into());
        let start = Start {
            budget: BUDGET_FLOOR + headroom.instructions.min(LONGEST_STAY)
                - u64::from(BLOCK_LENGTH),
            log: SIZE
                - if outputs.branches {
                    room as u32 * RECORD_SIZE
                } else {
                    0
                },
        };
        arena.log_start = arena.log_start.min(start.log);
        let memory = &arena.memory;
        memory.set(BUDGET, start.budget);
        memory.set(LOG_HEAD, memory.linear(start.log));
        memory.write(TAKEN, &[0; 32]);
        self.visit = Some(Visit {
            arena: index,
            paging,
            start,
        });
        Ok(Entrance {
            rip: memory.linear(block),
            cr3: paging.cr3 ^ space.root()
                | memory.build_root(&lower_half, space.has_five_levels()),
            gdt: memory.linear(GDT),
            idt: memory.linear(IDT),
            tss: memory.linear(TSS),
        })
    }

    fn arena_for(&mut self, owner: u64) -> usize {
        let own = self.arenas.iter().position(|arena| arena.owner == owner);
        let index = own.unwrap_or_else(|| {
            if self.arenas.len() < ARENAS {
                self.add_arena();
            }
            let oldest = (0..self.arenas.len()).min_by_key(|&index| self.arenas[index].last_used);
            let index = oldest.unwrap_or(0);
            self.arenas[index].give_to(owner);
            index
        });
        self.entries += 1;
        self.arenas[index].last_used = self.entries;
        index
    }

    fn add_arena(&mut self) {
        let offset = self.arenas.len() * SIZE as usize;
        let bytes = self
            .cache
            .subslice(offset, SIZE as usize)
            .expect("the cache has room for each");
        // At random, so that a wild pointer into the kernel's half faults as it would without us.
        let linear = 0xffff_8000_0000_0000 | RandomState::new().hash_one(offset) << 24;
        let memory = Memory::new(bytes, self.physical + offset as u64, linear, self.port);
        self.arenas.push(Arena::new(memory, self.port));
    }

    /// The vCPU has exited at `rip` through the port. If it only needed its next block, returns
    /// where in the cache it is to go on.
    pub fn link(&mut self, rip: u64) -> Option<u64> {
        let &Visit { arena, paging, .. } = self.visit.as_ref()?;
        let arena = &mut self.arenas[arena];
        let space = Space {
            memory: self.memory,
            paging,
        };
        let next = arena.link(&space, arena.memory.offset(rip)?)?;
        Some(arena.memory.linear(next))
    }

    /// Changes the registers of a vCPU that has stopped anywhere in the cache into the program's,
    /// and adds its outputs to `branches` and `blocks`. `None` if the guest has damaged the cache.
    pub fn leave(
        &mut self,
        registers: &mut Registers,
        branches: &mut Vec<Branch>,
        blocks: &mut Vec<BlockCount>,
    ) -> Option<Stay> {
        let Visit {
            arena,
            paging,
            start,
        } = self.visit.as_ref()?;
        recover::recover(
            &self.arenas[*arena],
            *start,
            paging,
            registers,
            branches,
            blocks,
        )
    }

    /// Whether the last stay may have left an address of the cache in the x87 instruction pointer.
    pub fn may_have_run_x87(&self) -> bool {
        (self.visit.as_ref()).is_some_and(|visit| self.arenas[visit.arena].has_x87)
    }

    /// The program's instruction that the one at `address` was copied from, in the last stay.
    pub fn original_of(&self, address: u64) -> Option<u64> {
        let arena = &self.arenas[self.visit.as_ref()?.arena];
        match arena.points().at(arena.memory.offset(address)?)?.resume {
            Resume::At(original) => Some(original),
            _ => None,
        }
    }
}
