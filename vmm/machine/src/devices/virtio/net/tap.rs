//! The host's end of a network card, and the card's address.

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::str::FromStr;
use std::sync::Arc;
use std::{fmt, io};

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use super::{HEADER, UserNet};
use crate::error::{Result, TapError};

/// A unicast Ethernet address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mac(pub(super) [u8; 6]);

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
    /// Its bytes, in the order of a frame's.
    pub fn octets(self) -> [u8; 6] {
        self.0
    }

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

/// What a card's packets go through.
#[derive(Clone)]
pub(crate) enum Link {
    Tap(Arc<File>),
    User(Arc<UserNet>),
}

/// The host's end of a network card: a tap, or a [`UserNet`].
#[derive(Clone)]
pub struct Tap {
    pub(crate) name: String,
    pub(crate) mac: Mac,
    pub(crate) link: Link,
}

impl Tap {
    /// The name of a card on a user-mode network. It is too long for an interface's.
    pub const USER: &str = "user-mode network";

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
            link: Link::Tap(file.into()),
        })
    }

    /// A card on a user-mode network. `mac` is the guest's address.
    pub fn user(network: UserNet, mac: Mac) -> Self {
        Self {
            name: Self::USER.into(),
            link: Link::User(network.into()),
            mac,
        }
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
