//! Learns a guest's kernel once, and takes snapshots of its vCPUs with that knowledge.

use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use vm_memory::GuestMemoryMmap;

use crate::linux::{self, Caches, Image, Linux};
use crate::reader::Reader;
use crate::{Mapping, Snapshot, Stack, Task, VcpuState};

/// A search reads the whole kernel, so a guest may not have us do it again and again.
const SEARCHES: u8 = 3;
const BETWEEN_SEARCHES: Duration = Duration::from_secs(1);

/// What has been learnt of a guest's kernel.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Findings {
    /// If it is a Linux that can be read: its build ID, which may be empty.
    pub linux: Option<Vec<u8>>,
    /// What snapshots will lack, each with its remedy.
    pub lacks: Vec<String>,
}

/// What a guest's vCPUs share of their knowledge of it.
#[derive(Default)]
pub struct Inspector {
    /// `None` inside once the search is given up.
    linux: OnceLock<Option<Linux>>,
    findings: OnceLock<Findings>,
    searches: Mutex<(u8, Option<Instant>)>,
}

impl Inspector {
    /// Looks for Linux, unless it is known. The vCPU may have run on since `state` was read.
    /// If this is never called, or called before the kernel is up, a snapshot does it.
    pub fn learn(&self, memory: &GuestMemoryMmap, state: &VcpuState) {
        if self.linux.get().is_some() {
            return;
        }
        // Another vCPU that is searching must not hold this one up.
        let Ok(mut searches) = self.searches.try_lock() else {
            return;
        };
        let (count, last) = *searches;
        if last.is_some_and(|last| last.elapsed() < BETWEEN_SEARCHES) {
            return;
        }
        let Some(image) = Image::locate(memory, state) else {
            return;
        };
        let outcome = Linux::learn(&image);
        *searches = (count + 1, Some(Instant::now()));
        let (linux, findings) = match outcome {
            Some((linux, findings)) => (Some(linux), findings),
            None if count + 1 < SEARCHES => return,
            None => (None, Findings::lacking(linux::NO_KALLSYMS)),
        };
        self.findings.get_or_init(|| findings);
        self.linux.get_or_init(|| linux);
    }

    /// `None` until Linux has been found, or given up on.
    pub fn findings(&self) -> Option<&Findings> {
        self.findings.get()
    }

    fn linux(&self) -> Option<&Linux> {
        self.linux.get()?.as_ref()
    }

    /// The code through which Linux is entered and left.
    pub fn entry_text(&self) -> Option<Range<u64>> {
        Some(self.linux()?.entry_text.clone())
    }

    /// The address of Linux's `panic`.
    pub fn panic(&self) -> Option<u64> {
        self.linux()?.panic
    }

    /// Whether Linux is known to be still patching its own text.
    pub fn is_booting(&self, memory: &GuestMemoryMmap, state: &VcpuState) -> bool {
        self.linux()
            .is_some_and(|linux| linux.is_booting(memory, state))
    }

    /// Whether it can tell the guest's processes apart.
    pub fn knows_tasks(&self) -> bool {
        self.linux().is_some_and(Linux::knows_tasks)
    }
}

impl Findings {
    fn lacking(lack: &str) -> Self {
        Self {
            linux: None,
            lacks: vec![lack.into()],
        }
    }
}

/// Takes snapshots of one vCPU.
pub struct Observer {
    inspector: Arc<Inspector>,
    caches: Caches,
}

impl Observer {
    /// An observer that shares what it learns through `inspector`.
    pub fn new(inspector: Arc<Inspector>) -> Self {
        let caches = Caches::default();
        Self { inspector, caches }
    }

    /// Of a [snapshot](Self::snapshot), only the task and its mappings.
    pub fn task(
        &mut self,
        memory: &GuestMemoryMmap,
        state: &VcpuState,
    ) -> Option<(Task, Option<Arc<[Mapping]>>)> {
        self.inspector
            .linux()?
            .task(memory, state, &mut self.caches)
    }

    /// The function of Linux or one of its modules that has this address.
    pub fn kernel_function(
        &mut self,
        memory: &GuestMemoryMmap,
        state: &VcpuState,
        address: u64,
    ) -> Option<String> {
        self.inspector
            .linux()?
            .function(memory, state, &mut self.caches, address)
    }

    /// The vCPU must stay stopped meanwhile. The others may run.
    pub fn snapshot(&mut self, memory: &GuestMemoryMmap, state: &VcpuState) -> Snapshot {
        self.inspector.learn(memory, state);
        match self.inspector.linux.get() {
            Some(Some(linux)) if state.paging.is_long_mode() => {
                linux.snapshot(memory, state, &mut self.caches)
            }
            _ => {
                let reader = Reader::new(memory, state.paging);
                Snapshot {
                    in_kernel: state.in_kernel,
                    stack: Some(Stack::copy(&reader, &state.registers, state.is_64_bit, 0)),
                    ..Default::default()
                }
            }
        }
    }
}
