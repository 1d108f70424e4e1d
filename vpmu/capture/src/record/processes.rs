//! The host's processes: their names and executable mappings, kept up with as they change.

use std::collections::HashMap;
use std::fs;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::rc::Rc;

use vpmu_guest::Mapping;
use vpmu_perf::abi;
use vpmu_profile::symbols::Head;

use super::frames::{Code, Space};
use crate::probe::Fields;

#[derive(Clone)]
pub(super) struct Area {
    addresses: Range<u64>,
    offset: u64,
    path: String,
}

/// What the kernel tells of a process.
pub(super) enum Change {
    Forked {
        pid: u32,
        parent: u32,
    },
    Named {
        pid: u32,
        name: String,
        by_exec: bool,
    },
    /// One of its further threads has a new name, or has ended.
    Thread {
        pid: u32,
        tid: u32,
        name: Option<String>,
    },
    Mapped {
        pid: u32,
        area: Area,
    },
    Exited {
        pid: u32,
    },
}

impl Change {
    pub(super) fn ask_for(attr: &mut abi::perf_event_attr) {
        attr.set_mmap(1);
        attr.set_comm(1);
        attr.set_comm_exec(1);
        attr.set_task(1);
        attr.set_sample_id_all(1);
    }

    /// The change and its time.
    pub(super) fn parse(header: abi::perf_event_header, body: &[u8]) -> Option<(u64, Self)> {
        let time = u64::from_ne_bytes(*body.last_chunk()?);
        let mut fields = Fields(body);
        let (pid, other) = (fields.u32()?, fields.u32()?);
        let change = match header.type_ {
            abi::PERF_RECORD_FORK if fields.u32()? == pid => Self::Forked { pid, parent: other },
            abi::PERF_RECORD_EXIT => match fields.u32()? {
                tid if tid == pid => Self::Exited { pid },
                tid => Self::Thread {
                    pid,
                    tid,
                    name: None,
                },
            },
            abi::PERF_RECORD_COMM if other == pid => Self::Named {
                pid,
                name: fields.string()?,
                by_exec: u32::from(header.misc) & abi::PERF_RECORD_MISC_COMM_EXEC != 0,
            },
            abi::PERF_RECORD_COMM => Self::Thread {
                pid,
                tid: other,
                name: fields.string(),
            },
            abi::PERF_RECORD_MMAP => {
                let (start, length) = (fields.u64()?, fields.u64()?);
                let area = Area {
                    addresses: start..start.checked_add(length)?,
                    offset: fields.u64()?,
                    path: fields.string()?,
                };
                Self::Mapped { pid, area }
            }
            _ => return None,
        };
        Some((time, change))
    }
}

#[derive(Clone, Default)]
pub(super) struct Process {
    name: String,
    /// The names of its further threads.
    threads: HashMap<u32, Option<String>>,
    /// Later ones hide earlier ones.
    areas: Vec<Area>,
    /// Made when a sample first needs it.
    space: Option<Rc<Space>>,
    exited_at: Option<u64>,
}

#[derive(Default)]
pub(super) struct Processes(HashMap<u32, Process>);

impl Processes {
    /// One that has not been heard of is looked up in /proc.
    pub(super) fn get(&mut self, pid: u32) -> &mut Process {
        self.0.entry(pid).or_insert_with(|| Process::read(pid))
    }

    /// Of a process, and of one of its threads.
    pub(super) fn names(&mut self, pid: u32, tid: u32) -> (&str, Option<&str>) {
        let Process { name, threads, .. } = self.get(pid);
        let read = || read_name(&format!("/proc/{pid}/task/{tid}"));
        match tid == pid {
            true => (name, Some(name)),
            false => (name, threads.entry(tid).or_insert_with(read).as_deref()),
        }
    }

    pub(super) fn apply(&mut self, time: u64, change: Change) {
        match change {
            Change::Forked { pid, parent } => {
                let child = Process {
                    exited_at: None,
                    threads: HashMap::new(),
                    ..self.get(parent).clone()
                };
                self.0.insert(pid, child);
            }
            Change::Named { pid, name, by_exec } => match by_exec {
                true => drop(self.0.insert(
                    pid,
                    Process {
                        name,
                        ..Default::default()
                    },
                )),
                false => self.get(pid).name = name,
            },
            Change::Thread { pid, tid, name } => match (self.0.get_mut(&pid), name) {
                (Some(process), None) => drop(process.threads.remove(&tid)),
                (Some(process), name) => drop(process.threads.insert(tid, name)),
                (None, _) => {}
            },
            Change::Mapped { pid, area } => {
                let process = self.get(pid);
                let Range { start, end } = area.addresses;
                (process.areas)
                    .retain(|old| old.addresses.end <= start || end <= old.addresses.start);
                process.areas.push(area);
                process.space = None;
            }
            Change::Exited { pid } => {
                // It still runs for a while after the kernel has told of its end.
                const LINGER: u64 = 10_000_000_000;
                self.0
                    .retain(|_, process| process.exited_at.is_none_or(|at| time < at + LINGER));
                self.0
                    .entry(pid)
                    .and_modify(|process| process.exited_at = Some(time));
            }
        }
    }
}

impl Process {
    fn read(pid: u32) -> Self {
        let name = match pid {
            0 => "swapper".into(),
            _ => read_name(&format!("/proc/{pid}")).unwrap_or(super::UNKNOWN.into()),
        };
        Self {
            name,
            areas: read_text(&format!("/proc/{pid}/maps"))
                .unwrap_or_default()
                .lines()
                .filter_map(Area::parse)
                .collect(),
            ..Default::default()
        }
    }

    pub(super) fn space(&mut self, pid: u32) -> Rc<Space> {
        let build = || {
            let mut mappings: Vec<_> = self.areas.iter().map(|area| area.describe(pid)).collect();
            mappings.sort_by_key(|mapping| mapping.start);
            Rc::new(Space::new(mappings.into()))
        };
        self.space.get_or_insert_with(build).clone()
    }
}

fn read_text(path: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(path).ok()?).into_owned())
}

fn read_name(task: &str) -> Option<String> {
    Some(
        read_text(&format!("{task}/comm"))?
            .strip_suffix('\n')?
            .into(),
    )
}

/// The code of the host's process that has this ID.
pub(super) struct HostCode(pub(super) u32);

impl Code for HostCode {
    fn places(&self, path: &str) -> Vec<PathBuf> {
        places(self.0, path)
    }
}

/// Where a file that a process has mapped may be. It may have a root of its own.
fn places(pid: u32, path: &str) -> Vec<PathBuf> {
    let own = match path.ends_with(" (deleted)") {
        true => format!("/proc/{pid}/exe"),
        false => format!("/proc/{pid}/root{path}"),
    };
    vec![own.into(), path.into()]
}

impl Area {
    /// A line of /proc/PID/maps, if it is of code.
    fn parse(line: &str) -> Option<Self> {
        let mut fields = line.splitn(6, ' ');
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let (start, end) = fields.next()?.split_once('-')?;
        fields.next().filter(|access| access.contains('x'))?;
        Some(Self {
            addresses: hex(start)?..hex(end)?,
            offset: hex(fields.next()?)?,
            path: fields.nth(2).unwrap_or_default().trim_start().into(),
        })
    }

    fn describe(&self, pid: u32) -> Mapping {
        let addresses = self.addresses.clone();
        if self.path == "[vdso]" && addresses.start > u32::MAX.into() {
            return Mapping::of_vdso(addresses, own_vdso().unwrap_or_default());
        }
        if !self.path.starts_with('/') || self.path.starts_with("//") {
            return Mapping::anonymous(addresses);
        }
        let head = places(pid, &self.path)
            .iter()
            .find_map(|place| Head::read(place));
        // A file that has been deleted is within reach only if it is the program itself.
        let is_program =
            || fs::read_link(format!("/proc/{pid}/exe")).is_ok_and(|exe| exe == *self.path);
        let head = head.filter(|_| !self.path.ends_with(" (deleted)") || is_program());
        Mapping::of_file(addresses, self.offset, self.path.clone(), head.as_ref())
    }
}

/// Every 64-bit process has the same.
fn own_vdso() -> Option<Vec<u8>> {
    let maps = fs::read_to_string("/proc/self/maps").ok()?;
    let Range { start, end } = (maps.lines().filter_map(Area::parse))
        .find(|area| area.path == "[vdso]")?
        .addresses;
    let mut image = vec![0; (end - start) as usize];
    let memory = fs::File::open("/proc/self/mem").ok()?;
    memory.read_exact_at(&mut image, start).ok()?;
    Some(image)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_that_is_gone_keeps_what_the_kernel_told_of_it() {
        let (parent, pid) = (u32::MAX - 1, u32::MAX);
        let mapped = |pid, line| Change::Mapped {
            pid,
            area: Area::parse(line).unwrap(),
        };
        let mut processes = Processes::default();
        for change in [
            Change::Named {
                pid: parent,
                name: "sh".into(),
                by_exec: true,
            },
            mapped(parent, "1000-3000 r-xp 00001000 00:01 7     /old"),
            Change::Forked { pid, parent },
            mapped(pid, "2000-4000 r-xp 00000000 00:01 8     /with a space"),
            Change::Exited { pid },
        ] {
            processes.apply(0, change);
        }
        let mut paths = |pid| -> Vec<_> {
            processes
                .get(pid)
                .areas
                .iter()
                .map(|area| area.path.clone())
                .collect()
        };
        assert_eq!(paths(parent), ["/old"]);
        assert_eq!(paths(pid), ["/with a space"]);
        assert_eq!(processes.get(pid).name, "sh");
    }
}
