//! A network card whose cable is a tap (virtio 1.2, section 5.1).

use std::fmt;
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::str::FromStr;
use std::sync::Arc;

use event_manager::{EventOps, EventSet, Events, MutEventSubscriber};
use nix::errno::Errno;
use serde::{Deserialize, Serialize};
use tallyvm_virtio::{ActiveQueue, Device, doorbell};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::{
    VIRTIO_NET_F_CSUM, VIRTIO_NET_F_HOST_TSO4, VIRTIO_NET_F_HOST_TSO6, VIRTIO_NET_F_MAC,
};
use vmm_sys_util::eventfd::EventFd;

use crate::error::{Context, Result, TapError};
use crate::memory::Memory;

/// `struct virtio_net_hdr_v1`, which the tap reads and writes too, but for its last field.
const HEADER: usize = 12;
const BUFFER_COUNT: usize = 10;
/// A segment that the host is to cut up, with its Ethernet and VLAN headers.
const LONGEST_PACKET: usize = HEADER + 18 + (64 << 10);

/// A unicast Ethernet address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mac([u8; 6]);

impl FromStr for Mac {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let byte = |digits: &str| {
            let is_pair = digits.len() == 2 && !digits.starts_with('+');
            u8::from_str_radix(digits, 16).ok().filter(|_| is_pair)
        };
        let bytes: Option<Vec<u8>> = text.split([':', '-']).map(byte).collect();
        match bytes.and_then(|bytes| <[u8; 6]>::try_from(bytes).ok()) {
            None => Err("a MAC address is written as in 02:00:00:12:34:56"),
            Some(bytes) if bytes[0] & 1 != 0 || bytes == [0; 6] => {
                Err("that is no one card's address; start it with 02")
            }
            Some(bytes) => Ok(Self(bytes)),
        }
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}

impl Mac {
    /// A local address, which stays the same for one tap of one host.
    fn of(tap: &str) -> Self {
        let mut hasher = DefaultHasher::new();
        let host =
            ["/etc/machine-id", "/proc/sys/kernel/hostname"].map(|path| std::fs::read(path).ok());
        (host, tap).hash(&mut hasher);
        let [a, b, c, d, e, ..] = hasher.finish().to_le_bytes();
        Self([2, a, b, c, d, e])
    }
}

/// A tap of the host's, attached.
#[derive(Clone)]
pub struct Tap {
    pub(crate) name: String,
    pub(crate) mac: Mac,
    pub(crate) file: Arc<File>,
}

impl Tap {
    /// `mac` is the guest's address.
    pub fn open(name: &str, mac: Option<Mac>) -> Result<Self> {
        let unusable = |why| TapError::Unusable(name.into(), why);
        // Root would otherwise get a new one, for a name that is only mistyped.
        if name.len() >= libc::IFNAMSIZ || nix::net::if_::if_nametoindex(name).is_err() {
            return Err(unusable("there is no such interface").into());
        }
        let file = attach(name).map_err(|error| match error.raw_os_error() {
            Some(libc::EBUSY) => TapError::InUse(name.into()),
            Some(libc::EPERM) => unusable("it belongs to another user"),
            Some(libc::EINVAL) => unusable("it is not a tap with one queue"),
            _ => TapError::Host(name.into(), error),
        })?;
        Ok(Self {
            name: name.into(),
            mac: mac.unwrap_or_else(|| Mac::of(name)),
            file: file.into(),
        })
    }
}

#[allow(unsafe_code)]
fn attach(name: &str) -> io::Result<File> {
    let mut options = File::options();
    options
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK);
    let file = options.open("/dev/net/tun")?;
    let mut request = [0; size_of::<libc::ifreq>()];
    let flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as u16;
    request[..name.len()].copy_from_slice(name.as_bytes());
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&flags.to_ne_bytes());
    let (fd, header) = (file.as_raw_fd(), HEADER as libc::c_int);
    // SAFETY: the first request takes a struct ifreq, the second an int, and the last no pointer.
    unsafe {
        Errno::result(libc::ioctl(fd, libc::TUNSETIFF, request.as_mut_ptr()))?;
        Errno::result(libc::ioctl(fd, libc::TUNSETVNETHDRSZ, &header))?;
        // The guest takes only finished packets, whatever the tap's last user did.
        Errno::result(libc::ioctl(fd, libc::TUNSETOFFLOAD, 0))?;
    }
    Ok(file)
}

pub(crate) struct Net {
    pub(crate) tap: Tap,
    memory: Memory,
    doorbells: [EventFd; 2],
    /// The guest's for receiving, then for sending.
    queues: Option<[ActiveQueue; 2]>,
    packet: Vec<u8>,
}

impl Net {
    pub(crate) fn new(tap: Tap, memory: Memory) -> Result<Self> {
        Ok(Self {
            doorbells: [
                doorbell().context("create a doorbell")?,
                doorbell().context("create a doorbell")?,
            ],
            queues: None,
            packet: vec![0; LONGEST_PACKET],
            tap,
            memory,
        })
    }

    /// A packet that is malformed or does not fit is dropped, as on a cable.
    pub(crate) fn pump(&mut self) {
        let (Some([receive, transmit]), memory, packet) =
            (&mut self.queues, &self.memory, &mut self.packet)
        else {
            return;
        };
        let mut tap = &*self.tap.file;
        transmit.serve(memory, |chain| {
            if let Ok(mut reader) = chain.reader(memory)
                && let Some(packet) = packet.get_mut(..reader.available_bytes())
                && reader.read_exact(packet).is_ok()
            {
                let _ = tap.write(packet);
            }
            Some(0)
        });
        receive.serve(memory, |chain| {
            let length = tap.read(packet).ok()?;
            packet[BUFFER_COUNT..HEADER].copy_from_slice(&1u16.to_le_bytes());
            let mut writer = chain.writer(memory).ok();
            let is_written = writer
                .as_mut()
                .is_some_and(|writer| writer.write_all(&packet[..length]).is_ok());
            Some(if is_written { length } else { 0 })
        });
    }
}

impl Device for Net {
    fn id(&self) -> u32 {
        VIRTIO_ID_NET
    }

    fn features(&self) -> u64 {
        let bits = [
            VIRTIO_NET_F_MAC,
            VIRTIO_NET_F_CSUM,
            VIRTIO_NET_F_HOST_TSO4,
            VIRTIO_NET_F_HOST_TSO6,
        ];
        bits.into_iter().map(|bit| 1 << bit).sum()
    }

    fn queue_count(&self) -> u16 {
        2
    }

    fn config(&self) -> &[u8] {
        &self.tap.mac.0
    }

    fn activate(&mut self, _features: u64, queues: Vec<ActiveQueue>) -> io::Result<()> {
        self.queues = queues.try_into().ok();
        self.notify(0);
        Ok(())
    }

    fn doorbell(&self, queue: u16) -> Option<&EventFd> {
        self.doorbells.get(usize::from(queue))
    }

    fn reset(&mut self) {
        self.queues = None;
    }
}

impl MutEventSubscriber for Net {
    fn init(&mut self, ops: &mut EventOps) {
        // Edges are enough: when the queues are what holds us up, the guest rings. And an eventfd
        // has an edge for each write, so it need not be read.
        let changes = EventSet::IN | EventSet::EDGE_TRIGGERED;
        let doorbells = self.doorbells.iter().map(AsRawFd::as_raw_fd);
        for fd in doorbells.chain([self.tap.file.as_raw_fd()]) {
            ops.add(Events::new_raw(fd, changes))
                .expect("a new epoll instance takes a tap and an eventfd");
        }
    }

    fn process(&mut self, _events: Events, _ops: &mut EventOps) {
        self.pump();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_people_write_them() {
        let read = |text: &str| text.parse::<Mac>().map(|mac| mac.to_string());
        assert_eq!(read("52-54-00-AB-cd-01").unwrap(), "52:54:00:ab:cd:01");
        for bad in [
            "",
            "02:00:00:00:00",
            "02:00:00:00:00:+1",
            "01:00:5e:00:00:01",
            "00:00:00:00:00:00",
        ] {
            assert!(read(bad).is_err(), "{bad}");
        }
        assert_eq!(read(&Mac::of("tap0").to_string()).unwrap()[..3], *"02:");
        assert_ne!(Mac::of("tap0"), Mac::of("tap1"));
    }
}
