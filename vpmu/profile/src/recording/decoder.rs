//! Splits a stream of bytes into records whose numbers all refer to earlier records.

use super::Error;
use super::wire::{
    self, DEEPEST_STACK, Detail, MAGIC, MOST_POSITIONS, Record, SEAL, Timed, VERSION,
};

#[derive(Default)]
pub(crate) struct Decoder {
    /// The start of a record whose end has yet to come.
    rest: Vec<u8>,
    /// Where `rest` lies in the stream.
    offset: u64,
    defined: Defined,
    /// Of the next sample or wait.
    detail: Option<Detail>,
    /// Where the End record ends.
    end: Option<u64>,
}

impl Decoder {
    /// Calls `each` with every record that `bytes` completes. An error is final.
    pub(crate) fn feed(&mut self, bytes: &[u8], mut each: impl FnMut(Record)) -> Result<(), Error> {
        let mut buffer = std::mem::take(&mut self.rest);
        buffer.extend_from_slice(bytes);
        let mut used = 0;
        let result = loop {
            match self.step(&buffer[used..], &mut each) {
                Ok(0) => break Ok(()),
                Ok(size) => {
                    used += size;
                    self.offset += size as u64;
                }
                Err(error) => break Err(error),
            }
        };
        buffer.drain(..used);
        self.rest = buffer;
        result
    }

    /// Whether the writer finished the recording.
    pub(crate) fn has_ended(&self) -> bool {
        self.end.is_some()
    }

    /// How many bytes have come after that.
    pub(crate) fn surplus(&self) -> u64 {
        self.end.map_or(0, |end| self.offset - end)
    }

    /// Returns how many bytes it has used, which is 0 if it needs more.
    fn step(&mut self, bytes: &[u8], each: &mut impl FnMut(Record)) -> Result<usize, Error> {
        if self.offset == 0 {
            return check_header(bytes);
        }
        if self.has_ended() {
            return Ok(bytes.len());
        }
        let Some((&[k0, k1, s0, s1], body)) = bytes.split_first_chunk() else {
            return Ok(0);
        };
        let (kind, size) = (
            u16::from_le_bytes([k0, k1]),
            usize::from(u16::from_le_bytes([s0, s1])),
        );
        match body.get(size) {
            None => return Ok(0),
            Some(&SEAL) => {}
            Some(0) => return Err(Error::Zeroed(self.offset)),
            Some(_) => return Err(Error::Damaged(self.offset)),
        }
        let used = bytes.len() - body.len() + size + 1;
        match Record::decode(kind, &body[..size]) {
            Ok(None) => {}
            Ok(Some(Record::End)) => self.end = Some(self.offset + used as u64),
            Ok(Some(record)) if self.defined.admit(&record) => match record {
                Record::Detail(detail) => self.detail = Some(detail),
                Record::Sample(sample) => each(Record::Sample(self.complete(sample))),
                Record::Wait(wait) => each(Record::Wait(self.complete(wait))),
                other => each(other),
            },
            _ => return Err(Error::Damaged(self.offset)),
        }
        Ok(used)
    }

    fn complete(&mut self, mut timed: Timed) -> Timed {
        let site = &mut timed.site;
        (site.thread, site.is_host, timed.weight) = match self.detail.take() {
            Some(detail) => (detail.thread, detail.is_host, detail.weight),
            None => (None, site.seems_host(), 0),
        };
        timed
    }
}

fn check_header(bytes: &[u8]) -> Result<usize, Error> {
    let ours = wire::header();
    let agreed = bytes.iter().zip(&ours).take_while(|(a, b)| a == b).count();
    if agreed == ours.len() {
        return Ok(agreed);
    }
    if agreed == bytes.len() {
        return Ok(0);
    }
    if agreed > 0
        && bytes
            .iter()
            .take(ours.len())
            .skip(agreed)
            .all(|&byte| byte == 0)
    {
        return Err(Error::Zeroed(0));
    }
    let version = bytes
        .strip_prefix(MAGIC)
        .ok_or(Error::Foreign)?
        .first_chunk();
    match version.map(|&version| u32::from_le_bytes(version)) {
        None => Ok(0),
        Some(version) if version > VERSION => Err(Error::Newer(version)),
        Some(_) => Err(Error::Foreign),
    }
}

/// How many there have been of each numbered kind.
#[derive(Default)]
struct Defined {
    sources: u32,
    objects: u32,
    texts: u32,
    frames: u32,
    stacks: u32,
}

impl Defined {
    /// Counts a record, if all that it refers to exists.
    fn admit(&mut self, record: &Record) -> bool {
        let count = |total: &mut u32| total.checked_add(1).map(|sum| *total = sum).is_some();
        let is_text = |text| text < self.texts;
        match record {
            Record::Source(_) => count(&mut self.sources),
            Record::Object(_) => count(&mut self.objects),
            Record::Text(_) => count(&mut self.texts),
            Record::Frame(frame) => {
                frame.object < self.objects
                    && frame.name.is_none_or(is_text)
                    && count(&mut self.frames)
            }
            Record::Stack(frames) => {
                frames.len() <= DEEPEST_STACK
                    && frames.iter().all(|&frame| frame < self.frames)
                    && count(&mut self.stacks)
            }
            Record::Lines(frame, positions) => {
                let mut texts = positions
                    .iter()
                    .flat_map(|it| [it.function, it.file])
                    .flatten();
                *frame < self.frames && positions.len() <= MOST_POSITIONS && texts.all(is_text)
            }
            Record::Detail(detail) => detail.thread.is_none_or(is_text),
            Record::Sample(Timed { site, .. }) | Record::Wait(Timed { site, .. }) => {
                site.source < self.sources
                    && site.stack < self.stacks
                    && is_text(site.comm)
                    && site.exit.is_none_or(is_text)
            }
            Record::Lost(lost) => lost.source < self.sources,
            Record::Switches(source, ..) => *source < self.sources,
            Record::Note(_) | Record::End => true,
        }
    }
}
