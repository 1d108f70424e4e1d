//! Learns a guest's kernel once, and takes samples of its vCPUs with that knowledge.

use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use vm_memory::GuestMemoryMmap;

use crate::linux::{Caches, Image, Linux, Unreadable};
use crate::reader::Reader;
use crate::{Details, GuestSample, Mapping, Stack, Task, VcpuState};

/// A search reads the whole kernel. It is repeated only if it found no trace of Linux, and a guest
/// may not have us do even that again and again.
const SEARCHES: u8 = 3;
const BETWEEN_SEARCHES: Duration = Duration::from_secs(1);

/// What has been learnt of a guest's kernel.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Findings {
    /// If it is a Linux that can be read: its build ID, which may be empty.
    pub linux: Option<Vec<u8>>,
    /// What samples will lack, each with its remedy.
    pub lacks: Vec<String>,
}

/// What a guest's vCPUs share of their knowledge of it.
#[derive(Default)]
pub struct Inspector {
    /// `None` inside once the search is given up.
    linux: OnceLock<Option<Linux>>,
    findings: OnceLock<Findings>,
    failures: Arc<Mutex<Failures>>,
}

/// The searches that were in vain.
#[derive(Default)]
struct Failures {
    count: u8,
    last: Option<Instant>,
    /// Why there will be no more.
    verdict: Option<Unreadable>,
}

impl Inspector {
    /// Another inspector of the same boot. It learns for itself, but repeats no search that failed.
    pub fn sibling(&self) -> Self {
        Self {
            failures: self.failures.clone(),
            ..Self::default()
        }
    }

    /// Looks for Linux, unless it is known. The vCPU may have run on since `state` was read.
    /// If this is never called, or called before the kernel is up, a sample does it.
    pub fn learn(&self, memory: &GuestMemoryMmap, state: &VcpuState) {
        if self.linux.get().is_some() {
            return;
        }
        // Another vCPU that is searching must not hold this one up.
        let Ok(mut failures) = self.failures.try_lock() else {
            return;
        };
        let is_due = (failures.last).is_none_or(|last| last.elapsed() >= BETWEEN_SEARCHES);
        if failures.verdict.is_none()
            && is_due
            && let Some(image) = Image::locate(memory, state)
        {
            match Linux::learn(&image) {
                Ok((linux, findings)) => return self.conclude(Some(linux), findings),
                Err(Unreadable::NotLinux) if failures.count + 1 < SEARCHES => {
                    failures.count += 1;
                    failures.last = Some(Instant::now());
                }
                Err(verdict) => failures.verdict = Some(verdict),
            }
        }
        if let Some(verdict) = &failures.verdict {
            let lacks = vec![verdict.to_string()];
            self.conclude(None, Findings { linux: None, lacks });
        }
    }

    fn conclude(&self, linux: Option<Linux>, findings: Findings) {
        self.findings.get_or_init(|| findings);
        self.linux.get_or_init(|| linux);
    }

    /// `None` until Linux has been found, or given up on.
    pub fn findings(&self) -> Option<&Findings> {
        self.findings.get()
    }

    pub(crate) fn linux(&self) -> Option<&Linux> {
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

/// Takes samples of one vCPU.
pub struct Observer {
    inspector: Arc<Inspector>,
    caches: Caches,
}

impl Observer {
    /// The former name of [`Self::sample`].
    #[deprecated(note = "renamed to `sample`")]
    pub fn snapshot(&mut self, memory: &GuestMemoryMmap, state: &VcpuState) -> GuestSample {
        self.sample(memory, state)
    }

    /// An observer that shares what it learns through `inspector`.
    pub fn new(inspector: Arc<Inspector>) -> Self {
        let caches = Caches::default();
        Self { inspector, caches }
    }

    /// Of a [sample](Self::sample), only the task and its mappings.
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
    pub fn sample(&mut self, memory: &GuestMemoryMmap, state: &VcpuState) -> GuestSample {
        self.sample_in_detail(memory, state, None).0
    }

    /// The same with its details. `registers` are the vCPU's, as [`Details::registers`] has them.
    pub fn sample_in_detail(
        &mut self,
        memory: &GuestMemoryMmap,
        state: &VcpuState,
        registers: Option<[u64; 16]>,
    ) -> (GuestSample, Details) {
        self.inspector.learn(memory, state);
        match self.inspector.linux.get() {
            Some(Some(linux)) if state.paging.is_long_mode() => {
                linux.sample(memory, state, registers, &mut self.caches)
            }
            _ => {
                let reader = Reader::new(memory, state.paging);
                let sample = GuestSample {
                    in_kernel: state.in_kernel,
                    stack: Some(Stack::copy(&reader, &state.registers, state.is_64_bit, 0)),
                    ..Default::default()
                };
                (
                    sample,
                    Details {
                        thread: None,
                        registers,
                    },
                )
            }
        }
    }
}
