//! What all subjects of a recording share: the file, the notes, and the host's own code.

use std::collections::HashSet;

use vpmu_profile::recording::FrameId;
use vpmu_profile::{Layer, inert};

use super::Out;
use super::frames::{Framer, Owner};
use super::host_kernel::HostKernel;
use super::processes::{HostCode, Processes};
use super::sampler::Overflow;
use super::unwind::Cursor;

pub(super) struct Scribe {
    pub(super) out: Out,
    pub(super) framer: Framer,
    pub(super) processes: Processes,
    kernel: Option<HostKernel>,
    told: HashSet<String>,
    on_note: Box<dyn FnMut(&str)>,
}

impl Scribe {
    pub(super) fn new(out: Out, framer: Framer, on_note: Box<dyn FnMut(&str)>) -> Self {
        Self {
            processes: Processes::default(),
            kernel: None,
            told: HashSet::new(),
            out,
            framer,
            on_note,
        }
    }

    pub(super) fn note(&mut self, text: String) {
        // A guest must not flood the terminal, nor the recording.
        const MOST_NOTES: usize = 256;
        if self.told.len() < MOST_NOTES && !self.told.contains(&text) {
            (self.on_note)(&inert(&text));
            self.out.note(&text);
            self.told.insert(text);
        }
    }

    pub(super) fn read_host_kernel(&mut self) {
        if self.kernel.is_some() {
            return;
        }
        let kernel = HostKernel::read();
        if kernel.is_none() {
            self.note(
                "the host hides its kernel's addresses, so its functions have no names; \
                 run this as root, or run `sudo sysctl kernel.kptr_restrict=0`"
                    .into(),
            );
        }
        self.kernel = Some(kernel.unwrap_or_default());
    }

    /// Innermost first.
    pub(super) fn host_frames(&mut self, overflow: &Overflow) -> Vec<FrameId> {
        let mut frames = Vec::new();
        if let Some(kernel) = &mut self.kernel {
            kernel.add_frames(&mut self.out, &overflow.kernel, &mut frames);
        }
        if let Some((stack, registers)) = overflow.user.as_deref() {
            let space = self.processes.get(overflow.pid).space(overflow.pid);
            let owner = Owner {
                layer: Layer::HostUser,
                space: Some(&space),
                code: &HostCode(overflow.pid),
            };
            let cursor = Cursor::new(stack, Some(registers));
            self.framer
                .add_frames(&mut self.out, &owner, cursor, &mut frames);
        }
        frames
    }
}
