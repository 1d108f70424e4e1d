//! Steps through a copy of a user stack, by `.eh_frame` or by frame pointers.

use std::sync::Arc;

use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64};
use framehop::{ExplicitModuleSectionInfo, FrameAddress, Module, Unwinder};
use vpmu_guest::Stack;
use vpmu_profile::symbols::Binary;

/// Offsets in the `ucontext` of x86-64 Linux's signal frame (arch/x86/include/uapi/asm/sigcontext.h).
mod ucontext {
    pub(super) const FLAGS: u64 = 0;
    pub(super) const LINK: u64 = 8;
    pub(super) const BP: u64 = 120;
    pub(super) const SP: u64 = 160;
    pub(super) const IP: u64 = 168;
    pub(super) const SEGMENTS: u64 = 184;

    /// `UC_SIGCONTEXT_SS` and `UC_STRICT_RESTORE_SS`, with or without `UC_FP_XSTATE`.
    pub(super) const USUAL_FLAGS: [u64; 2] = [6, 7];
    /// CS, two zeros and SS, for 64-bit user code.
    pub(super) const USER_SEGMENTS: u64 = 0x002b_0000_0000_0033;
}

/// A pointer further than this above the top of a stack is not taken to be into it.
const LARGEST_STACK: u64 = 64 << 20;

/// Shared by all [`Rules`].
pub(super) type Cache = CacheX86_64;

/// One file's `.eh_frame`. It takes addresses relative to the file, so every process can use it.
pub(super) struct Rules(UnwinderX86_64<Arc<[u8]>>);

impl Rules {
    pub(super) fn of(binary: &Binary) -> Option<Self> {
        let (eh_frame_svma, eh_frame) = binary.eh_frame().filter(|_| binary.is_64_bit())?;
        let (eh_frame_hdr_svma, eh_frame_hdr) = binary.eh_frame_hdr().unzip();
        let sections = ExplicitModuleSectionInfo {
            base_svma: binary.base_address(),
            text_svma: binary.text(),
            eh_frame_svma: Some(eh_frame_svma),
            eh_frame: Some(eh_frame),
            eh_frame_hdr_svma,
            eh_frame_hdr,
            ..Default::default()
        };
        let mut unwinder = UnwinderX86_64::new();
        unwinder.add_module(Module::new(String::new(), 0..u32::MAX.into(), 0, sections));
        Some(Self(unwinder))
    }
}

pub(super) struct Cursor<'a> {
    stack: &'a Stack,
    registers: UnwindRegsX86_64,
    /// It is at the next instruction to run, rather than at a return address.
    was_interrupted: bool,
    left_the_copy: bool,
}

impl<'a> Cursor<'a> {
    pub(super) fn new(stack: &'a Stack) -> Self {
        Self {
            stack,
            registers: UnwindRegsX86_64::new(stack.ip, stack.sp, stack.bp),
            was_interrupted: true,
            left_the_copy: false,
        }
    }

    /// An address within the instruction that the frame is at.
    pub(super) fn address(&self) -> u64 {
        (self.registers.ip()).wrapping_sub((!self.was_interrupted).into())
    }

    /// Whether the last step needed a part of the stack that was not copied.
    pub(super) fn left_the_copy(&self) -> bool {
        self.left_the_copy
    }

    /// Moves to the caller, by the rules of the file that is loaded at `base`, if there are any.
    pub(super) fn step(
        &mut self,
        rules: Option<&Rules>,
        base: u64,
        cache: &mut Cache,
    ) -> Option<()> {
        self.left_the_copy = false;
        if let Some(interrupted) = self.behind_signal() {
            // The handler may have a stack of its own, so this step can go either way.
            (self.registers, self.was_interrupted) = (interrupted, true);
            return Some(());
        }
        let before = self.registers.sp();
        let mut read = |address: u64| {
            let word = word(self.stack, address);
            self.left_the_copy |= word.is_none() && address.wrapping_sub(before) < LARGEST_STACK;
            word
        };
        match rules.filter(|_| self.stack.is_64_bit) {
            Some(Rules(unwinder)) => {
                let relative = self.registers.ip().wrapping_sub(base);
                let address = match self.was_interrupted {
                    true => FrameAddress::from_instruction_pointer(relative),
                    false => FrameAddress::from_return_address(relative)?,
                };
                let mut read = |address| read(address).ok_or(());
                let caller = unwinder.unwind_frame(address, &mut self.registers, cache, &mut read);
                self.registers.set_ip(caller.ok()??);
            }
            None => {
                let size = word_size(self.stack) as u64;
                let bp = self.registers.bp() & u64::MAX >> (64 - 8 * size);
                let saved_bp = read(bp)?;
                let ip = read(bp.checked_add(size)?)?;
                self.registers = UnwindRegsX86_64::new(ip, bp.checked_add(2 * size)?, saved_bp);
            }
        }
        self.was_interrupted = false;
        // A stack that does not unwind upwards is a loop.
        (self.registers.sp() > before).then_some(())
    }

    /// What a signal interrupted, if this frame is the trampoline that its handler returns to.
    ///
    /// The frame is known by its contents, since not every trampoline has a name or unwind rules.
    fn behind_signal(&self) -> Option<UnwindRegsX86_64> {
        let field = |offset| word(self.stack, self.registers.sp().checked_add(offset)?);
        let is_signal_frame = field(ucontext::SEGMENTS)? == ucontext::USER_SEGMENTS
            && ucontext::USUAL_FLAGS.contains(&field(ucontext::FLAGS)?)
            && field(ucontext::LINK)? == 0;
        is_signal_frame.then_some(UnwindRegsX86_64::new(
            field(ucontext::IP)?,
            field(ucontext::SP)?,
            field(ucontext::BP)?,
        ))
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
        let (mut cursor, mut cache) = (Cursor::new(&stack), Cache::new());
        let callers =
            std::iter::from_fn(|| cursor.step(None, 0, &mut cache).map(|()| cursor.address()));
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
        let (mut cursor, mut cache) = (Cursor::new(&stack), Cache::new());
        let step = || cursor.step(None, 0, &mut cache).map(|()| cursor.address());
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
            let mut cursor = Cursor::new(&stack);
            assert_eq!(cursor.step(None, 0, &mut Cache::new()), None);
            assert_eq!(cursor.left_the_copy(), is_cut);
        }
    }

    #[test]
    fn a_looping_stack_gives_each_frame_once() {
        assert_eq!(addresses(&[0x1008, 0x601, 0x1000, 0x701]), [0x600, 0x700]);
        assert_eq!(addresses(&[0x1000, 0x601]), [0x600]);
    }
}
