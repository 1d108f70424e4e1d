//! What can be read of Linux with no vCPU stopped: its waiting threads, and its files.

use vm_memory::GuestMemoryMmap;

use super::{Caches, Linux, Sleeper};
use crate::files::{File, Query, Reply};
use crate::reader::Reader;
use crate::{Details, GuestSample};

impl Linux {
    pub(crate) fn knows_threads(&self) -> bool {
        self.threads.is_some() && self.tasks.is_some()
    }

    /// The programs' threads that are off the CPU, and whether `most` were enough to see them all.
    pub(crate) fn sleepers(&self, memory: &GuestMemoryMmap, most: usize) -> (Vec<Sleeper>, bool) {
        let Some((threads, tasks)) = self.threads.as_ref().zip(self.tasks.as_ref()) else {
            return (Vec::new(), true);
        };
        let reader = &Reader::new(memory, threads.paging);
        let programs = threads
            .processes(reader)
            .filter(|&task| !threads.is_kernels(reader, task));
        let mut all = programs.flat_map(|task| threads.of_process(reader, task));
        let sleepers =
            (all.by_ref().take(most)).filter_map(|task| threads.sleeper(reader, tasks, task));
        (sleepers.collect(), all.next().is_none())
    }

    /// `None` if it has run meanwhile, which may have changed its stacks.
    pub(crate) fn sample_sleeper(
        &self,
        memory: &GuestMemoryMmap,
        sleeper: Sleeper,
        caches: &mut Caches,
    ) -> Option<(GuestSample, Details)> {
        let (threads, tasks) = self.threads.as_ref().zip(self.tasks.as_ref())?;
        let reader = Reader::new(memory, threads.paging);
        let mut sample = GuestSample {
            in_kernel: true,
            task: Some(tasks.describe(&reader, sleeper.task)?),
            ..Default::default()
        };
        let start = threads.cursor(&reader, sleeper.task)?;
        let last = self.walk(&reader, start, &mut caches.modules, &mut sample.kernel);
        let process = tasks.process(&reader, sleeper.task)?;
        self.add_user_stack(&reader, last, Some(&process), caches, &mut sample);
        let details = Details {
            thread: tasks.thread_name(&reader, sleeper.task),
            registers: last.saved_registers(&reader),
        };
        threads
            .still_sleeps(&reader, tasks, sleeper)
            .then_some((sample, details))
    }

    pub(crate) fn read_file(&self, memory: &GuestMemoryMmap, query: &Query) -> Reply {
        let (threads, tasks) = self.threads.as_ref().zip(self.tasks.as_ref())?;
        let (cache, mappings) = self.page_cache.as_ref().zip(self.mappings.as_ref())?;
        let reader = &Reader::new(memory, threads.paging);
        let process = |pid: u32| {
            (threads.processes(reader)).find(|&task| reader.field(task, tasks.pid) == Some(pid))
        };
        let look_up = |task, path: &str| cache.look_up(reader, &mappings.files, task, path);
        let file = match query.file {
            File::Mapped { pid, address } => {
                // The first thread may have ended.
                let mut all = threads.of_process(reader, process(pid)?);
                let mm = all.find_map(|task| reader.pointer(task, tasks.mm))?;
                mappings.file_at(reader, mm, address)
            }
            File::Path(ref path) => look_up(process(1)?, path),
            File::PerfMap(pid) => {
                let path = |pid| format!("/tmp/perf-{pid}.map");
                // The map outlives its process.
                (process(pid).and_then(|task| look_up(task, &path(cache.own_pid(reader, task)?))))
                    .or_else(|| look_up(process(1)?, &path(pid)))
            }
            File::Disk(_) => None,
        };
        cache.part(reader, &mappings.files, file?, query)
    }
}
