//! Loops whose instructions and branches are known.

#![allow(unsafe_code)]

use std::arch::asm;
use std::hint::black_box;

/// `dec; jnz`.
pub(super) const INSTRUCTIONS_PER_TURN: u64 = 2;

/// The addresses of a loop's two instructions.
#[derive(Clone, Copy)]
pub(super) struct Loop {
    pub(super) dec: u64,
    pub(super) jnz: u64,
}

impl Loop {
    pub(super) fn contains(self, address: u64) -> bool {
        (self.dec..=self.jnz).contains(&address)
    }
}

#[inline(always)]
fn spin(turns: u64) -> Loop {
    let (dec, jnz);
    // SAFETY: it touches only its operands and the flags.
    unsafe {
        asm!(
            "lea {dec}, [rip + 2f]",
            "lea {jnz}, [rip + 3f]",
            ".p2align 4",
            "2: dec {turns}",
            "3: jnz 2b",
            turns = inout(reg) turns => _,
            dec = out(reg) dec,
            jnz = out(reg) jnz,
            options(nomem, nostack),
        );
    }
    Loop { dec, jnz }
}

/// Runs the loop so many times, which must not be zero.
#[inline(never)]
pub(super) fn light(turns: u64) -> Loop {
    spin(turns)
}

/// Runs another copy three times as often.
#[inline(never)]
fn heavy(turns: u64) -> Loop {
    spin(3 * turns)
}

/// One round of work, three quarters of it in the first loop and a quarter in the second.
#[inline(never)]
pub(super) fn split(round: u64) -> [Loop; 2] {
    let turns = light_turns(round);
    // This keeps the last call from becoming a jump, which would leave this frame out of stacks.
    black_box([heavy(turns), light(turns)])
}

/// Rounds differ in length, so that no sample period keeps step with them.
fn light_turns(round: u64) -> u64 {
    2_000_000 + round * 3_708_203 % 6_000_000
}

/// The instructions of the first so many rounds of [`split`], but for a few calls.
pub(super) fn split_instructions(rounds: u64) -> u64 {
    4 * INSTRUCTIONS_PER_TURN * (0..rounds).map(light_turns).sum::<u64>()
}
