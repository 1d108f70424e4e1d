//! The host's exact count of what a guest's programs run in user mode, by place in their files.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use vm_memory::GuestMemoryMmap;
use vpmu_core::{Branch, Cpuid, Rings};
use vpmu_guest::{Inspector, Mapping, Observer, VcpuState};
use vpmu_kvm::{BlockCount, BranchSink, Outputs};

use crate::error::Result;
use crate::requests::Mailbox;
use crate::sync::lock;
use crate::{fixed_cpu, trace};

/// Past these, code counts as [`Place::UNKNOWN`], and further paths are left out.
const MOST_OBJECTS: usize = 1024;
const MOST_PLACES: usize = 1 << 20;
const MOST_PATHS: usize = 1 << 21;

/// An address in a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Place {
    /// An index into [`Tally::objects`].
    pub object: u32,
    /// From where the file's lowest segment is loaded.
    pub offset: u64,
}

impl Place {
    /// In no known mapping. Its object is none of the tally's.
    pub const UNKNOWN: Self = Self {
        object: u32::MAX,
        offset: 0,
    };
}

/// A file that code has run from.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CodeObject {
    /// Its code, as if the file were loaded at zero.
    pub mapping: Mapping,
    /// Whether it was a process's executable, and not a library.
    pub is_program: bool,
}

/// All that has been counted.
#[derive(Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Tally {
    /// The files.
    pub objects: Vec<CodeObject>,
    /// For the start of each block: its instructions, its branches that were not taken, and those
    /// that were, by [kind](vpmu_core::BranchKind).
    pub blocks: Vec<(Place, [u64; 6])>,
    /// How often a branch from the first place to the second was followed by one from the third.
    pub paths: Vec<([Place; 3], u64)>,
    /// Whether there were more paths than that.
    pub lacks_paths: bool,
    /// The vendor of the CPU that the guest saw.
    pub vendor: String,
    /// The features of the [fixed CPU](crate::Extras::has_fixed_cpu) that the host could not give it.
    pub missing_features: Vec<String>,
}

#[derive(Default)]
struct Totals {
    instructions: u64,
    objects: Vec<CodeObject>,
    blocks: HashMap<Place, [u64; 6]>,
    paths: HashMap<[Place; 3], u64>,
    lacks_paths: bool,
    /// The file of process 1, which its children also run until they execute another.
    init: Option<String>,
}

impl Totals {
    fn object(&mut self, mapping: &Mapping, is_program: bool) -> Option<u32> {
        let [start, end] =
            [mapping.start, mapping.end].map(|address| address.wrapping_sub(mapping.base));
        let is_it = |object: &CodeObject| {
            (&object.mapping.path, &object.mapping.id) == (&mapping.path, &mapping.id)
        };
        let index = self.objects.iter().position(is_it).or_else(|| {
            let mapping = Mapping {
                start,
                end,
                base: 0,
                ..mapping.clone()
            };
            (self.objects.len() < MOST_OBJECTS).then(|| {
                self.objects.push(CodeObject {
                    mapping,
                    is_program,
                });
                self.objects.len() - 1
            })
        })?;
        let known = &mut self.objects[index].mapping;
        (known.start, known.end) = (known.start.min(start), known.end.max(end));
        Some(index as u32)
    }
}

/// While this lives, the user mode of every process but the guest's init is counted.
pub struct Counter {
    totals: Arc<Mutex<Totals>>,
    is_over: Arc<AtomicBool>,
    cpuid: Cpuid,
}

impl Counter {
    pub(crate) fn start(
        vcpus: &[Mailbox],
        (inspector, is_over): (Arc<Inspector>, Arc<AtomicBool>),
        cpuid: Cpuid,
        with_paths: bool,
    ) -> Result<Self> {
        let counter = Self {
            totals: Arc::default(),
            is_over,
            cpuid,
        };
        trace::attach(vcpus, || Sink {
            totals: counter.totals.clone(),
            is_over: counter.is_over.clone(),
            observer: Observer::new(inspector.clone()),
            mappings: Arc::default(),
            objects: Vec::new(),
            last_branches: HashMap::default(),
            with_paths,
        })?;
        Ok(counter)
    }

    /// How many there have been so far.
    pub fn instructions(&self) -> u64 {
        lock(&self.totals).instructions
    }

    /// Takes all that has been counted so far.
    pub fn take(&self) -> Tally {
        let totals = std::mem::take(&mut *lock(&self.totals));
        // In order, so that the same files are looked up first in every run.
        let mut blocks = Vec::from_iter(totals.blocks);
        blocks.sort_unstable_by_key(|(place, _)| (place.object, place.offset));
        let (vendor, missing_features) = fixed_cpu::describe(self.cpuid.clone());
        Tally {
            vendor,
            missing_features,
            objects: totals.objects,
            blocks,
            paths: totals.paths.into_iter().collect(),
            lacks_paths: totals.lacks_paths,
        }
    }
}

impl Drop for Counter {
    fn drop(&mut self) {
        self.is_over.store(true, Ordering::Relaxed);
    }
}

/// One vCPU's end.
struct Sink {
    totals: Arc<Mutex<Totals>>,
    is_over: Arc<AtomicBool>,
    observer: Observer,
    with_paths: bool,
    /// The last task's mappings, and the object of each.
    mappings: Arc<[Mapping]>,
    objects: Vec<Option<u32>>,
    /// By thread.
    last_branches: HashMap<u32, Branch>,
}

impl Sink {
    /// Looks at the current task. Returns its thread ID if it is to be counted.
    fn observe(&mut self, memory: &GuestMemoryMmap, state: &VcpuState) -> Option<u32> {
        let (task, mappings) = self.observer.task(memory, state)?;
        let mappings = mappings.unwrap_or_default();
        let program = mappings.first().map(|mapping| &mapping.path);
        let totals = &mut *lock(&self.totals);
        if task.pid == 1 && totals.init.is_none() {
            totals.init = program.cloned();
        }
        if task.pid == 1 || program.is_some() && program == totals.init.as_ref() {
            return None;
        }
        if !Arc::ptr_eq(&self.mappings, &mappings) {
            let objects = mappings.iter().enumerate();
            self.objects = objects
                .map(|(index, mapping)| totals.object(mapping, index == 0))
                .collect();
            self.mappings = mappings;
        }
        Some(task.tid)
    }

    fn place(&self, address: u64) -> Place {
        let index = self
            .mappings
            .partition_point(|mapping| mapping.end <= address);
        match (self.mappings.get(index), self.objects.get(index)) {
            (Some(mapping), Some(&Some(object))) if mapping.start <= address => Place {
                offset: address.wrapping_sub(mapping.base),
                object,
            },
            _ => Place::UNKNOWN,
        }
    }
}

impl BranchSink for Sink {
    fn rings(&self) -> Rings {
        Rings::USER
    }

    fn outputs(&self) -> Outputs {
        Outputs {
            branches: self.with_paths,
            blocks: true,
        }
    }

    fn is_over(&self) -> bool {
        self.is_over.load(Ordering::Relaxed)
    }

    fn covers_current_task(&mut self, memory: &GuestMemoryMmap, state: &VcpuState) -> bool {
        self.observe(memory, state).is_some()
    }

    fn count(&mut self, memory: &GuestMemoryMmap, state: &VcpuState, blocks: &[BlockCount]) {
        if self.observe(memory, state).is_none() {
            return;
        }
        let totals = &mut *lock(&self.totals);
        for block in blocks.iter().filter(|block| block.instructions > 0) {
            let mut place = self.place(block.address);
            if totals.blocks.len() >= MOST_PLACES && !totals.blocks.contains_key(&place) {
                place = Place::UNKNOWN;
            }
            let [conditional, jumps, calls, returns] = block.branch_counts.taken;
            let more = [
                block.instructions,
                block.branch_counts.not_taken,
                conditional,
                jumps,
                calls,
                returns,
            ];
            for (total, more) in totals.blocks.entry(place).or_default().iter_mut().zip(more) {
                *total += more;
            }
            totals.instructions += block.instructions;
        }
    }

    fn push(&mut self, _: u16, memory: &GuestMemoryMmap, state: VcpuState, branches: &[Branch]) {
        let (Some(thread), Some(&last)) = (self.observe(memory, &state), branches.last()) else {
            return;
        };
        // Most paths come many times, so they are added up before their places are looked for.
        let mut paths = HashMap::<[u64; 3], u64>::default();
        if self.last_branches.len() > MOST_PLACES {
            self.last_branches.clear();
        }
        let mut before = self.last_branches.insert(thread, last);
        for &branch in branches {
            if let Some(Branch { from, to }) = before.replace(branch) {
                *paths.entry([from, to, branch.from]).or_default() += 1;
            }
        }
        let totals = &mut *lock(&self.totals);
        for (path, times) in paths {
            let path = path.map(|address| self.place(address));
            match totals.paths.len() < MOST_PATHS || totals.paths.contains_key(&path) {
                true => *totals.paths.entry(path).or_default() += times,
                false => totals.lacks_paths = true,
            }
        }
    }
}
