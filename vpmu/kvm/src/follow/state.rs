//! Where a followed vCPU is, between translated code, the interpreter, single steps and running by itself.
//!
//! ```text
//!                                       Translated
//!                                         ^    | a fault, an interrupt, a kick, or
//!                        64-bit user code |    | code that has no translation
//!              a ring is wanted,          |    |     the CPU must run
//!              or a hook is lifted        |    v     an instruction
//!    Native ------------------------> Interpreting ------------------> Stepping
//!      |    <------------------------    ^      ^                        |  |
//!      |       nothing is wanted         |      +------------------------+  |
//!      |       in this ring              |        #DB, a kick or a hook     |
//!      |                                 | KVM has finished it              |
//!      +---------------------------> FinishingIo <--------------------------+
//!        woken after an exit for I/O                   an exit for I/O
//! ```

use super::step::Step;
use super::translated::Displaced;

pub(crate) enum State {
    /// The guest runs by itself.
    Native {
        /// Its last exit was for I/O, which KVM finishes only at the next entry.
        is_in_io: bool,
    },
    /// It is between two instructions, and the follower decides how the next one runs.
    Interpreting,
    /// The CPU runs copies of its code, in the code cache.
    Translated(Box<Displaced>),
    /// The CPU runs this one instruction, or delivers an event before it.
    Stepping(Step),
    /// An instruction has exited for I/O. The next entry only lets KVM finish it.
    FinishingIo(Option<Step>),
}

impl Default for State {
    fn default() -> Self {
        Self::Native { is_in_io: false }
    }
}

impl State {
    pub(super) fn wake(&mut self) {
        match self {
            Self::Native { is_in_io: true } => *self = Self::FinishingIo(None),
            Self::Native { is_in_io: false } => *self = Self::Interpreting,
            _ => {}
        }
    }

    /// Takes note of a VM exit, and returns the step that it ends.
    #[inline]
    pub(super) fn exited(&mut self, is_io: bool) -> Option<Step> {
        if let Self::Native { is_in_io } = self {
            *is_in_io = is_io;
            return None;
        }
        let step = match std::mem::replace(self, Self::Interpreting) {
            Self::Stepping(step) => Some(step),
            Self::FinishingIo(step) => step,
            _ => None,
        };
        if is_io {
            *self = Self::FinishingIo(step);
            return None;
        }
        step
    }
}
