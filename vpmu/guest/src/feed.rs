//! Carries samples from a VMM to a profiler, over any byte stream.
//!
//! A message is its size as a little-endian `u32`, and that many bytes of postcard. A reader skips
//! one that it does not know.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Details, Findings, GuestSample, Mapping, Wait};

/// A process's mappings are sent once, into the slot that its PID selects.
const SLOTS: usize = 64;
const LARGEST_MESSAGE: usize = 8 << 20;

/// The former name of [`TimedSample`].
#[deprecated(note = "renamed to `TimedSample`")]
pub type Sighting = TimedSample;

/// A sample, and the overflows that it stands for.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TimedSample {
    /// Which vCPU it is of.
    pub vcpu: u16,
    /// Overflows up to this time were an earlier sample's, even if that had to be dropped.
    /// Times are nanoseconds of `CLOCK_MONOTONIC`.
    pub since: u64,
    /// The guest has not run between any later overflow and this time.
    pub until: u64,
    /// What the vCPU was running.
    pub snapshot: GuestSample,
}

/// What a feed delivers.
#[derive(Debug)]
pub enum Item {
    /// It precedes the samples that depend on it.
    Findings(Findings),
    /// Those of one vCPU come in order.
    Sighting(TimedSample),
}

/// An [`Item`] with all that is known of it, or something that no item can be.
#[derive(Debug)]
#[non_exhaustive]
pub enum Entry {
    /// As the item.
    Findings(Findings),
    /// As [`Item::Sighting`].
    Sample(TimedSample, Details),
    /// Those of one thread come in order.
    Wait(Wait),
}

#[derive(Serialize, Deserialize)]
enum Message {
    Findings(Findings),
    Mappings(u8, Option<Arc<[Mapping]>>),
    TimedSample(u8, TimedSample),
    /// Of the next sample.
    Details(Details),
    Wait(u8, Wait),
}

type Slots = [Option<Arc<[Mapping]>>; SLOTS];

/// The VMM's end.
pub struct Encoder(Slots);

impl Default for Encoder {
    fn default() -> Self {
        Self([const { None }; SLOTS])
    }
}

impl Encoder {
    /// Appends the item to `out`.
    pub fn encode(&mut self, item: Item, out: &mut Vec<u8>) {
        let entry = match item {
            Item::Findings(findings) => Entry::Findings(findings),
            Item::Sighting(sample) => Entry::Sample(sample, Details::default()),
        };
        self.encode_entry(entry, out);
    }

    /// The same for an entry.
    pub fn encode_entry(&mut self, entry: Entry, out: &mut Vec<u8>) {
        let message = match entry {
            Entry::Findings(findings) => Message::Findings(findings),
            Entry::Sample(sample, details) => {
                append(&Message::Details(details), out);
                Message::TimedSample(self.slot_for(&sample.snapshot, out), sample)
            }
            Entry::Wait(wait) => {
                let slot = (wait.place.as_ref()).map(|(sample, _)| self.slot_for(sample, out));
                Message::Wait(slot.unwrap_or_default(), wait)
            }
        };
        append(&message, out);
    }

    /// Sends the sample's mappings, unless their slot has them.
    fn slot_for(
        &mut self,
        GuestSample { task, mappings, .. }: &GuestSample,
        out: &mut Vec<u8>,
    ) -> u8 {
        let slot = task.as_ref().map_or(0, |task| task.pid as usize % SLOTS);
        let is_known = match (&self.0[slot], mappings) {
            (Some(sent), Some(now)) => Arc::ptr_eq(sent, now) || sent == now,
            (sent, now) => sent.is_none() && now.is_none(),
        };
        if !is_known {
            self.0[slot].clone_from(mappings);
            append(&Message::Mappings(slot as u8, mappings.clone()), out);
        }
        slot as u8
    }
}

pub(crate) fn append(message: &impl Serialize, out: &mut Vec<u8>) {
    let start = out.len();
    out.extend([0; 4]);
    postcard::to_io(message, &mut *out).expect("a vector takes any message");
    let size = (out.len() - start - 4) as u32;
    out[start..][..4].copy_from_slice(&size.to_le_bytes());
}

/// The stream is not a feed.
#[derive(Debug, thiserror::Error)]
#[error("the VM sent a message of {0} bytes, which is too large")]
pub struct TooLarge(usize);

/// The profiler's end.
pub struct Decoder {
    slots: Slots,
    details: Details,
    unread: Vec<u8>,
}

impl Default for Decoder {
    fn default() -> Self {
        Self {
            slots: [const { None }; SLOTS],
            details: Details::default(),
            unread: Vec::new(),
        }
    }
}

impl Decoder {
    /// Takes the stream's next bytes, and returns the items that they complete.
    pub fn decode(&mut self, bytes: &[u8]) -> Result<Vec<Item>, TooLarge> {
        let item = |entry| match entry {
            Entry::Findings(findings) => Some(Item::Findings(findings)),
            Entry::Sample(sample, _) => Some(Item::Sighting(sample)),
            Entry::Wait(_) => None,
        };
        Ok(self
            .decode_entries(bytes)?
            .into_iter()
            .filter_map(item)
            .collect())
    }

    /// The same with nothing left out.
    pub fn decode_entries(&mut self, bytes: &[u8]) -> Result<Vec<Entry>, TooLarge> {
        self.unread.extend_from_slice(bytes);
        let mut items = Vec::new();
        let mut rest = &self.unread[..];
        while let Some((size, after)) = rest.split_first_chunk() {
            let size = u32::from_le_bytes(*size) as usize;
            if size > LARGEST_MESSAGE {
                return Err(TooLarge(size));
            }
            let Some((body, after)) = after.split_at_checked(size) else {
                break;
            };
            rest = after;
            match postcard::from_bytes(body) {
                Ok(Message::Findings(findings)) => items.push(Entry::Findings(findings)),
                Ok(Message::Mappings(slot, list)) => self.slots[usize::from(slot) % SLOTS] = list,
                Ok(Message::TimedSample(slot, mut sighting)) => {
                    sighting.snapshot.mappings = self.slots[usize::from(slot) % SLOTS].clone();
                    items.push(Entry::Sample(sighting, std::mem::take(&mut self.details)));
                }
                Ok(Message::Details(details)) => self.details = details,
                Ok(Message::Wait(slot, mut wait)) => {
                    if let Some((sample, _)) = &mut wait.place {
                        sample.mappings = self.slots[usize::from(slot) % SLOTS].clone();
                    }
                    items.push(Entry::Wait(wait));
                }
                Err(_) => {}
            }
        }
        let read = self.unread.len() - rest.len();
        self.unread.drain(..read);
        Ok(items)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Task;
    use crate::testing::seeded;

    fn sighting(pid: u32, start: Option<u64>) -> TimedSample {
        let snapshot = GuestSample {
            task: Some(Task {
                pid,
                tid: pid,
                name: "x".into(),
            }),
            mappings: start.map(|start| [Mapping::anonymous(start..start + 1)].into()),
            ..Default::default()
        };
        TimedSample {
            snapshot,
            ..Default::default()
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn each_snapshot_gets_its_own_mappings(
            sent in prop::collection::vec((0..3u32, prop::option::of(0..3u64)), 0..20),
            piece in 1..100usize,
        ) {
            // All in one slot, and after a message from the future.
            let sent: Vec<_> = sent.iter().map(|&(pid, start)| sighting(pid * 64, start)).collect();
            let (mut encoder, mut bytes) = (Encoder::default(), vec![1, 0, 0, 0, 99]);
            for sighting in &sent {
                encoder.encode(Item::Sighting(sighting.clone()), &mut bytes);
            }
            let mut decoder = Decoder::default();
            let items: Vec<_> = bytes.chunks(piece).flat_map(|piece| decoder.decode(piece).unwrap()).collect();
            prop_assert_eq!(items.len(), sent.len());
            for (item, sent) in items.iter().zip(sent) {
                let Item::Sighting(got) = item else { panic!("{item:?}") };
                prop_assert_eq!(&got.snapshot.task, &sent.snapshot.task);
                prop_assert_eq!(&got.snapshot.mappings, &sent.snapshot.mappings);
            }
        }
    }

    #[test]
    fn a_huge_message_is_refused_at_once() {
        assert!(Decoder::default().decode(&[0xff; 4]).is_err());
    }
}
