//! Finds and decodes the symbol tables that Linux keeps in its own image.
//!
//! Nothing points at them, so they are found by their shape. Each starts at a multiple of 8, or
//! since Linux 7.0 of 4:
//!
//! | Table | Holds |
//! |---|---|
//! | count | the number of symbols |
//! | names | for each symbol a length, and that many token numbers; the first letter is its type |
//! | markers | where every 256th name starts |
//! | tokens | 256 C strings; a character that occurs in any name stands for itself |
//! | token index | where each token starts |
//! | offsets, base | the addresses: before the count until Linux 6.3, and last since |
//!
//! Since 7.0 there is no base, and each offset is relative to its own address.

use std::ops::Range;

use super::image::{Image, KERNEL_MAP};
use crate::reader::{array_at, u32_at, u64_at, until_nul};

const DIGIT_TOKENS: &[u8] = b"0\x001\x002\x003\x004\x005\x006\x007\x008\x009\x00";
const MOST_SYMBOLS: u64 = 1 << 20;
const LONGEST_NAME: usize = 512;
/// How far the tables reach to either side of the tokens.
const REACH: (u64, u64) = (16 << 20, 5 << 20);
/// Words that look right at first sight, of which only so many are examined.
const MOST_COUNTS: usize = 256;

pub(super) struct Kallsyms {
    bytes: Vec<u8>,
    tokens: Vec<Vec<u8>>,
    layout: Layout,
}

/// Where the other tables are in the bytes around the tokens.
struct Layout {
    count: usize,
    names: usize,
    offsets: usize,
    origin: Origin,
}

/// What the offsets are relative to.
#[derive(Clone, Copy)]
enum Origin {
    Base(u64),
    /// Each to its own address. This is the first one's.
    Place(u64),
}

/// Why there are no symbols.
pub(super) enum Missing {
    NoTables,
    UnknownFormat,
}

impl Kallsyms {
    pub(super) fn find(image: &Image) -> Result<Self, Missing> {
        let (start, end) = (image.addresses.start, image.addresses.end);
        let mut missing = Missing::NoTables;
        for digits in image.find(DIGIT_TOKENS) {
            let from = start.max(digits - REACH.0) & !7;
            let Some(bytes) = image.copy(from..end.min(digits + REACH.1)) else {
                continue;
            };
            for alignment in [4, 8] {
                let Some((tokens, place)) = tokens(&bytes, (digits - from) as usize, alignment)
                else {
                    continue;
                };
                missing = Missing::UnknownFormat;
                let layout = match alignment {
                    4 => Layout::packed(&bytes, place, from),
                    _ => Layout::padded(&bytes, place),
                };
                if let Some(layout) = layout {
                    return Ok(Self {
                        bytes,
                        tokens,
                        layout,
                    });
                }
            }
        }
        Err(missing)
    }

    /// Calls `visit` with each symbol's address, type letter and name.
    pub(super) fn for_each(&self, mut visit: impl FnMut(u64, u8, &[u8])) {
        let layout = &self.layout;
        let (offsets, _) = self.bytes[layout.offsets..][..layout.count * 4].as_chunks();
        let offsets = offsets.iter().map(|&offset| i32::from_le_bytes(offset));
        // Until Linux 6.14 per-CPU symbols are absolute, and all others are stored negated.
        let is_negated = offsets.clone().next_back().is_some_and(i32::is_negative);
        let mut name = Vec::new();
        let names = names(&self.bytes[layout.names..]);
        for ((index, offset), (_, numbers)) in (0..).zip(offsets).zip(names) {
            name.clear();
            for &number in numbers {
                name.extend_from_slice(&self.tokens[usize::from(number)]);
                if name.len() > LONGEST_NAME {
                    break;
                }
            }
            let address = match layout.origin {
                Origin::Place(first) => (first + 4 * index).wrapping_add_signed(offset.into()),
                Origin::Base(base) if !is_negated => base.wrapping_add((offset as u32).into()),
                Origin::Base(_) if offset >= 0 => offset as u64,
                Origin::Base(base) => base.wrapping_add(!offset as u64),
            };
            if let [kind, name @ ..] = &name[..] {
                visit(address, *kind, name);
            }
        }
    }
}

impl Layout {
    /// Since Linux 7.0. `address` is that of the `bytes`.
    fn packed(bytes: &[u8], tokens: Range<usize>, address: u64) -> Option<Self> {
        // Many markers look like counts. But they end at the tokens, and the first one is zero.
        let fits = |&(_, count): &(usize, usize)| {
            let markers = tokens.start.checked_sub(4 * count.div_ceil(256));
            markers.and_then(|markers| u32_at(bytes, markers)) == Some(0)
        };
        let before = &bytes[..tokens.start];
        let (at, count) = (counts(before, 4).filter(fits).take(MOST_COUNTS))
            .find(|&(at, count)| markers_agree(&before[at + 4..], count, 4).is_some())?;

        let first = address + tokens.end as u64;
        let last = 4 * (count - 1);
        let offset = u32_at(bytes, tokens.end + last)? as i32;
        let last = (first + last as u64).wrapping_add_signed(offset.into());
        KERNEL_MAP.contains(&last).then_some(Self {
            count,
            names: at + 4,
            offsets: tokens.end,
            origin: Origin::Place(first),
        })
    }

    fn padded(bytes: &[u8], tokens: Range<usize>) -> Option<Self> {
        let before = &bytes[..tokens.start];
        let (at, count) = (counts(before, 8).take(MOST_COUNTS))
            .find(|&(at, count)| markers_agree(&before[at + 8..], count, 8).is_some())?;

        let size = (count * 4).next_multiple_of(8);
        let places = [Some(tokens.end), at.checked_sub(size + 8)];
        places.into_iter().flatten().find_map(|offsets| {
            let base = u64_at(bytes, offsets + size)?;
            (KERNEL_MAP.contains(&base) && base % 4096 == 0).then_some(Self {
                count,
                names: at + 8,
                offsets,
                origin: Origin::Base(base),
            })
        })
    }
}

/// The words of this size that could be the count, each after its place, from the last one back.
fn counts(bytes: &[u8], size: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..bytes.len() / size).rev().filter_map(move |word| {
        let count = match size {
            4 => u32_at(bytes, word * 4)?.into(),
            _ => u64_at(bytes, word * 8)?,
        };
        let is_plausible = (257..=MOST_SYMBOLS).contains(&count);
        is_plausible.then_some((word * size, count as usize))
    })
}

/// The tokens, and the place of their table and index. `digits` is where the token for '0' is.
fn tokens(bytes: &[u8], digits: usize, alignment: usize) -> Option<(Vec<Vec<u8>>, Range<usize>)> {
    let token = |at: usize| {
        Some(until_nul(
            bytes.get(at..bytes.len().min(at + LONGEST_NAME))?,
        ))
    };
    let end = (b'0'..=u8::MAX).try_fold(digits, |at, _| Some(at + token(at)?.len() + 1))?;
    let index = end.next_multiple_of(alignment);
    let start_of = |number: usize| array_at(bytes, index + 2 * number).map(u16::from_le_bytes);
    let table = digits.checked_sub(start_of(b'0'.into())?.into())?;

    let mut tokens = Vec::new();
    let mut next = table;
    for number in 0..256 {
        if table + usize::from(start_of(number)?) != next {
            return None;
        }
        let text = token(next)?;
        next += text.len() + 1;
        tokens.push(text.to_vec());
    }
    Some((tokens, table..index + 2 * 256))
}

/// Each name's token numbers, and where the next name starts.
fn names(bytes: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    let mut at = 0;
    std::iter::from_fn(move || {
        let (prefix, length) = match bytes.get(at..)? {
            [short @ 1..0x80, ..] => (1, usize::from(*short)),
            [low @ 0x80..=0xff, high, ..] => (2, usize::from(low & 0x7f) | usize::from(*high) << 7),
            _ => return None,
        };
        let numbers = bytes.get(at + prefix..at + prefix + length)?;
        at += prefix + length;
        Some((at, numbers))
    })
}

/// Whether `bytes` start with `count` names, and then markers that point into them.
fn markers_agree(bytes: &[u8], count: usize, alignment: usize) -> Option<()> {
    let mut ends = names(bytes).map(|(end, _)| end);
    let second_marker = ends.nth(255)?;
    let markers = ends.nth(count - 257)?.next_multiple_of(alignment);
    (u32_at(bytes, markers)? == 0 && u32_at(bytes, markers + 4)? as usize == second_marker)
        .then_some(())
}
