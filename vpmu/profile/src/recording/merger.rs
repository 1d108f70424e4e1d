//! Copies one recording into another.

use std::io::Write;

use super::wire::{Frame, Position, Record, Site, Timed};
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
        let renumbered = |timed: Timed, sources: &[SourceId], texts: &[u32], stacks: &[u32]| {
            let (site, text) = (timed.site, |text| texts[text as usize]);
            let site = Site {
                source: sources[site.source as usize].0,
                comm: text(site.comm),
                exit: site.exit.map(text),
                thread: site.thread.map(text),
                stack: stacks[site.stack as usize],
                ..site
            };
            Timed { site, ..timed }
        };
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
            Record::Lines(frame, positions) => {
                let text = |text| self.texts[text as usize];
                let positions = positions.into_iter().map(|position| Position {
                    function: position.function.map(text),
                    file: position.file.map(text),
                    ..position
                });
                into.numbered_lines(self.frames[frame as usize], positions.collect());
            }
            Record::Sample(sample) => {
                into.numbered_sample(renumbered(sample, &self.sources, &self.texts, &self.stacks))
            }
            Record::Wait(wait) => {
                into.numbered_wait(renumbered(wait, &self.sources, &self.texts, &self.stacks))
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
            Record::End | Record::Detail(_) => {}
        })?;
        Ok(notes)
    }

    /// Whether the stream's own writer has finished it.
    pub fn has_ended(&self) -> bool {
        self.decoder.has_ended()
    }
}
