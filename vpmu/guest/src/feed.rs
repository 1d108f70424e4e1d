//! Carries samples from a VMM to a profiler, over any byte stream.
//!
//! A message is its size as a little-endian `u32`, and that many bytes of postcard. A reader skips
//! one that it does not know.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Findings, GuestSample, Mapping};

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

#[derive(Serialize, Deserialize)]
enum Message {
    Findings(Findings),
    Mappings(u8, Option<Arc<[Mapping]>>),
    TimedSample(u8, TimedSample),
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
        let sighting = match item {
            Item::Findings(findings) => return append(&Message::Findings(findings), out),
            Item::Sighting(sighting) => sighting,
        };
        let GuestSample { task, mappings, .. } = &sighting.snapshot;
        let slot = task.as_ref().map_or(0, |task| task.pid as usize % SLOTS);
        let is_known = match (&self.0[slot], mappings) {
            (Some(sent), Some(now)) => Arc::ptr_eq(sent, now) || sent == now,
            (sent, now) => sent.is_none() && now.is_none(),
        };
        if !is_known {
            self.0[slot].clone_from(mappings);
            append(&Message::Mappings(slot as u8, mappings.clone()), out);
        }
        append(&Message::TimedSample(slot as u8, sighting), out);
    }
}

fn append(message: &Message, out: &mut Vec<u8>) {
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
    unread: Vec<u8>,
}

impl Default for Decoder {
    fn default() -> Self {
        Self {
            slots: [const { None }; SLOTS],
            unread: Vec::new(),
        }
    }
}

impl Decoder {
    /// Takes the stream's next bytes, and returns the items that they complete.
    pub fn decode(&mut self, bytes: &[u8]) -> Result<Vec<Item>, TooLarge> {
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
                Ok(Message::Findings(findings)) => items.push(Item::Findings(findings)),
                Ok(Message::Mappings(slot, list)) => self.slots[usize::from(slot) % SLOTS] = list,
                Ok(Message::TimedSample(slot, mut sighting)) => {
                    sighting.snapshot.mappings = self.slots[usize::from(slot) % SLOTS].clone();
                    items.push(Item::Sighting(sighting));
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
