//! The entropy device (virtio 1.2, section 5.4).

use std::fs::File;
use std::io::{self, Read};

use tallyvm_virtio::{ActiveQueue, Device};
use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;

use crate::error::{Context, Result};
use crate::memory::Memory;

/// A driver must make do with less than it asked for.
const MOST_BYTES: usize = 4096;

pub(crate) struct Rng {
    source: File,
    memory: Memory,
    queue: Option<ActiveQueue>,
}

impl Rng {
    pub(crate) fn new(memory: Memory) -> Result<Self> {
        Ok(Self {
            source: File::open("/dev/urandom").context("open /dev/urandom")?,
            queue: None,
            memory,
        })
    }
}

impl Device for Rng {
    fn id(&self) -> u32 {
        VIRTIO_ID_RNG
    }

    fn features(&self) -> u64 {
        0
    }

    fn queue_count(&self) -> u16 {
        1
    }

    fn config(&self) -> &[u8] {
        &[]
    }

    fn activate(&mut self, _features: u64, mut queues: Vec<ActiveQueue>) -> io::Result<()> {
        self.queue = queues.pop();
        self.notify(0);
        Ok(())
    }

    fn notify(&mut self, _queue: u16) {
        let Some(queue) = &mut self.queue else { return };
        queue.serve(&self.memory, |chain| {
            let Ok(mut writer) = chain.writer(&self.memory) else {
                return Some(0);
            };
            let wanted = writer.available_bytes().min(MOST_BYTES);
            // What was written by then is good.
            let _ = io::copy(&mut (&self.source).take(wanted as u64), &mut writer);
            Some(writer.bytes_written())
        });
    }

    fn reset(&mut self) {
        self.queue = None;
    }
}
