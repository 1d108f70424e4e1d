//! All of the guest's threads, read while its vCPUs run.

use super::Landmarks;
use super::btf::Btf;
use super::image::Image;
use super::tasks::Tasks;
use super::unwind::Cursor;
use crate::PagingRegisters;
use crate::reader::Reader;

/// Kernel threads included.
const MOST_PROCESSES: usize = 32 << 10;

pub(super) struct Threads {
    /// The kernel's own page tables, which no task's end can free.
    pub(super) paging: PagingRegisters,
    init_task: u64,
    processes: u64,
    flags: u64,
    signal: u64,
    thread_head: u64,
    thread_node: u64,
    state: u64,
    on_cpu: u64,
    switches: [u64; 2],
    saved_sp: u64,
}

/// A thread that is off the CPU. It stays equal for as long as that wait lasts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Sleeper {
    pub(crate) tid: u32,
    pub(crate) is_runnable: bool,
    pub(super) task: u64,
    switches: u64,
}

impl Threads {
    pub(super) fn read(btf: &Btf, landmarks: &Landmarks, image: &Image) -> Option<Self> {
        Some(Self {
            paging: image.paging_under(landmarks.get("init_top_pgt")?)?,
            init_task: landmarks.get("init_task")?,
            processes: btf.offset("task_struct.tasks")?,
            flags: btf.offset("task_struct.flags")?,
            signal: btf.offset("task_struct.signal")?,
            thread_head: btf.offset("signal_struct.thread_head")?,
            thread_node: btf.offset("task_struct.thread_node")?,
            state: btf.offset("task_struct.__state")?,
            on_cpu: btf.offset("task_struct.on_cpu")?,
            switches: [
                btf.offset("task_struct.nvcsw")?,
                btf.offset("task_struct.nivcsw")?,
            ],
            saved_sp: btf.offset("task_struct.thread.sp")?,
        })
    }

    /// Each process's first thread, the oldest first.
    pub(super) fn processes(&self, reader: &Reader) -> impl Iterator<Item = u64> {
        let head = self.init_task.wrapping_add(self.processes);
        reader.list(head, self.processes).take(MOST_PROCESSES)
    }

    pub(super) fn is_kernels(&self, reader: &Reader, task: u64) -> bool {
        const PF_KTHREAD: u32 = 1 << 21;
        (reader.field::<u32>(task, self.flags)).is_none_or(|flags| flags & PF_KTHREAD != 0)
    }

    pub(super) fn of_process(&self, reader: &Reader, task: u64) -> impl Iterator<Item = u64> {
        let head = reader
            .pointer(task, self.signal)
            .map(|it| it.wrapping_add(self.thread_head));
        head.into_iter()
            .flat_map(|head| reader.list(head, self.thread_node))
    }

    /// `None` if it is on a CPU, or is the kernel's own.
    pub(super) fn sleeper(&self, reader: &Reader, tasks: &Tasks, task: u64) -> Option<Sleeper> {
        reader.pointer(task, tasks.mm)?;
        // Its width has varied, but only its low byte is ever set.
        reader
            .field::<u8>(task, self.on_cpu)
            .filter(|&on_cpu| on_cpu == 0)?;
        let [voluntary, forced] = self.switches.map(|offset| reader.word(task, offset));
        Some(Sleeper {
            tid: reader.field(task, tasks.tid)?,
            is_runnable: reader.field::<u32>(task, self.state)? == 0,
            switches: voluntary?.wrapping_add(forced?),
            task,
        })
    }

    /// Whether it has not run since, though it may have been woken.
    pub(super) fn still_sleeps(&self, reader: &Reader, tasks: &Tasks, earlier: Sleeper) -> bool {
        let now = self.sleeper(reader, tasks, earlier.task);
        now.is_some_and(|now| (now.tid, now.switches) == (earlier.tid, earlier.switches))
    }

    pub(super) fn cursor(&self, reader: &Reader, task: u64) -> Option<Cursor> {
        Cursor::switched_out(reader, reader.pointer(task, self.saved_sp)?)
    }
}
