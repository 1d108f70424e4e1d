//! Encodes a feed's entries, each after what a profiler must know to read it.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;

use vpmu_guest::feed::{Encoder, Entry};
use vpmu_guest::{Findings, Inspector};
use vpmu_kvm::VmPmu;
use vpmu_lease::Introspect;

/// A larger batch goes in pieces.
const BATCH_BYTES: usize = 64 << 10;

pub(super) struct Outbox<'a> {
    inspector: &'a Inspector,
    pmu: &'a VmPmu,
    profiler: &'a UnixStream,
    encoder: Encoder,
    bytes: Vec<u8>,
    has_sent_findings: bool,
    told_of: Introspect,
}

impl<'a> Outbox<'a> {
    pub(super) fn new(inspector: &'a Inspector, pmu: &'a VmPmu, profiler: &'a UnixStream) -> Self {
        Self {
            encoder: Encoder::default(),
            bytes: Vec::new(),
            has_sent_findings: false,
            told_of: Introspect::Full,
            inspector,
            pmu,
            profiler,
        }
    }

    pub(super) fn add(&mut self, entry: Entry) -> io::Result<()> {
        let depth = self.pmu.introspect();
        if depth < self.told_of {
            let hidden = match depth {
                Introspect::None => "stacks",
                _ => "processes",
            };
            self.note(format!(
                "its {hidden} are hidden, since its tenant's quota has introspect = {depth}"
            ));
            self.told_of = depth;
        }
        if !self.has_sent_findings
            && let Some(findings) = self.inspector.findings()
        {
            self.encode(Entry::Findings(findings.clone()));
            self.has_sent_findings = true;
        }
        self.encode(entry);
        match self.bytes.len() {
            BATCH_BYTES.. => self.flush(),
            _ => Ok(()),
        }
    }

    /// Tells the profiler's user what the recording lacks.
    pub(super) fn note(&mut self, lack: String) {
        let lacks = vec![lack];
        self.encode(Entry::Findings(Findings { linux: None, lacks }));
    }

    fn encode(&mut self, entry: Entry) {
        self.encoder.encode_entry(entry, &mut self.bytes);
    }

    pub(super) fn flush(&mut self) -> io::Result<()> {
        let written = self.profiler.write_all(&self.bytes);
        self.bytes.clear();
        written
    }
}
