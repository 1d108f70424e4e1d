//! Reads a running Linux with nothing but what its own image holds: kallsyms for addresses, BTF
//! for the layout of structures, and ORC for stacks.

mod btf;
mod files;
mod image;
mod kallsyms;
mod landmarks;
mod mappings;
mod modules;
mod orc;
mod page_cache;
mod tasks;
#[cfg(test)]
mod tests;
mod threads;
mod trees;
mod unstopped;
mod unwind;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use vm_memory::GuestMemoryMmap;
use vpmu_base::elf::build_id_in_notes;

use crate::reader::Reader;
use crate::{
    Details, Findings, GuestSample, KernelFrame, Mapping, Stack, SymbolTable, Task, VcpuState,
};
use btf::Btf;
use files::Files;
pub(crate) use image::Image;
use kallsyms::{Kallsyms, Missing};
use landmarks::Landmarks;
use mappings::Mappings;
use modules::Modules;
use orc::{Numbering, Orc};
use page_cache::PageCache;
use tasks::{Process, Tasks};
pub(crate) use threads::Sleeper;
use threads::Threads;
use unwind::{Cursor, Left};

pub(crate) const DEEPEST_STACK: usize = 127;
/// A kernel's names take a fifth of this.
const MOST_NAME_BYTES: usize = 32 << 20;

/// Entry code calls this on many Intel CPUs, and ORC cannot follow its nested calls to itself.
const BHB_LOOP: &str = "clear_bhb_loop";

const NO_BTF: &str = "the guest's kernel has no BTF, so its processes, their functions and its \
    modules have no names; build it with CONFIG_DEBUG_INFO_BTF";
const NO_TASKS: &str = "the guest's kernel does not say where its current task is, so its \
    processes and their functions have no names; build it with CONFIG_KALLSYMS_ALL";
const NO_MAPPINGS: &str = "the guest's kernel keeps its processes' mappings in an unknown way, so \
    their functions have no names; Linux 6.1, 6.12 and 7.3 are known to work";

/// The kernel itself, or a module.
struct Code {
    module: Option<Arc<str>>,
    text: Range<u64>,
    symbols: SymbolTable,
    orc: Option<Orc>,
}

pub(crate) struct Linux {
    kernel: Arc<Code>,
    init_text: Range<u64>,
    pub(crate) entry_text: Range<u64>,
    pub(crate) panic: Option<u64>,
    system_state: Option<u64>,
    modules: Option<Modules>,
    tasks: Option<Tasks>,
    mappings: Option<Mappings>,
    threads: Option<Threads>,
    page_cache: Option<PageCache>,
}

/// Why nothing can be learnt from an image.
pub(crate) enum Unreadable {
    /// Not even a banner is there. The vCPU's page tables may not have shown all of it.
    NotLinux,
    NoKallsyms {
        version: String,
    },
    UnknownKallsyms {
        version: String,
    },
}

impl fmt::Display for Unreadable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SO: &str = "so nothing in the guest has a name";
        match self {
            Self::NotLinux => write!(f, "no Linux was found in the guest's memory, {SO}"),
            Self::NoKallsyms { version } => write!(
                f,
                "the guest's Linux {version} has no symbol table, {SO}; build it with \
                 CONFIG_KALLSYMS_ALL and CONFIG_DEBUG_INFO_BTF"
            ),
            Self::UnknownKallsyms { version } => write!(
                f,
                "the guest's Linux {version} keeps its symbols in a format that this tallyvm \
                 cannot read, {SO}; use a newer tallyvm, or a Linux from 6.1 to 7.3"
            ),
        }
    }
}

/// What one vCPU has read lately.
#[derive(Default)]
pub(crate) struct Caches {
    modules: modules::Cache,
    processes: mappings::Cache,
}

impl Linux {
    pub(crate) fn learn(image: &Image) -> Result<(Self, Findings), Unreadable> {
        let learnt = Kallsyms::find(image)
            .and_then(|kallsyms| Self::with(image, kallsyms).ok_or(Missing::UnknownFormat));
        learnt.map_err(|missing| match (image.version(), missing) {
            (None, _) => Unreadable::NotLinux,
            (Some(version), Missing::NoTables) => Unreadable::NoKallsyms { version },
            (Some(version), Missing::UnknownFormat) => Unreadable::UnknownKallsyms { version },
        })
    }

    fn with(image: &Image, kallsyms: Kallsyms) -> Option<(Self, Findings)> {
        let (symbols, landmarks) = read_symbols(kallsyms);
        let section = |name| image.copy(landmarks.section(name)?);
        let orc = section("orc_unwind").and_then(|entries| {
            Some(Orc {
                ips_address: landmarks.section("orc_unwind_ip")?.start,
                ips: section("orc_unwind_ip")?,
                numbering: Numbering::of(&entries),
                entries,
            })
        });
        let numbering = orc
            .as_ref()
            .map_or(Numbering::NewKinds, |orc| orc.numbering);

        let btf = section("BTF");
        let btf = btf.as_deref().and_then(Btf::parse);
        let btf = btf.as_ref();
        let linux = Self {
            kernel: Arc::new(Code {
                module: None,
                text: landmarks.between("_text", "_etext")?,
                symbols,
                orc,
            }),
            init_text: (landmarks.between("_sinittext", "_einittext")).unwrap_or_default(),
            entry_text: (landmarks.between("__entry_text_start", "__entry_text_end"))
                .unwrap_or_default(),
            panic: landmarks.get("panic"),
            system_state: landmarks.get("system_state"),
            modules: btf.and_then(|btf| {
                Some(Modules {
                    head: landmarks.get("modules")?,
                    fields: modules::Fields::read(btf)?,
                    numbering,
                })
            }),
            tasks: btf.and_then(|btf| Tasks::read(btf, &landmarks)),
            threads: btf.and_then(|btf| Threads::read(btf, &landmarks, image)),
            page_cache: btf.and_then(PageCache::read),
            mappings: btf.and_then(|btf| {
                Mappings::read(btf, Files::read(btf, landmarks.get("vmemmap_base"))?)
            }),
        };
        let lack = match (btf, &linux.tasks, &linux.mappings) {
            (None, ..) => Some(NO_BTF),
            (_, None, _) => Some(NO_TASKS),
            (.., None) => Some(NO_MAPPINGS),
            _ => None,
        };
        let build_id = section("notes").and_then(|notes| build_id_in_notes(&notes));
        let findings = Findings {
            linux: Some(build_id.unwrap_or_default()),
            lacks: lack.into_iter().map(String::from).collect(),
        };
        Some((linux, findings))
    }

    pub(crate) fn sample(
        &self,
        memory: &GuestMemoryMmap,
        state: &VcpuState,
        registers: Option<[u64; 16]>,
        caches: &mut Caches,
    ) -> (GuestSample, Details) {
        let reader = image::kernel_reader(memory, state);
        let mut snapshot = GuestSample {
            in_kernel: state.in_kernel,
            ..Default::default()
        };
        let mut details = Details::default();
        let mut last = self.walk(
            &reader,
            Cursor::of(state),
            &mut caches.modules,
            &mut snapshot.kernel,
        );

        let mut process = None;
        if let Some(tasks) = &self.tasks
            && let Some(task) = tasks.current(&reader, state.kernel_gs_base)
        {
            snapshot.task = tasks.describe(&reader, task);
            details.thread = tasks.thread_name(&reader, task);
            process = tasks.process(&reader, task);
            // A walk that lost its way still has the user stack beneath it. But entry code may
            // not have saved this entry's registers yet, and the last one's would mislead. Once
            // it has made a call they are saved, and that is where frame pointers end.
            let is_entering = last.left != Left::ByCall
                && self.entry_text.contains(&last.address())
                && self.kernel.symbols.name(last.address()) != Some(BHB_LOOP);
            if !last.is_in_user_mode() && !is_entering {
                last = (tasks.entry_frame(&reader, state.kernel_gs_base)).unwrap_or(last);
            }
            if process.is_none() {
                return (snapshot, details);
            }
        }
        self.add_user_stack(&reader, last, process.as_ref(), caches, &mut snapshot);
        details.registers = match state.in_kernel {
            true => snapshot
                .stack
                .as_ref()
                .and_then(|_| last.saved_registers(&reader)),
            false => registers,
        };
        (snapshot, details)
    }

    /// If the walk of the kernel's stack has reached user mode.
    fn add_user_stack<'a>(
        &self,
        reader: &Reader<'a>,
        last: Cursor,
        process: Option<&Process<'a>>,
        caches: &mut Caches,
        sample: &mut GuestSample,
    ) {
        let Left::InUserMode { is_64_bit } = last.left else {
            return;
        };
        let (space, bottom) = process.map_or((reader, 0), |own| (&own.reader, own.stack_bottom));
        sample.stack = Some(Stack::copy(space, &last.registers, is_64_bit, bottom));
        if let (Some(mappings), Some(process)) = (&self.mappings, process) {
            sample.mappings = mappings.of(reader, &mut caches.processes, process.mm);
        }
    }

    pub(crate) fn is_booting(&self, memory: &GuestMemoryMmap, state: &VcpuState) -> bool {
        /// `SYSTEM_FREEING_INITMEM`, by which time it has patched its own text.
        const BOOTED: u32 = 2;
        let reader = image::kernel_reader(memory, state);
        self.system_state
            .is_some_and(|place| reader.field::<u32>(place, 0) < Some(BOOTED))
    }

    pub(crate) fn knows_tasks(&self) -> bool {
        self.tasks.is_some()
    }

    pub(crate) fn task(
        &self,
        memory: &GuestMemoryMmap,
        state: &VcpuState,
        caches: &mut Caches,
    ) -> Option<(Task, Option<Arc<[Mapping]>>)> {
        let (reader, tasks) = (image::kernel_reader(memory, state), self.tasks.as_ref()?);
        let task = tasks.current(&reader, state.kernel_gs_base)?;
        let mappings = tasks.process(&reader, task).zip(self.mappings.as_ref());
        let mappings = mappings.and_then(|(process, mappings)| {
            mappings.of(&reader, &mut caches.processes, process.mm)
        });
        Some((tasks.describe(&reader, task)?, mappings))
    }

    pub(crate) fn function(
        &self,
        memory: &GuestMemoryMmap,
        state: &VcpuState,
        caches: &mut Caches,
        address: u64,
    ) -> Option<String> {
        let reader = image::kernel_reader(memory, state);
        self.code_at(&reader, &mut caches.modules, address)?
            .frame(address)
            .name
    }

    /// Fills `frames` with the kernel's stack, and returns the last frame that was reached.
    fn walk(
        &self,
        reader: &Reader,
        mut cursor: Cursor,
        cache: &mut modules::Cache,
        frames: &mut Vec<KernelFrame>,
    ) -> Cursor {
        while !cursor.is_in_user_mode() && frames.len() < DEEPEST_STACK {
            let address = cursor.address();
            let code = self.code_at(reader, cache, address);
            let frame = code
                .as_ref()
                .map_or(KernelFrame::UNKNOWN, |code| code.frame(address));
            let is_thunk = frame
                .name
                .as_ref()
                .is_some_and(|name| name.contains("thunk"));
            frames.push(frame);
            let caller = match code.and_then(|code| code.orc.as_ref()?.rule(address)) {
                Some(rule) => cursor.follow(reader, rule),
                None => cursor.follow_frame_pointer(reader),
            };
            match caller.filter(Cursor::is_plausible) {
                Some(caller) => cursor = caller,
                None => break,
            }
            // A retpoline is about to "return" to the start of its target, which made no call.
            let ip = cursor.registers.ip;
            if is_thunk
                && cursor.left == Left::ByCall
                && self
                    .code_at(reader, cache, ip)
                    .is_some_and(|code| code.symbols.is_start(ip))
            {
                cursor.left = Left::InKernel;
            }
        }
        cursor
    }

    fn code_at(&self, reader: &Reader, cache: &mut modules::Cache, at: u64) -> Option<Arc<Code>> {
        if self.kernel.text.contains(&at) || self.init_text.contains(&at) {
            return Some(self.kernel.clone());
        }
        self.modules.as_ref()?.find(reader, cache, at)
    }
}

impl Code {
    fn frame(&self, address: u64) -> KernelFrame {
        KernelFrame {
            module: self.module.clone(),
            offset: address.wrapping_sub(self.text.start),
            name: self.symbols.name(address).map(String::from),
        }
    }
}

fn read_symbols(kallsyms: Kallsyms) -> (SymbolTable, Landmarks) {
    let (mut symbols, mut landmarks) = (SymbolTable::default(), Landmarks::default());
    let mut name_bytes = 0;
    kallsyms.for_each(|address, kind, name| {
        // A function's padding has a symbol of its own, which no frame is ever in.
        if name.starts_with(b"__pfx_") {
            return;
        }
        landmarks.offer(name, address);
        if matches!(kind, b't' | b'T' | b'w' | b'W') && name_bytes < MOST_NAME_BYTES {
            name_bytes += name.len();
            symbols.push(address, name);
        }
    });
    symbols.sort();
    (symbols, landmarks)
}
