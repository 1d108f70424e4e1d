//! A perf.data file.
//!
//! A program or library that is on this machine is mapped from its file, so that perf can annotate
//! it. For the rest there are `KSYMBOL` records, meant for code that the kernel generates, which have
//! the name inside: each function poses as one. All addresses are made up, and only their offsets in
//! a file are real. The layout is that of `tools/perf/Documentation/perf.data-file-format.txt`.

use std::io::{self, Write};

use foldhash::{HashMap, HashMapExt, HashSet, HashSetExt};
use indexmap::IndexSet;

use super::paths::{Kind, Labels, Path, STATE, VM};
use super::{Out, is_time, shorten};
use crate::Profile;
use crate::recording::wire::Frame;
use crate::symbols::CodeFile;

const HEADER_SIZE: u64 = 104;
/// The first version of `perf_event_attr`.
const ATTR_SIZE: u64 = 64;
/// An offset and a size.
const SECTION_SIZE: u64 = 16;
const HEADER_NRCPUS: u64 = 1 << 7;
const HEADER_EVENT_DESC: u64 = 1 << 12;

const RECORD_MMAP: u32 = 1;
const RECORD_COMM: u32 = 3;
const RECORD_SAMPLE: u32 = 9;
const RECORD_MMAP2: u32 = 10;
const RECORD_LOST_SAMPLES: u32 = 13;
const RECORD_KSYMBOL: u32 = 17;
const MISC_KERNEL: u16 = 1;
const MISC_USER: u16 = 2;
const MISC_MMAP_BUILD_ID: u16 = 1 << 14;
const KSYMBOL_OUT_OF_LINE: u32 = 2;
const CONTEXT_KERNEL: u64 = -128_i64 as u64;
const CONTEXT_USER: u64 = -512_i64 as u64;
const TYPE_SOFTWARE: u32 = 1;
const TYPE_RAW: u32 = 4;
/// IP, TID, TIME, CALLCHAIN, CPU, PERIOD and IDENTIFIER.
const SAMPLE_TYPE: u64 = 1 | 1 << 1 | 1 << 2 | 1 << 5 | 1 << 7 | 1 << 8 | 1 << 16;

/// Where no real kernel has code.
const FIRST_ADDRESS: u64 = 0xffff_8000_0000_0000;
const FUNCTION_SIZE: u32 = 16;
const LONGEST_NAME: usize = 255;
/// Each mapped file has 4 GiB of addresses.
const FILE_SHIFT: u32 = 32;
/// Keeps a sample's size within 16 bits.
const LONGEST_CHAIN: usize = 8000;

pub(super) fn write(profile: &Profile, out: &mut Out) -> io::Result<()> {
    let (labels, paths) = Labels::with_paths(profile);
    let sources = 0..profile.periods.len() as u32;
    let mut events = IndexSet::<_>::from_iter(sources.map(|source| profile.event_of(source)));
    if events.is_empty() {
        events.insert("none");
    }
    let mut data = Data {
        profile,
        labels: &labels,
        paths: &paths,
        events: &events,
        in_files: addresses_in_files(profile),
        addresses: Vec::new(),
        host_shift: host_shift(profile),
    };
    let symbols = data.symbols();

    // The header needs the size, and a pipe cannot be wound back.
    let mut data_size = symbols.len() as u64;
    data.each_record(|record| {
        data_size += record.len() as u64;
        Ok(())
    })?;
    let count = events.len() as u64;
    let attrs = [HEADER_SIZE + 8 * count, (ATTR_SIZE + SECTION_SIZE) * count];
    let data_start = attrs[0] + attrs[1];

    let mut head = Bytes(b"PERFILE2".into());
    head.longs([HEADER_SIZE, ATTR_SIZE + SECTION_SIZE])
        .longs(attrs);
    head.longs([data_start, data_size, 0, 0])
        .longs([HEADER_NRCPUS | HEADER_EVENT_DESC, 0, 0, 0]);
    head.longs(1..=count);
    for (index, event) in (0..).zip(&events) {
        head.attr(event).longs([HEADER_SIZE + 8 * index, 8]);
    }
    out.write_all(&head.0)?;
    out.write_all(&symbols)?;
    data.each_record(|record| out.write_all(record))?;

    let mut names = Bytes::default();
    names.ints([count as u32, ATTR_SIZE as u32]);
    for (id, event) in (1..).zip(&events) {
        let name = shorten(event, LONGEST_NAME);
        let size = (name.len() + 1).next_multiple_of(8) as u32;
        names.attr(event).ints([1, size]).string(&name).longs([id]);
    }
    // A sample's CPU is its vCPU. These are the numbers of those that exist and that are online.
    let last_cpu = paths.iter().filter_map(|path| path.site.vcpu).max();
    let cpus = [u32::from(last_cpu.unwrap_or(0)) + 1; 2];
    let features = data_start + data_size + 2 * SECTION_SIZE;
    let sections = [features, 8, features + 8, names.0.len() as u64];
    out.write_all(&Bytes::default().longs(sections).ints(cpus).0)?;
    out.write_all(&names.0)
}

/// What to add to the host's IDs, so that perf does not take one of its threads for a guest's.
fn host_shift(profile: &Profile) -> u32 {
    /// More than Linux's largest ID.
    const SHIFT: u32 = 10_000_000;
    let ids = |is_host| {
        let sites = profile
            .counts
            .iter()
            .filter(move |(site, _)| site.is_host == is_host);
        HashSet::from_iter(sites.flat_map(|(site, _)| [site.pid, site.tid]))
    };
    if ids(true).is_disjoint(&ids(false)) {
        0
    } else {
        SHIFT
    }
}

fn file_base(object: u32) -> u64 {
    (u64::from(object) + 1) << FILE_SHIFT
}

/// For each frame that perf can name from a file, its address.
fn addresses_in_files(profile: &Profile) -> Vec<Option<u64>> {
    let address = |frame: &Frame| {
        let file = profile.files.get(&frame.object)?;
        let address = file_base(frame.object).checked_add(frame.address)?;
        let fits = frame.address >> FILE_SHIFT == 0 && address < FIRST_ADDRESS >> 17;
        (fits && file.binary.has_symbol(frame.address)).then_some(address)
    };
    profile.catalog.frames.iter().map(address).collect()
}

/// An entry of a call chain.
#[derive(Clone, Copy)]
enum Link {
    InFile(u64),
    Label(usize),
}

struct Data<'a> {
    profile: &'a Profile,
    labels: &'a Labels<'a>,
    paths: &'a [Path<'a>],
    events: &'a IndexSet<&'a str>,
    host_shift: u32,
    /// By frame.
    in_files: Vec<Option<u64>>,
    /// By label.
    addresses: Vec<u64>,
}

impl Data<'_> {
    /// Leaf first. The VM and the state are its roots.
    fn chain(&self, path: &Path) -> impl Iterator<Item = Link> {
        path.depths()
            .rev()
            .chain([STATE, VM])
            .filter_map(move |depth| {
                let frame = path.frame(depth).ok().map(|frame| frame as usize);
                match frame.and_then(|frame| Some((frame, self.in_files[frame]?))) {
                    // perf finds those itself.
                    Some((frame, _)) if self.profile.catalog.places[frame].is_inlined => None,
                    Some((_, address)) => Some(Link::InFile(address)),
                    None => Some(Link::Label(self.labels.at(path, depth))),
                }
            })
    }

    /// Gives each label its address, and returns the records that name them.
    fn symbols(&mut self) -> Vec<u8> {
        let mut is_used = vec![false; self.labels.iter().len()];
        for link in self.paths.iter().flat_map(|path| self.chain(path)) {
            if let Link::Label(label) = link {
                is_used[label] = true;
            }
        }
        let mut records = Bytes::default();
        // Without a kernel of its own, perf warns that it can name nothing.
        records.record(RECORD_MMAP, MISC_KERNEL, |body| {
            body.ints([u32::MAX, 0])
                .longs([FIRST_ADDRESS, 1, FIRST_ADDRESS]);
            body.string("[kernel.kallsyms]_text");
        });
        self.addresses = vec![0; is_used.len()];
        let mut known = HashMap::new();
        for (number, label) in
            (self.labels.iter().enumerate()).filter(|&(number, _)| is_used[number])
        {
            let name = match (label.kind, self.labels.object(label)) {
                (Kind::Vm, _) => format!("[vm:{}]", label.text),
                (Kind::State, _) => format!("[{}]", label.text),
                // perf goes by names alone, and both kernels have a `schedule`.
                (_, Some(object)) if !object.layer.is_guest() => format!("{} [host]", label.text),
                _ => label.text.to_string(),
            };
            let next = FIRST_ADDRESS + u64::from(FUNCTION_SIZE) * (known.len() as u64 + 1);
            self.addresses[number] = *known.entry(name).or_insert_with_key(|name| {
                records.record(RECORD_KSYMBOL, MISC_KERNEL, |body| {
                    body.longs([next])
                        .ints([FUNCTION_SIZE, KSYMBOL_OUT_OF_LINE]);
                    body.string(&shorten(name, LONGEST_NAME));
                });
                next
            });
        }
        records.0
    }

    /// Calls `each` with the records after the symbols. Only samples have times, so perf takes all
    /// records in order, and VMs can share a thread ID.
    fn each_record(&self, mut each: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        let profile = self.profile;
        let (mut records, mut chain) = (Bytes::default(), Vec::new());
        let (mut names, mut mapped) = (HashMap::new(), HashSet::new());
        for event in &profile.events {
            let path = &self.paths[event.site as usize];
            let site = path.site;
            let name = site.thread.unwrap_or(site.comm);
            let shift = if site.is_host { self.host_shift } else { 0 };
            let thread @ [_, tid] = [site.pid, site.tid].map(|id| id.wrapping_add(shift));
            records.0.clear();
            if names.insert(tid, name) != Some(name) {
                records.record(RECORD_COMM, MISC_KERNEL, |body| {
                    body.ints(thread);
                    body.string(&shorten(profile.catalog.text(name), LONGEST_NAME));
                });
            }
            chain.clear();
            let (mut context, mut last_object) = (0, None);
            for link in self.chain(path) {
                let (address, wanted) = match link {
                    Link::InFile(address) => (address, CONTEXT_USER),
                    Link::Label(label) => (self.addresses[label], CONTEXT_KERNEL),
                };
                let object = (wanted == CONTEXT_USER).then(|| (address >> FILE_SHIFT) as u32 - 1);
                if let Some(object) = object.filter(|&it| last_object.replace(it) != Some(it))
                    && mapped.insert((tid, object))
                {
                    self.map(&mut records, thread, object);
                }
                if std::mem::replace(&mut context, wanted) != wanted {
                    chain.push(wanted);
                }
                chain.push(address);
            }
            chain.truncate(LONGEST_CHAIN);
            let id = self.events.get_index_of(profile.event_of(site.source));
            let mode = if chain[0] == CONTEXT_USER {
                MISC_USER
            } else {
                MISC_KERNEL
            };
            records.record(RECORD_SAMPLE, mode, |body| {
                body.longs([id.unwrap_or_default() as u64 + 1, chain[1]]);
                body.ints(thread).longs([event.time]);
                body.ints([site.vcpu.map_or(u32::MAX, u32::from), 0]);
                body.longs([
                    profile.events_in(site.source, event.weight.into()),
                    chain.len() as u64,
                ]);
                body.longs(chain.iter().copied());
            });
            each(&records.0)?;
        }
        records.0.clear();
        if let lost @ 1.. = profile.lost_samples() {
            records.record(RECORD_LOST_SAMPLES, MISC_KERNEL, |body| {
                _ = body.longs([lost])
            });
        }
        each(&records.0)
    }

    fn map(&self, records: &mut Bytes, thread: [u32; 2], object: u32) {
        const READ_AND_EXECUTE: u32 = 5;
        const PRIVATE: u32 = 2;
        let CodeFile { path, binary } = &self.profile.files[&object];
        // With it, perf finds the file in its cache or on a debuginfod server too.
        let id = binary.build_id().filter(|id| id.len() <= 20);
        let misc = MISC_USER | id.map_or(0, |_| MISC_MMAP_BUILD_ID);
        let mut id = id.map_or(Vec::new(), |id| [&[id.len() as u8, 0, 0, 0], id].concat());
        id.resize(24, 0);
        for (addresses, offset) in binary.head().code() {
            let start = file_base(object).wrapping_add(addresses.start);
            records.record(RECORD_MMAP2, misc, |body| {
                body.ints(thread)
                    .longs([start, addresses.end - addresses.start, offset]);
                body.0.extend(&id);
                body.ints([READ_AND_EXECUTE, PRIVATE]).string(path);
            });
        }
    }
}

#[derive(Default)]
struct Bytes(Vec<u8>);

impl Bytes {
    fn ints(&mut self, values: impl IntoIterator<Item = u32>) -> &mut Self {
        values
            .into_iter()
            .for_each(|value| self.0.extend(value.to_le_bytes()));
        self
    }

    fn longs(&mut self, values: impl IntoIterator<Item = u64>) -> &mut Self {
        values
            .into_iter()
            .for_each(|value| self.0.extend(value.to_le_bytes()));
        self
    }

    /// A C string, padded to a multiple of 8 bytes.
    fn string(&mut self, text: &str) -> &mut Self {
        self.0.extend(text.bytes());
        self.0.resize(self.0.len() + 8 - text.len() % 8, 0);
        self
    }

    /// perf takes an event's name from its description, and of this needs only the sample's layout.
    fn attr(&mut self, event: &str) -> &mut Self {
        let kind = if is_time(event) {
            TYPE_SOFTWARE
        } else {
            TYPE_RAW
        };
        self.ints([kind, ATTR_SIZE as u32])
            .longs([0, 1, SAMPLE_TYPE, 0, 0, 0, 0])
    }

    /// The limits on names and on a stack's depth keep the size within 16 bits.
    fn record(&mut self, kind: u32, misc: u16, fill: impl FnOnce(&mut Self)) {
        let start = self.0.len();
        self.ints([kind, misc.into()]);
        fill(self);
        let size = (self.0.len() - start) as u16;
        self.0[start + 6..start + 8].copy_from_slice(&size.to_le_bytes());
    }
}
