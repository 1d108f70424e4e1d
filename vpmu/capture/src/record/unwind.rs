//! Steps through a copy of a user stack: by `.eh_frame`, by Go's table, or by frame pointers.

use vpmu_guest::Stack;
use vpmu_profile::symbols::{Binary, GoFrame};

use super::cfi::{BP, IP, Registers, Rules, SP};

/// Offsets in the `ucontext` of x86-64 Linux's signal frame (arch/x86/include/uapi/asm/sigcontext.h).
mod ucontext {
    pub(super) const FLAGS: u64 = 0;
    pub(super) const LINK: u64 = 8;
    /// In DWARF's order.
    pub(super) const REGISTERS: [u64; 17] = [
        144, 136, 152, 128, 112, 104, 120, 160, 40, 48, 56, 64, 72, 80, 88, 96, 168,
    ];
    pub(super) const SEGMENTS: u64 = 184;

    /// `UC_SIGCONTEXT_SS` and `UC_STRICT_RESTORE_SS`, with or without `UC_FP_XSTATE`.
    pub(super) const USUAL_FLAGS: [u64; 2] = [6, 7];
    /// CS, two zeros and SS, for 64-bit user code.
    pub(super) const USER_SEGMENTS: u64 = 0x002b_0000_0000_0033;
}

/// A pointer further than this above the top of a stack is not taken to be into it.
const LARGEST_STACK: u64 = 64 << 20;

/// What is known of the code that a frame is in.
#[derive(Clone, Copy, Default)]
pub(super) struct Tables<'a> {
    pub(super) binary: Option<&'a Binary>,
    pub(super) rules: Option<&'a Rules>,
    /// Where that file is loaded.
    pub(super) base: u64,
}

pub(super) struct Cursor<'a> {
    stack: &'a Stack,
    registers: Registers,
    /// It is at the next instruction to run, rather than at a return address.
    was_interrupted: bool,
    left_the_copy: bool,
}

impl<'a> Cursor<'a> {
    /// `general` has the registers at the stack's top, in DWARF's order.
    pub(super) fn new(stack: &'a Stack, general: Option<&[u64; 16]>) -> Self {
        let mut registers = std::array::from_fn(|number| general?.get(number).copied());
        [registers[IP], registers[SP], registers[BP]] = [stack.ip, stack.sp, stack.bp].map(Some);
        Self {
            was_interrupted: true,
            left_the_copy: false,
            stack,
            registers,
        }
    }

    /// An address within the instruction that the frame is at.
    pub(super) fn address(&self) -> u64 {
        (self.registers[IP].unwrap_or(0)).wrapping_sub((!self.was_interrupted).into())
    }

    /// Whether the last step needed a part of the stack that was not copied.
    pub(super) fn left_the_copy(&self) -> bool {
        self.left_the_copy
    }

    /// Moves to the caller.
    pub(super) fn step(&mut self, tables: Tables, is_code: impl Fn(u64) -> bool) -> Option<()> {
        self.left_the_copy = false;
        if let Some(interrupted) = self.behind_signal() {
            // The handler may have a stack of its own, so this step can go either way.
            (self.registers, self.was_interrupted) = (interrupted, true);
            return Some(());
        }
        let (stack, own, offset) = (
            self.stack,
            self.registers,
            self.address().wrapping_sub(tables.base),
        );
        let (sp, size) = (own[SP]?, word_size(stack) as u64);
        let mut has_left = false;
        let mut read = |address: u64| {
            let word = word(stack, address);
            has_left |= word.is_none() && address.wrapping_sub(sp) < LARGEST_STACK;
            word
        };
        let rules = tables.rules.filter(|_| stack.is_64_bit);
        let row = rules.and_then(|rules| Some((rules, rules.row(offset)?)));
        let go = tables.binary.and_then(|binary| binary.go_frame(offset));
        let caller = match (go, row) {
            (None, Some((rules, row))) => rules.apply(&row, &own, &mut read),
            (go, _) => {
                // Where the return address is, and whether the frame pointer is saved below it.
                let is_leaf = || stack.is_64_bit && word(stack, sp).is_some_and(&is_code);
                let (place, has_bp) = match go {
                    Some(GoFrame::Outermost) => return None,
                    Some(GoFrame::Size(frame)) => (sp.checked_add(frame)?, frame > 0),
                    None if self.was_interrupted && is_leaf() => (sp, false),
                    _ => (
                        (own[BP]? & u64::MAX >> (64 - 8 * size)).checked_add(size)?,
                        true,
                    ),
                };
                let mut caller = own;
                (caller[IP], caller[SP]) = (read(place), place.checked_add(size));
                if has_bp {
                    caller[BP] = read(place.wrapping_sub(size));
                }
                Some(caller)
            }
        };
        self.left_the_copy = has_left;
        // A stack that does not unwind upwards is a loop.
        self.registers = caller.filter(|caller| caller[IP] > Some(0) && caller[SP] > Some(sp))?;
        (self.was_interrupted, self.left_the_copy) = (false, false);
        Some(())
    }

    /// What a signal interrupted, if this frame is the trampoline that its handler returns to.
    ///
    /// The frame is known by its contents, since not every trampoline has a name or unwind rules.
    fn behind_signal(&self) -> Option<Registers> {
        let field = |offset| word(self.stack, self.registers[SP]?.checked_add(offset)?);
        let is_signal_frame = field(ucontext::SEGMENTS)? == ucontext::USER_SEGMENTS
            && ucontext::USUAL_FLAGS.contains(&field(ucontext::FLAGS)?)
            && field(ucontext::LINK)? == 0;
        is_signal_frame.then(|| ucontext::REGISTERS.map(field))
    }
}

fn word_size(stack: &Stack) -> usize {
    if stack.is_64_bit { 8 } else { 4 }
}

fn word(stack: &Stack, address: u64) -> Option<u64> {
    let rest = stack
        .bytes
        .get(address.checked_sub(stack.start)? as usize..)?;
    let mut word = [0; 8];
    word[..word_size(stack)].copy_from_slice(rest.get(..word_size(stack))?);
    Some(u64::from_le_bytes(word))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn addresses(words: &[u32]) -> Vec<u64> {
        let stack = Stack {
            ip: 0x500,
            sp: 0x1000,
            bp: 0x1000,
            start: 0x1000,
            is_64_bit: false,
            bytes: words.iter().flat_map(|word| word.to_le_bytes()).collect(),
        };
        let mut cursor = Cursor::new(&stack, None);
        let callers = std::iter::from_fn(|| {
            cursor
                .step(Tables::default(), |_| false)
                .map(|()| cursor.address())
        });
        callers.collect()
    }

    #[test]
    fn frame_pointers_lead_to_the_end_of_the_copy() {
        assert_eq!(
            addresses(&[0x1008, 0x601, 0x1010, 0x701, 0x2000]),
            [0x600, 0x700]
        );
    }

    #[test]
    fn a_signal_frame_leads_to_the_very_instruction() {
        let mut words = [0_u64; 30];
        // The handler's frame, the ucontext, and the interrupted function's frame.
        words[1] = 0x601;
        (words[2], words[17], words[22]) = (7, 0x10e0, 0x10e0);
        (words[23], words[25]) = (0x700, ucontext::USER_SEGMENTS);
        words[29] = 0x801;
        let stack = Stack {
            bp: 0x1000,
            start: 0x1000,
            is_64_bit: true,
            bytes: words.iter().flat_map(|word| word.to_le_bytes()).collect(),
            ..Stack::default()
        };
        let mut cursor = Cursor::new(&stack, None);
        let step = || {
            cursor
                .step(Tables::default(), |_| false)
                .map(|()| cursor.address())
        };
        assert_eq!(
            Vec::from_iter(std::iter::from_fn(step)),
            [0x600, 0x700, 0x800]
        );
    }

    #[test]
    fn the_end_of_the_copy_is_not_the_end_of_the_stack() {
        for (bp, is_cut) in [(0x9000, true), (0, false), (0xf000_0000, false)] {
            let stack = Stack {
                sp: 0x1000,
                start: 0x1000,
                bytes: vec![0; 64],
                bp,
                ..Stack::default()
            };
            let mut cursor = Cursor::new(&stack, None);
            assert_eq!(cursor.step(Tables::default(), |_| false), None);
            assert_eq!(cursor.left_the_copy(), is_cut);
        }
    }

    #[test]
    fn a_looping_stack_gives_each_frame_once() {
        assert_eq!(addresses(&[0x1008, 0x601, 0x1000, 0x701]), [0x600, 0x700]);
        assert_eq!(addresses(&[0x1000, 0x601]), [0x600]);
    }
}
