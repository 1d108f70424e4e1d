//! A perf.data file that carries its own symbols.
//!
//! perf looks names up in files on the machine where it runs, with one exception: `KSYMBOL` records,
//! meant for code that the kernel generates, have the name inside. So every function poses as one,
//! at a made-up address. The layout is that of `tools/perf/Documentation/perf.data-file-format.txt`.

use std::collections::HashMap;
use std::io::{self, Write};

use indexmap::IndexSet;

use super::paths::{Kind, Labels, PROCESS, Path};
use super::{Out, shorten};
use crate::Profile;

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
const RECORD_LOST_SAMPLES: u32 = 13;
const RECORD_KSYMBOL: u32 = 17;
const MISC_KERNEL: u16 = 1;
const KSYMBOL_OUT_OF_LINE: u32 = 2;
const CONTEXT_KERNEL: u64 = -128_i64 as u64;
const TYPE_SOFTWARE: u32 = 1;
const TYPE_RAW: u32 = 4;
/// IP, TID, CALLCHAIN, CPU, PERIOD and IDENTIFIER.
const SAMPLE_TYPE: u64 = 1 | 1 << 1 | 1 << 5 | 1 << 7 | 1 << 8 | 1 << 16;

/// Where no real kernel has code.
const FIRST_ADDRESS: u64 = 0xffff_8000_0000_0000;
const FUNCTION_SIZE: u32 = 16;
const LONGEST_NAME: usize = 255;

pub(super) fn write(profile: &Profile, out: &mut Out) -> io::Result<()> {
    let (labels, mut paths) = Labels::with_paths(profile);
    paths.sort_unstable_by_key(thread);
    let mut events = IndexSet::<_>::from_iter(
        profile
            .catalog
            .sources
            .iter()
            .map(|source| source.event.as_str()),
    );
    if events.is_empty() {
        events.insert("none");
    }
    let (symbols, addresses) = symbols(&labels, &paths);
    let data = Data {
        profile,
        labels: &labels,
        paths: &paths,
        events: &events,
        addresses,
    };

    // The header needs the size, and a pipe cannot be wound back.
    let mut data_size = symbols.len() as u64;
    data.each_record(|record, times| {
        data_size += record.len() as u64 * times;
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
    data.each_record(|record, times| (0..times).try_for_each(|_| out.write_all(record)))?;

    let mut names = Bytes::default();
    names.ints([count as u32, ATTR_SIZE as u32]);
    for (id, event) in (1..).zip(&events) {
        let name = terminated(event);
        names
            .attr(event)
            .ints([1, name.len() as u32])
            .0
            .extend(name);
        names.longs([id]);
    }
    // A sample's CPU is its vCPU. These are the numbers of those that exist and that are online.
    let last_cpu = paths.iter().filter_map(|path| path.site.vcpu).max();
    let cpus = [u32::from(last_cpu.unwrap_or(0)) + 1; 2];
    let features = data_start + data_size + 2 * SECTION_SIZE;
    let sections = [features, 8, features + 8, names.0.len() as u64];
    out.write_all(&Bytes::default().longs(sections).ints(cpus).0)?;
    out.write_all(&names.0)
}

fn thread(path: &Path) -> (u32, u32, u32) {
    (path.site.tid, path.site.pid, path.site.comm)
}

/// The depths that go into a call chain, leaf first. The VM and the state are its roots.
fn chain(path: &Path) -> impl Iterator<Item = usize> {
    (0..path.len()).rev().filter(|&depth| depth != PROCESS)
}

/// The records that name the functions, and the address that each label has in them.
fn symbols(labels: &Labels, paths: &[Path]) -> (Vec<u8>, Vec<u64>) {
    let mut is_used = vec![false; labels.iter().len()];
    for path in paths {
        chain(path).for_each(|depth| is_used[labels.at(path, depth)] = true);
    }
    let mut records = Bytes::default();
    // Without a kernel of its own, perf warns that it can name nothing.
    records.record(RECORD_MMAP, |body| {
        body.ints([u32::MAX, 0])
            .longs([FIRST_ADDRESS, 1, FIRST_ADDRESS]);
        body.0.extend(terminated("[kernel.kallsyms]_text"));
    });
    let mut addresses = vec![0; is_used.len()];
    let mut known = HashMap::new();
    for (number, label) in labels
        .iter()
        .enumerate()
        .filter(|&(number, _)| is_used[number])
    {
        let name = match (label.kind, labels.object(label)) {
            (Kind::Vm, _) => format!("[vm:{}]", label.text),
            (Kind::State, _) => format!("[{}]", label.text),
            // perf goes by names alone, and both kernels have a `schedule`.
            (_, Some(object)) if !object.layer.is_guest() => format!("{} [host]", label.text),
            _ => label.text.to_string(),
        };
        let next = FIRST_ADDRESS + u64::from(FUNCTION_SIZE) * (known.len() as u64 + 1);
        addresses[number] = *known.entry(name).or_insert_with_key(|name| {
            records.record(RECORD_KSYMBOL, |body| {
                body.longs([next])
                    .ints([FUNCTION_SIZE, KSYMBOL_OUT_OF_LINE]);
                body.0.extend(terminated(name));
            });
            next
        });
    }
    (records.0, addresses)
}

struct Data<'a> {
    profile: &'a Profile,
    labels: &'a Labels<'a>,
    /// Sorted by thread.
    paths: &'a [Path<'a>],
    events: &'a IndexSet<&'a str>,
    addresses: Vec<u64>,
}

impl Data<'_> {
    /// Calls `each` with every record after the symbols, and how many times it occurs.
    fn each_record(&self, mut each: impl FnMut(&[u8], u64) -> io::Result<()>) -> io::Result<()> {
        let catalog = &self.profile.catalog;
        let mut record = Bytes::default();
        let mut emit = |kind, times, fill: &dyn Fn(&mut Bytes)| {
            record.0.clear();
            record.record(kind, fill);
            each(&record.0, times)
        };
        // Samples have no times, so perf takes records in order. VMs can thus share a thread ID.
        for paths in self.paths.chunk_by(|a, b| thread(a) == thread(b)) {
            let (tid, pid, comm) = thread(&paths[0]);
            emit(RECORD_COMM, 1, &|body| {
                body.ints([pid, tid])
                    .0
                    .extend(terminated(catalog.text(comm)))
            })?;
            for path in paths {
                let source = &catalog.sources[path.site.source as usize];
                let event = self.events.get_index_of(&*source.event).unwrap_or_default();
                let address = |depth| self.addresses[self.labels.at(path, depth)];
                emit(RECORD_SAMPLE, path.samples, &|body| {
                    body.longs([event as u64 + 1, address(path.len() - 1)]);
                    body.ints([pid, tid, path.site.vcpu.map_or(u32::MAX, u32::from), 0]);
                    // The context takes the place of the process in the count.
                    body.longs([source.period, path.len() as u64, CONTEXT_KERNEL]);
                    body.longs(chain(path).map(address));
                })?;
            }
        }
        let lost = self.profile.lost_samples();
        emit(RECORD_LOST_SAMPLES, u64::from(lost > 0), &|body| {
            _ = body.longs([lost])
        })
    }
}

/// A C string, padded to a multiple of 8 bytes.
fn terminated(text: &str) -> Vec<u8> {
    let mut bytes = shorten(text, LONGEST_NAME).into_bytes();
    bytes.resize((bytes.len() + 1).next_multiple_of(8), 0);
    bytes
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

    /// perf takes an event's name from its description, and of this needs only the sample's layout.
    fn attr(&mut self, event: &str) -> &mut Self {
        let kind = if event == "cpu-clock" {
            TYPE_SOFTWARE
        } else {
            TYPE_RAW
        };
        self.ints([kind, ATTR_SIZE as u32])
            .longs([0, 1, SAMPLE_TYPE, 0, 0, 0, 0])
    }

    /// The limits on names and on a stack's depth keep the size within 16 bits.
    fn record(&mut self, kind: u32, fill: impl FnOnce(&mut Self)) {
        let start = self.0.len();
        self.ints([kind, MISC_KERNEL.into()]);
        fill(self);
        let size = (self.0.len() - start) as u16;
        self.0[start + 6..start + 8].copy_from_slice(&size.to_le_bytes());
    }
}
