//! Where the fields of the kernel's structures are, from its BTF (Documentation/bpf/btf.rst).
//!
//! Only a few dozen of some hundred thousand types are wanted, so they are read in place.

use std::collections::HashMap;

use crate::reader::{array_at, u32_at, until_nul};

/// The magic number, and version 1.
const SIGNATURE: [u8; 3] = [0x9f, 0xeb, 1];
const TYPE_SIZE: usize = 12;
const MEMBER_SIZE: usize = 12;
/// The members and typedefs that one question may look at. Types can refer to themselves.
const MOST_STEPS: u32 = 10_000;
const DEEPEST: u8 = 8;

const ARRAY: u32 = 3;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const TYPEDEF: u32 = 8;
const VOLATILE: u32 = 9;
const CONST: u32 = 10;

pub(super) struct Btf<'a> {
    strings: &'a [u8],
    /// By ID, less one.
    types: Vec<Type<'a>>,
    structs: HashMap<&'a [u8], Type<'a>>,
}

#[derive(Clone, Copy)]
struct Type<'a> {
    kind: u32,
    /// A structure's size, or the type that a typedef or qualifier stands for.
    operand: u32,
    extra: &'a [u8],
}

impl<'a> Btf<'a> {
    pub(super) fn parse(bytes: &'a [u8]) -> Option<Self> {
        if array_at(bytes, 0)? != SIGNATURE {
            return None;
        }
        let number = |at| u32_at(bytes, at).map(|number| number as usize);
        let section = |at| {
            bytes
                .get(number(4)? + number(at)?..)?
                .get(..number(at + 4)?)
        };
        let mut btf = Self {
            strings: section(16)?,
            types: Vec::new(),
            structs: HashMap::new(),
        };
        let mut rest = section(8)?;
        while !rest.is_empty() {
            let info = u32_at(rest, 4)?;
            let (kind, count) = (info >> 24 & 0x1f, info as usize & 0xffff);
            let extra = rest.get(TYPE_SIZE..TYPE_SIZE + extra_size(kind, count)?)?;
            let operand = u32_at(rest, 8)?;
            let this = Type {
                kind,
                operand,
                extra,
            };
            if kind == STRUCT {
                btf.structs.entry(btf.name(rest)?).or_insert(this);
            }
            btf.types.push(this);
            rest = &rest[TYPE_SIZE + extra.len()..];
        }
        Some(btf)
    }

    pub(super) fn size(&self, structure: &str) -> Option<u64> {
        Some(self.structs.get(structure.as_bytes())?.operand.into())
    }

    /// The offset of a field such as `mm_struct.context.vdso`. An array stands for its first item.
    pub(super) fn offset(&self, path: &str) -> Option<u64> {
        let mut names = path.split('.').map(str::as_bytes);
        let outermost = *self.structs.get(names.next()?)?;
        let mut steps = MOST_STEPS;
        let descend = |(offset, outer), name| {
            let (inner, id) = self.member(outer, name, DEEPEST, &mut steps)?;
            Some((offset + inner, self.resolve(id)?))
        };
        Some(names.try_fold((0, outermost), descend)?.0)
    }

    /// The same for a member that Linux has renamed or moved.
    pub(super) fn offset_of_either(&self, new: &str, old: &str) -> Option<u64> {
        self.offset(new).or_else(|| self.offset(old))
    }

    /// The name of the type or member that `record` starts with.
    fn name(&self, record: &[u8]) -> Option<&'a [u8]> {
        const LONGEST: usize = 256;
        let rest = self.strings.get(u32_at(record, 0)? as usize..)?;
        Some(until_nul(&rest[..rest.len().min(LONGEST)]))
    }

    fn resolve(&self, mut id: u32) -> Option<Type<'a>> {
        for _ in 0..DEEPEST {
            let this = *self.types.get((id as usize).checked_sub(1)?)?;
            id = match this.kind {
                TYPEDEF | VOLATILE | CONST => this.operand,
                ARRAY => u32_at(this.extra, 0)?,
                _ => return Some(this),
            };
        }
        None
    }

    /// A member's offset and type. It may lie in an anonymous structure or union.
    fn member(&self, of: Type, name: &[u8], depth: u8, steps: &mut u32) -> Option<(u64, u32)> {
        if !matches!(of.kind, STRUCT | UNION) {
            return None;
        }
        for member in of.extra.chunks(MEMBER_SIZE) {
            *steps = steps.checked_sub(1)?;
            // The top byte may hold the width of a bit field.
            let offset = u64::from(u32_at(member, 8)? & 0xff_ffff) / 8;
            let id = u32_at(member, 4)?;
            match self.name(member)? {
                [] if depth > 0 => {
                    let inner = (self.resolve(id))
                        .and_then(|inner| self.member(inner, name, depth - 1, steps));
                    if let Some((within, id)) = inner {
                        return Some((offset + within, id));
                    }
                }
                found if found == name => return Some((offset, id)),
                _ => {}
            }
        }
        None
    }
}

/// The size of what follows a type of this kind, which has `count` members.
fn extra_size(kind: u32, count: usize) -> Option<usize> {
    Some(match kind {
        // Pointers, forward declarations, typedefs, qualifiers, functions, floats and type tags.
        2 | 7..=12 | 16 | 18 => 0,
        // Integers, variables and declaration tags.
        1 | 14 | 17 => 4,
        ARRAY => 12,
        // Enumerations and prototypes.
        6 | 13 => 8 * count,
        // The last two are sections and 64-bit enumerations.
        STRUCT | UNION | 15 | 19 => MEMBER_SIZE * count,
        _ => return None,
    })
}
