//! A reader of DWARF that gives up when it has done too much.
//!
//! DWARF's parts refer to each other, so a small file can make a parser read the same bytes for
//! hours, keep all that it has read, or recurse until the stack overflows.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use gimli::{EndianArcSlice, Error, LittleEndian, Reader, ReaderOffsetId, Result};

/// A quarter of a thread's stack.
const MOST_STACK: usize = 512 << 10;
/// Searching or copying so many bytes takes about as long as parsing a field.
const BYTES_PER_READ: usize = 16;

/// What all sections of one file share. A lock around the parser orders the accesses.
#[derive(Debug)]
pub(super) struct Meter {
    reads_left: AtomicUsize,
    stack_top: AtomicUsize,
}

fn stack_pointer() -> usize {
    let local = 0_u8;
    (&raw const local).addr()
}

impl Meter {
    pub(super) fn new(reads: usize) -> Arc<Self> {
        Arc::new(Self {
            reads_left: reads.into(),
            stack_top: 0.into(),
        })
    }

    /// Call before each use of the parser.
    pub(super) fn enter(&self) {
        self.stack_top.store(stack_pointer(), Relaxed);
    }

    pub(super) fn has_run_out(&self) -> bool {
        self.reads_left.load(Relaxed) == 0
    }

    #[inline]
    fn charge(&self, bytes: usize) -> Result<()> {
        let depth = self.stack_top.load(Relaxed).saturating_sub(stack_pointer());
        let left = match depth {
            ..MOST_STACK => {
                (self.reads_left.load(Relaxed)).saturating_sub(1 + bytes / BYTES_PER_READ)
            }
            _ => 0,
        };
        self.reads_left.store(left, Relaxed);
        if left == 0 { Err(Error::Io) } else { Ok(()) }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Metered(EndianArcSlice<LittleEndian>, Arc<Meter>);

impl Metered {
    pub(super) fn new(bytes: Arc<[u8]>, meter: &Arc<Meter>) -> Self {
        Self(EndianArcSlice::new(bytes, LittleEndian), meter.clone())
    }
}

impl Reader for Metered {
    type Endian = LittleEndian;
    type Offset = usize;

    fn endian(&self) -> LittleEndian {
        LittleEndian
    }

    fn len(&self) -> usize {
        self.0.len()
    }

    fn empty(&mut self) {
        self.0.empty();
    }

    fn truncate(&mut self, length: usize) -> Result<()> {
        self.0.truncate(length)
    }

    fn offset_from(&self, base: &Self) -> usize {
        self.0.offset_from(&base.0)
    }

    fn offset_id(&self) -> ReaderOffsetId {
        self.0.offset_id()
    }

    fn lookup_offset_id(&self, id: ReaderOffsetId) -> Option<usize> {
        self.0.lookup_offset_id(id)
    }

    fn find(&self, byte: u8) -> Result<usize> {
        self.1.charge(0)?;
        let found = self.0.find(byte);
        self.1.charge(*found.as_ref().unwrap_or(&self.len()))?;
        found
    }

    fn skip(&mut self, length: usize) -> Result<()> {
        self.1.charge(0)?;
        self.0.skip(length)
    }

    fn split(&mut self, length: usize) -> Result<Self> {
        self.1.charge(0)?;
        Ok(Self(self.0.split(length)?, self.1.clone()))
    }

    fn to_slice(&self) -> Result<Cow<'_, [u8]>> {
        self.1.charge(self.len())?;
        self.0.to_slice()
    }

    fn to_string(&self) -> Result<Cow<'_, str>> {
        self.1.charge(self.len())?;
        self.0.to_string()
    }

    fn to_string_lossy(&self) -> Result<Cow<'_, str>> {
        self.1.charge(self.len())?;
        self.0.to_string_lossy()
    }

    #[inline]
    fn read_slice(&mut self, into: &mut [u8]) -> Result<()> {
        self.1.charge(into.len())?;
        self.0.read_slice(into)
    }
}
