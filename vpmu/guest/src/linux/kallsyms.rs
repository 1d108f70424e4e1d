//! Finds and decodes the symbol tables that Linux keeps in its own image.
//!
//! Nothing points at them, so they are found by their shape. Each starts at a multiple of 8:
//!
//! | Table | Holds |
//! |---|---|
//! | count | the number of symbols |
//! | names | for each symbol a length, and that many token numbers; the first letter is its type |
//! | markers | where every 256th name starts |
//! | tokens | 256 C strings; a character that occurs in any name stands for itself |
//! | token index | where each token starts |
//! | offsets, base | the addresses: before the count until Linux 6.3, and last since |

use memchr::memmem;

use super::image::{ALIGNMENT, Image, KERNEL_MAP};
use crate::reader::{array_at, u32_at, u64_at, until_nul};

const DIGIT_TOKENS: &[u8] = b"0\x001\x002\x003\x004\x005\x006\x007\x008\x009\x00";
const MOST_SYMBOLS: u64 = 1 << 20;
const LONGEST_NAME: usize = 512;
/// How far the tables reach to either side of the tokens.
const REACH: (u64, u64) = (16 << 20, 5 << 20);
/// Places that look right at first sight, of which only so many are examined.
const MOST_CANDIDATES: usize = 16;
const MOST_SEARCHED: u64 = 128 << 20;

pub(super) struct Kallsyms {
    bytes: Vec<u8>,
    tokens: Vec<Vec<u8>>,
    count: usize,
    names: usize,
    offsets: usize,
    base: u64,
}

impl Kallsyms {
    pub(super) fn find(image: &Image) -> Option<Self> {
        let (start, end) = (image.addresses.start, image.addresses.end);
        let digits = |chunk: u64| {
            let overlap = DIGIT_TOKENS.len() as u64 - 1;
            let bytes = image.copy(chunk..end.min(chunk + ALIGNMENT as u64 + overlap))?;
            let places = memmem::find_iter(&bytes, DIGIT_TOKENS).take(MOST_CANDIDATES);
            Some(places.map(|at| chunk + at as u64).collect::<Vec<_>>())
        };
        let chunks = (start..end.min(start + MOST_SEARCHED)).step_by(ALIGNMENT);
        let mut candidates = chunks.map_while(digits).flatten().take(MOST_CANDIDATES);
        candidates.find_map(|digits| {
            let from = start.max(digits - REACH.0) & !7;
            let bytes = image.copy(from..end.min(digits + REACH.1))?;
            Self::around(bytes, (digits - from) as usize)
        })
    }

    /// `digits` is where the token for '0' is.
    fn around(bytes: Vec<u8>, digits: usize) -> Option<Self> {
        let (tokens, table, after_index) = tokens(&bytes, digits)?;
        let counts = (0..table / 8).rev().filter_map(|word| {
            let count = u64_at(&bytes, word * 8)?;
            (257..=MOST_SYMBOLS)
                .contains(&count)
                .then_some((word * 8, count as usize))
        });
        let (at, count) = counts
            .take(MOST_CANDIDATES * 16)
            .find(|&(at, count)| markers_agree(&bytes[at + 8..table], count).is_some())?;

        let size = (count * 4).next_multiple_of(8);
        let places = [Some(after_index), at.checked_sub(size + 8)];
        let (offsets, base) = places.into_iter().flatten().find_map(|offsets| {
            let base = u64_at(&bytes, offsets + size)?;
            (KERNEL_MAP.contains(&base) && base % 4096 == 0).then_some((offsets, base))
        })?;
        Some(Self {
            bytes,
            tokens,
            count,
            names: at + 8,
            offsets,
            base,
        })
    }

    /// Calls `visit` with each symbol's address, type letter and name.
    pub(super) fn for_each(&self, mut visit: impl FnMut(u64, u8, &[u8])) {
        let (offsets, _) = self.bytes[self.offsets..][..self.count * 4].as_chunks();
        let offsets = offsets.iter().map(|&offset| i32::from_le_bytes(offset));
        // Until Linux 6.14 per-CPU symbols are absolute, and all others are stored negated.
        let is_negated = offsets.clone().next_back().is_some_and(i32::is_negative);
        let mut name = Vec::new();
        for (offset, (_, numbers)) in offsets.zip(names(&self.bytes[self.names..])) {
            name.clear();
            for &number in numbers {
                name.extend_from_slice(&self.tokens[usize::from(number)]);
                if name.len() > LONGEST_NAME {
                    break;
                }
            }
            let address = match offset {
                _ if !is_negated => self.base.wrapping_add((offset as u32).into()),
                0.. => offset as u64,
                _ => self.base.wrapping_add(!offset as u64),
            };
            if let [kind, name @ ..] = &name[..] {
                visit(address, *kind, name);
            }
        }
    }
}

/// The tokens, where their table starts, and where their index ends.
fn tokens(bytes: &[u8], digits: usize) -> Option<(Vec<Vec<u8>>, usize, usize)> {
    let token = |at: usize| {
        Some(until_nul(
            bytes.get(at..bytes.len().min(at + LONGEST_NAME))?,
        ))
    };
    let end = (b'0'..=u8::MAX).try_fold(digits, |at, _| Some(at + token(at)?.len() + 1))?;
    let index = end.next_multiple_of(8);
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
    Some((tokens, table, index + 2 * 256))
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
fn markers_agree(bytes: &[u8], count: usize) -> Option<()> {
    let mut ends = names(bytes).map(|(end, _)| end);
    let second_marker = ends.nth(255)?;
    let markers = ends.nth(count - 257)?.next_multiple_of(8);
    (u32_at(bytes, markers)? == 0 && u32_at(bytes, markers + 4)? as usize == second_marker)
        .then_some(())
}
