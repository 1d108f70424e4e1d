//! Copies one recording into another.

use std::io::Write;

use super::wire::{Frame, Record, Site};
use super::{Decoder, Error, FrameId, ObjectId, SourceId, Writer};
use crate::inert;

/// Feeds a recording, in pieces of any size, into one [`Writer`] that may have others too.
#[derive(Default)]
pub struct Merger {
    decoder: Decoder,
    // The writer's numbers, by the stream's.
    sources: Vec<SourceId>,
    objects: Vec<ObjectId>,
    texts: Vec<u32>,
    frames: Vec<FrameId>,
    stacks: Vec<u32>,
}

impl Merger {
    /// Copies every record that `bytes` completes, and returns the notes among them, made inert.
    /// After an error the writer is sound, and has all that came before it.
    pub fn feed<W: Write>(
        &mut self,
        bytes: &[u8],
        into: &mut Writer<W>,
    ) -> Result<Vec<String>, Error> {
        let mut notes = Vec::new();
        self.decoder.feed(bytes, |record| match record {
            Record::Source(source) => self.sources.push(into.source(&source)),
            Record::Object(object) => self.objects.push(into.object(&object)),
            Record::Text(text) => self.texts.push(into.text(text)),
            Record::Frame(frame) => self.frames.push(into.numbered_frame(Frame {
                object: self.objects[frame.object as usize].0,
                name: frame.name.map(|name| self.texts[name as usize]),
                ..frame
            })),
            Record::Stack(frames) => {
                let frames: Vec<_> = frames
                    .iter()
                    .map(|&frame| self.frames[frame as usize])
                    .collect();
                self.stacks.push(into.stack(&frames));
            }
            Record::Sample(time, site) => {
                let site = Site {
                    source: self.sources[site.source as usize].0,
                    comm: self.texts[site.comm as usize],
                    exit: site.exit.map(|exit| self.texts[exit as usize]),
                    stack: self.stacks[site.stack as usize],
                    ..site
                };
                into.numbered_sample(time, site);
            }
            Record::Lost(lost) => {
                into.lost(self.sources[lost.source as usize], lost.count, lost.why)
            }
            Record::Note(note) => {
                into.note(note);
                notes.push(inert(note));
            }
            Record::Switches(source, vcpu, totals) => {
                into.switches(self.sources[source as usize], vcpu, totals)
            }
            Record::End => {}
        })?;
        Ok(notes)
    }

    /// Whether the stream's own writer has finished it.
    pub fn has_ended(&self) -> bool {
        self.decoder.has_ended()
    }
}
