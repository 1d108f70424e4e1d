//! Go's own table of functions, which a stripped program still has: their names, their lines, and
//! the size of their frames. The layout is that of Go 1.18 and later (`runtime/symtab.go`).

use std::sync::Arc;

use super::Line;
use crate::recording::wire::LONGEST_TEXT;

/// Each version's magic number, and where a function's record has its flags.
const VERSIONS: [(u32, usize); 2] = [(0xffff_fff0, 37), (0xffff_fff1, 41)];
/// Offsets in a function's record.
const NAME: usize = 4;
const FRAME_SIZES: usize = 16;
const FILES: usize = 20;
const LINES: usize = 24;
const UNIT: usize = 32;
const TOP_FRAME: u8 = 1;
const WRITES_SP: u8 = 2;
/// A function whose table has more entries is not a compiler's.
const MOST_STEPS: usize = 1 << 16;

/// How to find the caller of a Go function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GoFrame {
    /// The return address is this far above the stack pointer.
    Size(u64),
    /// It switches stacks, so only its frame pointer can lead on.
    Switching,
    /// It has no caller.
    Outermost,
}

#[derive(Debug)]
pub(super) struct GoTable {
    bytes: Arc<[u8]>,
    flags: usize,
    count: usize,
    text: u64,
    /// Where each part starts.
    names: usize,
    units: usize,
    files: usize,
    values: usize,
    functions: usize,
}

/// A function's record, and an address's offset in that function.
type Function<'a> = (&'a [u8], u64);

fn u32_at(bytes: &[u8], at: usize) -> Option<usize> {
    Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?) as usize)
}

impl GoTable {
    /// `text` is where the file's code starts, for a table that leaves that to the loader.
    pub(super) fn parse(bytes: &[u8], text: u64) -> Option<Self> {
        let (_, flags) = VERSIONS
            .into_iter()
            .find(|it| u32_at(bytes, 0) == Some(it.0 as usize))?;
        let header = bytes.get(8..72).filter(|_| bytes[7] == 8)?;
        let words: [[u8; 8]; 8] = header.as_chunks().0.try_into().ok()?;
        let [count, _, start, parts @ ..] = words.map(u64::from_le_bytes);
        if parts
            .iter()
            .chain([&count])
            .any(|&word| word > bytes.len() as u64)
        {
            return None;
        }
        let [names, units, files, values, functions] = parts.map(|offset| offset as usize);
        Some(Self {
            bytes: bytes.into(),
            count: count as usize,
            text: if start == 0 { text } else { start },
            flags,
            names,
            units,
            files,
            values,
            functions,
        })
    }

    fn function(&self, address: u64) -> Option<Function<'_>> {
        let offset = u32::try_from(address.checked_sub(self.text)?).ok()? as usize;
        let table = &self.bytes[self.functions..];
        // Each entry is a function's start and its record. The last has the end of the code.
        let entries = table.get(..8 * self.count)?.as_chunks::<8>().0;
        let after = entries.partition_point(|entry| u32_at(entry, 0) <= Some(offset));
        let entry = &entries[after.checked_sub(1)?];
        let within = offset.checked_sub(u32_at(entry, 0)?)?;
        (offset < u32_at(table, 8 * after)?)
            .then_some((table.get(u32_at(entry, 4)?..)?, within as u64))
    }

    fn string(&self, at: usize) -> Option<String> {
        let rest = self.bytes.get(at..)?;
        let text = rest[..rest.len().min(LONGEST_TEXT)]
            .split(|&byte| byte == 0)
            .next()?;
        (!text.is_empty()).then(|| String::from_utf8_lossy(text).into())
    }

    /// A table is pairs of LEB128 numbers: a change of value in zigzag form, and the bytes it holds for.
    fn value(&self, (record, offset): Function, field: usize) -> Option<u32> {
        let start = u32_at(record, field).filter(|&start| start != 0)?;
        let mut rest = self.bytes.get(self.values + start..)?;
        let (mut value, mut end) = (-1_i32, 0);
        for step in 0..MOST_STEPS {
            let (change, length): (i32, u32);
            ((change, length), rest) = postcard::take_from_bytes(rest).ok()?;
            if change == 0 && step > 0 {
                break;
            }
            (value, end) = (value.wrapping_add(change), end + u64::from(length));
            if offset < end {
                return value.try_into().ok();
            }
        }
        None
    }

    pub(super) fn name(&self, address: u64) -> Option<String> {
        let (record, _) = self.function(address)?;
        self.string(self.names + u32_at(record, NAME)?)
    }

    /// Inlined code has its own line, under the name of the function that it is in.
    pub(super) fn line(&self, address: u64) -> Option<Line> {
        let function = self.function(address)?;
        let file = u32_at(function.0, UNIT)? + self.value(function, FILES)? as usize;
        Some(Line {
            function: None,
            file: self.string(self.files + u32_at(&self.bytes, self.units + 4 * file)?),
            number: self.value(function, LINES)?,
        })
    }

    pub(super) fn frame(&self, address: u64) -> Option<GoFrame> {
        let function = self.function(address)?;
        Some(match function.0.get(self.flags)? {
            flags if flags & TOP_FRAME != 0 => GoFrame::Outermost,
            flags if flags & WRITES_SP != 0 => GoFrame::Switching,
            _ => GoFrame::Size(self.value(function, FRAME_SIZES)?.into()),
        })
    }
}
