//! The branch trace store in Intel's debug store area (SDM volume 3B, "BTS and DS Save Area").

use zerocopy::IntoBytes;

use crate::event::Rings;
use crate::follow::{Branch, LinearMemory};

/// The area's fields, and a record's, are all words of one size.
const BASE: usize = 0;
const INDEX: usize = 1;
const MAXIMUM: usize = 2;
const THRESHOLD: usize = 3;
const FIELDS: usize = 4;
/// From, to, and flags. We predict nothing, so the flags are zero.
const RECORD_WORDS: u64 = 3;

/// The part of IA32_DEBUGCTL that concerns us.
#[derive(Clone, Copy, Default)]
pub(crate) struct Control {
    /// None if tracing is off.
    pub(crate) rings: Rings,
    pub(crate) is_circular: bool,
}

#[derive(Default)]
pub(crate) struct BranchStore {
    /// Whether words have 64 bits outside long mode too, as CPUID's DTES64 says.
    is_always_wide: bool,
    /// IA32_DS_AREA.
    pub(crate) area: u64,
    control: Control,
    /// Whether the guest has had, or is about to get, the interrupt for this crossing.
    pub(crate) has_crossed: bool,
    pub(crate) wants_interrupt: bool,
    pub(crate) dropped: u64,
    /// Records on their way to the buffer, in either size.
    wide: Vec<[u64; 3]>,
    narrow: Vec<[u32; 3]>,
}

/// The area's fields, as they were read.
struct Buffer {
    word: usize,
    fields: [u64; FIELDS],
}

impl Buffer {
    fn record_size(&self) -> u64 {
        RECORD_WORDS * self.word as u64
    }

    fn room(&self) -> u64 {
        self.fields[MAXIMUM].saturating_sub(self.fields[INDEX]) / self.record_size()
    }
}

impl BranchStore {
    pub(crate) fn new(is_always_wide: bool) -> Self {
        Self {
            is_always_wide,
            ..Self::default()
        }
    }

    pub(crate) fn rings(&self) -> Rings {
        self.control.rings
    }

    /// An interrupt that came after the guest has stopped tracing would find no cause.
    pub(crate) fn set_control(&mut self, control: Control) {
        self.control = control;
        (self.has_crossed, self.wants_interrupt) = (false, false);
    }

    pub(crate) fn take_interrupt(&mut self) -> bool {
        std::mem::take(&mut self.wants_interrupt)
    }

    fn buffer(&self, memory: &dyn LinearMemory) -> Option<Buffer> {
        let word = if self.is_always_wide || memory.is_long_mode() {
            8
        } else {
            4
        };
        let mut bytes = [0; 8 * FIELDS];
        memory.read(self.area, &mut bytes[..word * FIELDS])?;
        let field = |index| {
            let mut field = [0; 8];
            field[..word].copy_from_slice(&bytes[index * word..][..word]);
            u64::from_le_bytes(field)
        };
        Some(Buffer {
            word,
            fields: std::array::from_fn(field),
        })
    }

    /// How many records it takes to reach the threshold.
    pub(crate) fn distance_to_interrupt(&self, memory: &dyn LinearMemory) -> Option<u64> {
        let buffer = self.buffer(memory)?;
        let left = buffer.fields[THRESHOLD].saturating_sub(buffer.fields[INDEX]);
        match left.div_ceil(buffer.record_size()) {
            0 if self.has_crossed => None,
            records => Some(records.max(1)),
        }
    }

    pub(crate) fn record(&mut self, mut branches: &[Branch], memory: &dyn LinearMemory) {
        if let Some(mut buffer) = self.buffer(memory) {
            let before = buffer.fields[INDEX];
            while let Some(stored) = self.store(&mut buffer, branches, memory) {
                branches = &branches[stored..];
            }
            if buffer.fields[INDEX] != before {
                let place = self.area.wrapping_add((INDEX * buffer.word) as u64);
                memory.write(place, &buffer.fields[INDEX].to_le_bytes()[..buffer.word]);
            }
        }
        self.dropped += branches.len() as u64;
    }

    /// Stores as many as fit in a row, and says how many those are.
    fn store(
        &mut self,
        buffer: &mut Buffer,
        branches: &[Branch],
        memory: &dyn LinearMemory,
    ) -> Option<usize> {
        branches.first()?;
        if buffer.room() == 0 && self.control.is_circular {
            buffer.fields[INDEX] = buffer.fields[BASE];
        }
        self.has_crossed &= buffer.fields[INDEX] >= buffer.fields[THRESHOLD];
        let count = Some(branches.len().min(buffer.room() as usize)).filter(|&count| count > 0)?;

        let fitting = branches[..count].iter();
        let encoded = if buffer.word == 8 {
            self.wide.clear();
            self.wide.extend(fitting.map(|it| [it.from, it.to, 0]));
            self.wide.as_bytes()
        } else {
            self.narrow.clear();
            self.narrow
                .extend(fitting.map(|it| [it.from as u32, it.to as u32, 0]));
            self.narrow.as_bytes()
        };
        // Those before an absent page still count.
        let size = buffer.record_size() as usize;
        let mut halves = std::iter::successors(Some(count), |count| {
            Some(count / 2).filter(|&half| half > 0)
        });
        let count = halves.find(|count| {
            memory
                .write(buffer.fields[INDEX], &encoded[..count * size])
                .is_some()
        })?;
        buffer.fields[INDEX] += (count * size) as u64;
        if buffer.fields[INDEX] >= buffer.fields[THRESHOLD] && !self.has_crossed {
            (self.has_crossed, self.wants_interrupt) = (true, true);
        }
        Some(count)
    }
}
