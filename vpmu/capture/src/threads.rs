//! The threads that work for a VM, as the host's kernel lists them. A VMM's own word would not
//! do: root profiles other users' VMs.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use nix::unistd::{Pid, getpid};

/// The name of a thread that profiles. Inside a VMM, it is still not the hypervisor.
pub const OWN_THREADS: &str = "profiler";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Thread {
    pub(crate) pid: Pid,
    pub(crate) tid: Pid,
    /// A VMM names the thread of vCPU 3 `vcpu3`.
    pub(crate) vcpu: Option<u16>,
}

/// The threads of a VMM and of its children, which serve its devices.
pub(crate) fn of_vm(vmm: Pid) -> Vec<Thread> {
    let mut threads = of_process(vmm);
    // passt makes itself private, and then only root may open events on it.
    let is_private = |pid| fs::read_link(format!("/proc/{pid}/exe")).is_err();
    let children = children(&threads).into_iter();
    for child in children.filter(|&child| !is_private(child) || is_private(vmm)) {
        let helper = |thread| Thread {
            vcpu: None,
            ..thread
        };
        threads.extend(of_process(child).into_iter().map(helper));
    }
    threads
}

/// A number that changes with a process's count of threads, and costs far less than their list.
pub(crate) fn census(pid: Pid) -> u64 {
    fs::metadata(format!("/proc/{pid}/task")).map_or(0, |folder| folder.nlink())
}

fn children(threads: &[Thread]) -> Vec<Pid> {
    let lists = threads.iter().filter_map(|Thread { pid, tid, .. }| {
        fs::read_to_string(format!("/proc/{pid}/task/{tid}/children")).ok()
    });
    let list: String = lists.collect();
    let children = list.split_whitespace().filter_map(|pid| pid.parse().ok());
    children
        .map(Pid::from_raw)
        .filter(|&child| child != getpid())
        .collect()
}

/// The deleted files of this name that a VMM's file servers still have open for the guest.
pub(crate) fn deleted_files(vmm: Pid, name: &str) -> impl Iterator<Item = PathBuf> {
    let name = format!("{name} (deleted)");
    let servers = children(&of_process(vmm)).into_iter();
    let links = servers
        .flat_map(|server| fs::read_dir(format!("/proc/{server}/fd")))
        .flatten();
    (links.flatten().map(|link| link.path()))
        .filter(move |link| fs::read_link(link).is_ok_and(|target| target.ends_with(&name)))
}

fn of_process(pid: Pid) -> Vec<Thread> {
    let entries = fs::read_dir(format!("/proc/{pid}/task"))
        .into_iter()
        .flatten();
    let thread = |entry: fs::DirEntry| {
        let tid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
        let name = fs::read(entry.path().join("comm")).ok()?;
        let name = String::from_utf8_lossy(name.trim_ascii_end());
        let vcpu = name.strip_prefix("vcpu").and_then(|id| id.parse().ok());
        (name != OWN_THREADS).then_some(Thread { pid, tid, vcpu })
    };
    entries.flatten().filter_map(thread).collect()
}

/// The numbers of the host's CPUs. Some may be offline.
pub(crate) fn cpus() -> impl Iterator<Item = usize> {
    let entries = fs::read_dir("/sys/devices/system/cpu")
        .into_iter()
        .flatten();
    entries.filter_map(|entry| {
        entry
            .ok()?
            .file_name()
            .to_str()?
            .strip_prefix("cpu")?
            .parse()
            .ok()
    })
}

/// What the scheduler has given a thread.
pub(crate) struct Schedule {
    file: File,
    last: [u64; 2],
}

impl Schedule {
    pub(crate) fn open(Thread { pid, tid, .. }: Thread) -> Option<Self> {
        let file = File::open(format!("/proc/{pid}/task/{tid}/schedstat")).ok()?;
        let mut schedule = Self { file, last: [0; 2] };
        schedule.take()?;
        Some(schedule)
    }

    /// Its nanoseconds on a CPU, and how often it got one, since the last call.
    pub(crate) fn take(&mut self) -> Option<[u64; 2]> {
        let [running, _, turns] = vpmu_base::schedstat(&self.file).ok()?;
        let before = std::mem::replace(&mut self.last, [running, turns]);
        Some([0, 1].map(|index| self.last[index].saturating_sub(before[index])))
    }
}
