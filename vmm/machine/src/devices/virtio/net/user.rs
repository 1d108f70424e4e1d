//! A user-mode network: another process, such as passt, takes the guest's frames from a socket.

use std::io::{self, ErrorKind, Read, Write};
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Once};
use std::time::Instant;

use event_manager::EventSet;
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use super::filter::{self, Refusal};
use super::openings::Openings;
use super::{Cable, HEADER, LONGEST_PACKET};

/// Each frame follows its length, as a big-endian `u32`.
const PREFIX: usize = 4;
const ETHERNET_HEADER: usize = 14;

/// A socket to passt, which must have been given these addresses.
pub struct UserNet {
    socket: UnixStream,
    loopback_ports: Vec<u16>,
}

impl UserNet {
    /// The guest's address, in a /24.
    pub const GUEST: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);
    /// Its router and name server, which also stands for the host's loopback address.
    pub const GATEWAY: Ipv4Addr = filter::GATEWAY;
    /// Linux writes up to 32 KiB to a Unix socket whole. Debian 12's passt loses its place in the
    /// stream when a frame comes in pieces.
    pub const MTU: u16 = 16 << 10;

    /// Of the host's loopback services, the guest can reach only those on `loopback_ports`.
    pub fn new(socket: UnixStream, loopback_ports: Vec<u16>) -> Self {
        Self {
            socket,
            loopback_ports,
        }
    }
}

pub(super) struct Stream {
    network: Arc<UserNet>,
    /// What the socket had no room for, of the last frame.
    unsent: Vec<u8>,
    /// As much of the next frame as has come, with its prefix.
    arrived: Vec<u8>,
    openings: Openings,
    /// For the next of those.
    timer: TimerFd,
    is_down: bool,
    has_refused: Once,
}

impl Stream {
    pub(super) fn new(network: Arc<UserNet>) -> io::Result<Self> {
        network.socket.set_nonblocking(true)?;
        Ok(Self {
            network,
            unsent: Vec::new(),
            arrived: Vec::new(),
            openings: Openings::default(),
            timer: TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?,
            is_down: false,
            has_refused: Once::new(),
        })
    }

    /// How much a read or a write has moved.
    fn moved(&mut self, outcome: io::Result<usize>) -> usize {
        match outcome {
            Ok(count @ 1..) => count,
            Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
            _ => {
                self.go_down();
                0
            }
        }
    }

    /// A SYN that is due again. Without one, it sets the timer for the next.
    fn repeated_syn(&mut self) -> Option<Vec<u8>> {
        let (due, now) = (self.openings.next_due()?, Instant::now());
        if due > now {
            let expiration = Expiration::OneShot((due - now).into());
            // At worst, a SYN is repeated only with the next frame.
            let _ = self.timer.set(expiration, TimerSetTimeFlags::empty());
        }
        self.openings.take_due(now)
    }

    fn go_down(&mut self) {
        if !std::mem::replace(&mut self.is_down, true) {
            log::warn!(
                "the guest's network is down, since passt has ended or failed; restart the VM"
            );
        }
    }
}

impl Cable for Stream {
    fn has_room(&mut self) -> bool {
        if !self.unsent.is_empty() {
            let sent = self.moved((&self.network.socket).write(&self.unsent));
            self.unsent.drain(..sent);
        }
        self.unsent.is_empty() || self.is_down
    }

    fn send(&mut self, packet: &mut [u8]) -> bool {
        let (length, framed) = (packet.len() - HEADER, &mut packet[HEADER - PREFIX..]);
        if self.is_down || length > ETHERNET_HEADER + usize::from(UserNet::MTU) {
            return false;
        }
        match filter::check(&framed[PREFIX..], &self.network.loopback_ports) {
            Ok(()) => {}
            Err(Refusal::Loopback(port)) => {
                self.has_refused.call_once(|| {
                    log::warn!(
                        "the guest may not reach the host's port {port}; to allow that, add \
                         `,loopback={port}` to --net user"
                    )
                });
                return false;
            }
            Err(Refusal::Other) => return false,
        }
        self.openings.note_answer(&framed[PREFIX..]);
        framed[..PREFIX].copy_from_slice(&(length as u32).to_be_bytes());
        let sent = self.moved((&self.network.socket).write(framed));
        self.unsent.extend(&framed[sent..]);
        true
    }

    fn receive(&mut self, packet: &mut [u8]) -> Option<usize> {
        while !self.is_down {
            let prefix = self.arrived.first_chunk().copied();
            let length = prefix.map_or(0, u32::from_be_bytes) as usize;
            if HEADER + length > LONGEST_PACKET {
                self.go_down();
            } else if self.arrived.len() == PREFIX + length {
                self.openings.note_arrival(&self.arrived[PREFIX..]);
                let size = fill(packet, &self.arrived[PREFIX..]);
                self.arrived.clear();
                return Some(size);
            } else {
                let missing = &mut packet[..PREFIX + length - self.arrived.len()];
                match self.moved((&self.network.socket).read(missing)) {
                    0 => break,
                    count => self.arrived.extend(&missing[..count]),
                }
            }
        }
        self.repeated_syn().map(|frame| fill(packet, &frame))
    }

    fn wakes_on(&self) -> Vec<(RawFd, EventSet)> {
        let changes = EventSet::IN | EventSet::OUT;
        vec![
            (self.network.socket.as_raw_fd(), changes),
            (self.timer.as_fd().as_raw_fd(), EventSet::IN),
        ]
    }
}

/// Makes a packet of a frame, and gives its size.
fn fill(packet: &mut [u8], frame: &[u8]) -> usize {
    packet[..HEADER].fill(0);
    packet[HEADER..][..frame.len()].copy_from_slice(frame);
    HEADER + frame.len()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair() -> (Stream, UnixStream) {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let network = UserNet::new(ours, Vec::new());
        (Stream::new(network.into()).unwrap(), theirs)
    }

    #[test]
    fn frames_arrive_whole_however_they_are_cut() {
        let ((mut stream, mut passt), mut packet) = (pair(), vec![0; LONGEST_PACKET]);
        let mut frames = Vec::new();
        for byte in b"\0\0\0\x02hi\0\0\0\0\0\0\0\x03you" {
            passt.write_all(&[*byte]).unwrap();
            let length = stream.receive(&mut packet);
            frames.extend(length.map(|length| packet[HEADER..length].to_vec()));
        }
        assert_eq!(frames, [&b"hi"[..], b"", b"you"]);
        passt.write_all(&[0xff; 8]).unwrap();
        assert!(stream.receive(&mut packet).is_none() && stream.is_down);
    }

    #[test]
    fn a_full_socket_holds_the_guest_back_and_loses_nothing() {
        let (mut stream, mut passt) = pair();
        let mut arp = vec![0; HEADER + 9000];
        arp[HEADER + 12..][..2].copy_from_slice(&[8, 6]);
        let mut sent = 0;
        while stream.has_room() {
            assert!(stream.send(&mut arp));
            sent += 1;
        }
        let mut frame = [0; PREFIX + 9000];
        for _ in 0..sent {
            stream.has_room();
            passt.read_exact(&mut frame).unwrap();
            assert_eq!(frame, arp[HEADER - PREFIX..]);
        }
        assert!(stream.has_room());
    }
}
