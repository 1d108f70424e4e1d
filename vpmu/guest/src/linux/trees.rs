//! The kernel's two kinds of tree: the maple tree of a process's mappings, and the XArray.

use crate::reader::Reader;

const DEEPEST: u8 = 12;

/// Both mark a pointer to a node of their own with 2 in its low bits.
fn is_node(entry: u64) -> bool {
    entry & 3 == 2 && entry > 4096
}

/// The entry at index 0 of an XArray whose nodes have their slots at this offset.
pub(super) fn first_of_xarray(reader: &Reader, head: u64, slots: u64) -> Option<u64> {
    let child = |&entry: &u64| reader.word(entry.wrapping_sub(2), slots);
    let mut path = std::iter::successors(Some(head), |entry| child(entry)).take(DEEPEST.into());
    // Other marks stand for pages that have been evicted.
    path.find(|&entry| !is_node(entry))
        .filter(|&entry| entry != 0 && entry & 3 == 0)
}

/// The entry at any index, given also the offset of a node's `shift`.
pub(super) fn in_xarray(
    reader: &Reader,
    head: u64,
    index: u64,
    [slots, shift]: [u64; 2],
) -> Option<u64> {
    const SLOTS: u64 = 64;
    let (mut entry, mut rest) = (head, index);
    for _ in 0..DEEPEST {
        if !is_node(entry) {
            return (entry != 0 && entry & 3 == 0 && (entry != head || index == 0))
                .then_some(entry);
        }
        let (node, shift) = (entry - 2, reader.field::<u8>(entry - 2, shift)? % 64);
        let slot = Some(rest >> shift).filter(|&slot| slot < SLOTS)?;
        rest -= slot << shift;
        entry = reader.word(node, slots + 8 * slot)?;
        // A large folio's further slots name its first.
        if entry & 3 == 2 && entry >> 2 < SLOTS {
            entry = reader.word(node, slots + 8 * (entry >> 2))?;
        }
    }
    None
}

/// Calls `visit` with each entry of a maple tree, in order.
pub(super) fn walk_maple(reader: &Reader, root: u64, visit: &mut dyn FnMut(u64)) {
    if is_node(root) {
        walk_node(reader, root, u64::MAX, DEEPEST, visit);
    }
}

/// A node is its parent, the last index of each slot but the last, and the slots.
fn walk_node(
    reader: &Reader,
    entry: u64,
    last_index: u64,
    depth: u8,
    visit: &mut dyn FnMut(u64),
) -> Option<()> {
    let (slots, is_leaf) = match entry >> 3 & 0xf {
        1 => (16, true),
        2 => (16, false),
        3 => (10, false),
        _ => return None,
    };
    let node = entry & !0xff;
    for slot in 0..slots {
        let pivot = match slot + 1 < slots {
            true => reader.word(node, 8 * (1 + slot))?,
            false => last_index,
        };
        // In a node that is not full, zero stands for its last index.
        let pivot = if pivot == 0 && slot > 0 {
            last_index
        } else {
            pivot
        };
        match reader.word(node, 8 * (slots + slot))? {
            0 => {}
            child if is_leaf => visit(child),
            child => walk_node(reader, child, pivot, depth.checked_sub(1)?, visit)?,
        }
        if pivot >= last_index {
            break;
        }
    }
    Some(())
}
