//! Writes a recording, saying each text, frame and stack once.

use std::borrow::Borrow;
use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::io::{self, Write};

use super::wire::{
    self, DEEPEST_STACK, Detail, Frame, LONGEST_TEXT, Lost, MOST_POSITIONS, Position, Record, Site,
    Timed,
};
use super::{FrameId, Object, ObjectId, Sample, Source, SourceId, Switches, Thread};
use crate::symbols::Line;

/// Appends to a recording. Records wait in memory until [`flush`](Self::flush).
///
/// Texts are clipped to 4096 bytes, and stacks to their innermost 4096 frames.
pub struct Writer<W: Write> {
    out: W,
    pending: Vec<u8>,
    sources: u32,
    objects: Numbering<Object>,
    texts: Numbering<String>,
    frames: Numbering<Frame>,
    stacks: Numbering<Vec<FrameId>>,
    notes: HashSet<u32>,
    samples: u64,
    lost: u64,
}

impl<W: Write> Writer<W> {
    /// Starts a recording.
    pub fn new(out: W) -> Self {
        Self {
            out,
            pending: wire::header(),
            sources: 0,
            objects: Numbering::new(),
            texts: Numbering::new(),
            frames: Numbering::new(),
            stacks: Numbering::new(),
            notes: HashSet::new(),
            samples: 0,
            lost: 0,
        }
    }

    /// Adds a source. It is always a new one, since two VMs may have the same name.
    pub fn source(&mut self, source: &Source) -> SourceId {
        self.append(&Record::Source(Source {
            vm: source.vm.as_deref().map(|vm| clip(vm).into()),
            event: clip(&source.event).into(),
            ..*source
        }));
        self.sources += 1;
        SourceId(self.sources - 1)
    }

    /// Adds an object, unless it is known.
    pub fn object(&mut self, object: &Object) -> ObjectId {
        let size = object.path.len() + object.id.len();
        ObjectId(self.objects.number(object, size, || {
            let clipped = Object {
                layer: object.layer,
                path: clip(&object.path).into(),
                id: object.id.iter().copied().take(LONGEST_TEXT).collect(),
            };
            Record::Object(clipped).append_to(&mut self.pending);
        }))
    }

    /// Adds a frame, unless it is known.
    ///
    /// `address` counts from the page of the object's lowest segment, and lies within the call
    /// instruction if it was a return address. `name` is already demangled.
    pub fn frame(&mut self, object: ObjectId, address: u64, name: Option<&str>) -> FrameId {
        let name = name.map(|name| self.text(name));
        self.numbered_frame(Frame {
            object: object.0,
            address,
            name,
        })
    }

    /// Says where in the source a frame is, as [`Binary::lines`](crate::symbols::Binary::lines) has it.
    pub fn lines(&mut self, frame: FrameId, lines: &[Line]) {
        let positions = Vec::from_iter(lines.iter().take(MOST_POSITIONS).map(|line| Position {
            function: line.function.as_deref().map(|name| self.text(name)),
            file: line.file.as_deref().map(|name| self.text(name)),
            line: line.number,
        }));
        self.numbered_lines(frame, positions);
    }

    /// Adds a sample.
    pub fn sample(&mut self, sample: &Sample) {
        let sample = self.timed(sample, None, 0);
        self.numbered_sample(sample);
    }

    /// Adds a sample with its thread, and with its own period if its source's adapts.
    pub fn thread_sample(&mut self, sample: &Sample, thread: Thread, period: Option<u64>) {
        let sample = self.timed(sample, Some(thread), period.unwrap_or(0));
        self.numbered_sample(sample);
    }

    /// Adds a stretch for which a thread was off the CPU. It starts at the time of `at`.
    pub fn wait(&mut self, at: &Sample, thread: Thread, nanoseconds: u64) {
        let wait = self.timed(at, Some(thread), nanoseconds);
        self.numbered_wait(wait);
    }

    fn timed(&mut self, sample: &Sample, thread: Option<Thread>, weight: u64) -> Timed {
        let mut site = Site {
            source: sample.source.0,
            vcpu: sample.vcpu,
            state: sample.state,
            pid: sample.pid,
            tid: sample.tid,
            comm: self.text(sample.comm),
            exit: sample.exit.map(|exit| self.text(exit)),
            stack: self.stack(sample.frames),
            thread: thread.and_then(|it| it.name).map(|name| self.text(name)),
            is_host: false,
        };
        site.is_host = thread.map_or(site.seems_host(), |thread| thread.is_host);
        let time = sample.time;
        Timed { time, site, weight }
    }

    /// Says that `count` samples are missing.
    pub fn lost(&mut self, source: SourceId, count: u64, why: &str) {
        if count > 0 {
            self.lost = self.lost.saturating_add(count);
            self.append(&Record::Lost(Lost {
                source: source.0,
                count,
                why: clip(why),
            }));
        }
    }

    /// Adds a vCPU's totals, which replace its earlier ones.
    pub fn switches(&mut self, source: SourceId, vcpu: u16, mut totals: Switches) {
        // No CPU has more or longer reasons, and so many still fit in a record.
        let exits = totals.exits.into_iter();
        totals.exits = exits
            .filter(|(reason, _)| reason.len() <= 64)
            .take(512)
            .collect();
        self.append(&Record::Switches(source.0, vcpu, totals));
    }

    /// Adds a caveat, which every report shows once.
    pub fn note(&mut self, text: &str) {
        let number = self.text(text);
        if self.notes.insert(number) {
            self.append(&Record::Note(clip(text)));
        }
    }

    /// How many samples have been added.
    pub fn samples(&self) -> u64 {
        self.samples
    }

    /// How many samples are known to be missing.
    pub fn lost_samples(&self) -> u64 {
        self.lost
    }

    /// How many bytes wait for a flush.
    pub fn pending(&self) -> usize {
        self.pending.len()
    }

    /// Where the recording goes.
    pub fn get_mut(&mut self) -> &mut W {
        &mut self.out
    }

    /// Writes what is pending. After an error, such as `WouldBlock`, another call carries on from
    /// the same byte.
    pub fn flush(&mut self) -> io::Result<()> {
        while !self.pending.is_empty() {
            match self.out.write(&self.pending) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(written) => drop(self.pending.drain(..written)),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        self.out.flush()
    }

    /// Marks the recording as whole, and flushes it.
    pub fn finish(mut self) -> io::Result<W> {
        self.append(&Record::End);
        self.flush()?;
        Ok(self.out)
    }

    pub(super) fn text(&mut self, text: &str) -> u32 {
        let text = clip(text);
        let define = || Record::Text(text).append_to(&mut self.pending);
        self.texts.number(text, text.len(), define)
    }

    pub(super) fn numbered_frame(&mut self, frame: Frame) -> FrameId {
        let define = || Record::Frame(frame).append_to(&mut self.pending);
        FrameId(self.frames.number(&frame, 0, define))
    }

    pub(super) fn stack(&mut self, frames: &[FrameId]) -> u32 {
        let frames = &frames[frames.len().saturating_sub(DEEPEST_STACK)..];
        self.stacks.number(frames, size_of_val(frames), || {
            Record::Stack(frames.iter().map(|frame| frame.0).collect())
                .append_to(&mut self.pending);
        })
    }

    pub(super) fn numbered_lines(&mut self, frame: FrameId, positions: Vec<Position>) {
        if !positions.is_empty() {
            self.append(&Record::Lines(frame.0, positions));
        }
    }

    pub(super) fn numbered_sample(&mut self, sample: Timed) {
        self.samples += 1;
        self.detail(sample);
        self.append(&Record::Sample(sample));
    }

    pub(super) fn numbered_wait(&mut self, wait: Timed) {
        self.detail(wait);
        self.append(&Record::Wait(wait));
    }

    fn detail(&mut self, Timed { site, weight, .. }: Timed) {
        let (thread, is_host) = (site.thread, site.is_host);
        if (thread, is_host, weight) != (None, site.seems_host(), 0) {
            self.append(&Record::Detail(Detail {
                thread,
                is_host,
                weight,
            }));
        }
    }

    fn append(&mut self, record: &Record) {
        record.append_to(&mut self.pending);
    }
}

fn clip(text: &str) -> &str {
    &text[..text.floor_char_boundary(LONGEST_TEXT)]
}

/// Numbers values as they appear. A guest can make up new ones for ever, so past a budget it forgets
/// them all. Their numbers stay good, and a value that comes again is merely written again.
struct Numbering<K> {
    known: HashMap<K, u32>,
    next: u32,
    bytes: usize,
}

impl<K: Eq + Hash> Numbering<K> {
    const BUDGET: usize = 16 << 20;

    fn new() -> Self {
        Self {
            known: HashMap::new(),
            next: 0,
            bytes: 0,
        }
    }

    /// Calls `define` if the value, which has `size` bytes on the heap, gets a new number.
    fn number<Q>(&mut self, value: &Q, size: usize, define: impl FnOnce()) -> u32
    where
        K: Borrow<Q>,
        Q: Eq + Hash + ToOwned<Owned = K> + ?Sized,
    {
        if let Some(&number) = self.known.get(value) {
            return number;
        }
        if self.bytes > Self::BUDGET {
            self.known.clear();
            self.bytes = 0;
        }
        define();
        let number = self.next;
        self.next += 1;
        self.bytes += size + size_of::<(K, u32)>();
        self.known.insert(value.to_owned(), number);
        number
    }
}
