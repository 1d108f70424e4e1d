//! The task that a vCPU is running.

use super::Landmarks;
use super::btf::Btf;
use super::unwind::{Cursor, PT_REGS_SIZE};
use crate::Task;
use crate::reader::Reader;

const NAME_SIZE: usize = 16;

pub(super) struct Tasks {
    /// These two are offsets from the kernel's GS base.
    current: u64,
    top_of_stack: u64,
    pub(super) tid: u64,
    pub(super) pid: u64,
    leader: u64,
    name: u64,
    pub(super) mm: u64,
    page_tables: u64,
    stack_bottom: u64,
}

/// A task's address space.
pub(super) struct Process<'a> {
    pub(super) mm: u64,
    pub(super) reader: Reader<'a>,
    pub(super) stack_bottom: u64,
}

impl Tasks {
    pub(super) fn read(btf: &Btf, landmarks: &Landmarks) -> Option<Self> {
        // From Linux 6.2 to 6.14 these variables are fields of one structure.
        let per_cpu = |variable, field| match landmarks.get("pcpu_hot") {
            Some(hot) => Some(hot.wrapping_add(btf.offset(field)?)),
            None => landmarks.get(variable),
        };
        Some(Self {
            current: per_cpu("current_task", "pcpu_hot.current_task")?,
            top_of_stack: per_cpu("cpu_current_top_of_stack", "pcpu_hot.top_of_stack")?,
            tid: btf.offset("task_struct.pid")?,
            pid: btf.offset("task_struct.tgid")?,
            leader: btf.offset("task_struct.group_leader")?,
            name: btf.offset("task_struct.comm")?,
            mm: btf.offset("task_struct.mm")?,
            page_tables: btf.offset("mm_struct.pgd")?,
            stack_bottom: btf.offset("mm_struct.start_stack")?,
        })
    }

    /// The address of the `task_struct`.
    pub(super) fn current(&self, reader: &Reader, gs_base: u64) -> Option<u64> {
        reader.pointer(gs_base, self.current)
    }

    pub(super) fn describe(&self, reader: &Reader, task: u64) -> Option<Task> {
        Some(Task {
            pid: reader.field(task, self.pid)?,
            tid: reader.field(task, self.tid)?,
            name: reader.string::<NAME_SIZE>(reader.pointer(task, self.leader)?, self.name)?,
        })
    }

    pub(super) fn thread_name(&self, reader: &Reader, task: u64) -> Option<String> {
        reader.string::<NAME_SIZE>(task, self.name)
    }

    /// `None` for a kernel thread.
    pub(super) fn process<'a>(&self, reader: &Reader<'a>, task: u64) -> Option<Process<'a>> {
        let mm = reader.pointer(task, self.mm)?;
        // In the middle of a context switch, CR3 is already another task's.
        let root = reader.translate(reader.pointer(mm, self.page_tables)?)?;
        Some(Process {
            mm,
            reader: reader.under(root),
            stack_bottom: reader.word(mm, self.stack_bottom)?,
        })
    }

    /// What the current task's last entry into the kernel saved.
    pub(super) fn entry_frame(&self, reader: &Reader, gs_base: u64) -> Option<Cursor> {
        let top = reader.pointer(gs_base, self.top_of_stack)?;
        Cursor::from_saved(reader, top.wrapping_sub(PT_REGS_SIZE))
    }
}
