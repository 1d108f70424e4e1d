//! Repeats the SYN of a connection to the guest until the guest answers it.
//!
//! A server whose backlog is full drops a SYN, and counts on another. Debian 12's passt sends none,
//! and resets its client after ten seconds.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::filter::{ACK, IPV4, SYN, TCP};

const BETWEEN_TRIES: Duration = Duration::from_millis(250);
const MOST_TRIES: u8 = 40;
/// Further connections get only passt's own SYN.
const MOST_OPENINGS: usize = 1024;

/// The client's address and port, then the guest's port.
type Key = ([u8; 4], [u8; 2], [u8; 2]);

struct Opening {
    key: Key,
    frame: Vec<u8>,
    tries: u8,
    due: Instant,
}

/// The connections that the guest has yet to answer, by when they are due.
#[derive(Default)]
pub(super) struct Openings(VecDeque<Opening>);

/// A TCP segment's connection and flags.
fn parse(frame: &[u8], is_for_the_guest: bool) -> Option<(Key, u8)> {
    let (ethernet, packet) = frame.split_first_chunk::<14>()?;
    let header: &[u8; 20] = packet.first_chunk()?;
    if !ethernet.ends_with(&IPV4) || header[9] != TCP {
        return None;
    }
    let segment: &[u8; 14] = (packet.get(4 * usize::from(header[0] & 15)..)?).first_chunk()?;
    let (client, guest) = if is_for_the_guest { (0, 1) } else { (1, 0) };
    let (addresses, ports) = (header[12..].as_chunks().0, segment.as_chunks().0);
    Some((
        (addresses[client], ports[client], ports[guest]),
        segment[13],
    ))
}

impl Openings {
    pub(super) fn note_arrival(&mut self, frame: &[u8]) {
        let Some((key, flags)) = parse(frame, true) else {
            return;
        };
        // Anything else of this connection is its reset.
        self.0.retain(|opening| opening.key != key);
        if flags & (SYN | ACK) == SYN && self.0.len() < MOST_OPENINGS {
            self.0.push_back(Opening {
                key,
                frame: frame.into(),
                tries: 1,
                due: Instant::now() + BETWEEN_TRIES,
            });
        }
    }

    pub(super) fn note_answer(&mut self, frame: &[u8]) {
        if let Some((key, _)) = parse(frame, false) {
            self.0.retain(|opening| opening.key != key);
        }
    }

    pub(super) fn next_due(&self) -> Option<Instant> {
        self.0.front().map(|opening| opening.due)
    }

    /// A frame that is to be sent again by `now`.
    pub(super) fn take_due(&mut self, now: Instant) -> Option<Vec<u8>> {
        let mut opening = self.0.pop_front_if(|opening| opening.due <= now)?;
        let frame = opening.frame.clone();
        (opening.tries, opening.due) = (opening.tries + 1, now + BETWEEN_TRIES);
        self.0
            .extend((opening.tries < MOST_TRIES).then_some(opening));
        Some(frame)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Addresses and ports are both made of the given bytes.
    fn frame(from: u8, to: u8, flags: u8) -> Vec<u8> {
        let mut frame = vec![0; 54];
        frame[12..15].copy_from_slice(&[8, 0, 0x45]);
        (frame[29], frame[33], frame[35], frame[37]) = (from, to, from, to);
        (frame[23], frame[47]) = (TCP, flags);
        frame
    }

    #[test]
    fn only_an_unanswered_syn_is_repeated_and_not_for_ever() {
        const RESET: u8 = 1 << 2;
        let mut openings = Openings::default();
        for (client, flags) in [(1, SYN), (2, SYN), (3, SYN), (3, RESET), (4, SYN | ACK)] {
            openings.note_arrival(&frame(client, 80, flags));
        }
        openings.note_answer(&frame(80, 1, SYN | ACK));
        (0..48).for_each(|length| openings.note_answer(&frame(80, 2, ACK)[..length]));
        let first = openings.next_due().unwrap();
        assert_eq!(openings.take_due(first - Duration::from_nanos(1)), None);
        let repeats = std::iter::from_fn(|| openings.take_due(openings.next_due()?));
        assert_eq!(Vec::from_iter(repeats), vec![frame(2, 80, SYN); 39]);
    }
}
