//! The values of `--disk` and `--net`.

use std::ffi::{OsStr, OsString};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::str::FromStr;

use tallyvm_machine::{DiskAccess, DiskFormat, DiskOptions, Mac, Tap};

const FORMATS: [(&str, DiskFormat); 2] = [
    (",format=raw", DiskFormat::Raw),
    (",format=qcow2", DiskFormat::Qcow2),
];
const ACCESSES: [(&str, DiskAccess); 3] = [
    (",rw", DiskAccess::Writable),
    (",ro", DiskAccess::ReadOnly),
    (",ephemeral", DiskAccess::Ephemeral),
];
const ANY_BACKING: [(&str, ()); 1] = [(",backing=anywhere", ())];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct DiskOption {
    pub(super) path: PathBuf,
    pub(super) options: DiskOptions,
}

impl DiskOption {
    /// The value that means the same in any folder. It spells every option out, so that no part
    /// of the name is taken for one.
    pub(super) fn spelled_out(&self) -> std::io::Result<OsString> {
        fn word<T: PartialEq>(table: &[(&'static str, T)], value: T) -> &'static str {
            let entry = table.iter().find(|(_, known)| *known == value);
            entry.map_or("", |(word, _)| word)
        }
        let mut text = OsString::from(self.path.canonicalize()?);
        text.push(word(&ACCESSES, self.options.access));
        text.push(word(&FORMATS, self.options.format.unwrap_or_default()));
        text.extend(
            self.options
                .allows_any_backing
                .then_some(OsStr::new(ANY_BACKING[0].0)),
        );
        Ok(text)
    }
}

/// Takes one of the table's words off the end of `text`, unless `slot` has had one.
fn strip<T: Copy>(text: &mut &[u8], table: &[(&str, T)], slot: &mut Option<T>) -> bool {
    let found = table
        .iter()
        .filter(|_| slot.is_none())
        .find_map(|&(word, value)| {
            let (rest, end) = text.split_at(text.len().saturating_sub(word.len()));
            end.eq_ignore_ascii_case(word.as_bytes())
                .then_some((rest, value))
        });
    found
        .map(|(rest, value)| (*text, *slot) = (rest, Some(value)))
        .is_some()
}

impl From<OsString> for DiskOption {
    fn from(text: OsString) -> Self {
        let (mut path, mut options) = (text.as_bytes(), DiskOptions::default());
        let (mut access, mut any_backing) = (None, None);
        while strip(&mut path, &FORMATS, &mut options.format)
            || strip(&mut path, &ACCESSES, &mut access)
            || strip(&mut path, &ANY_BACKING, &mut any_backing)
        {}
        options.access = access.unwrap_or_default();
        options.allows_any_backing = any_backing.is_some();
        let path = OsStr::from_bytes(path).into();
        Self { path, options }
    }
}

/// A TCP port of the host's that leads to one of the guest's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Published {
    pub(super) host: SocketAddrV4,
    pub(super) guest: u16,
}

fn port(text: &str) -> Result<u16, &'static str> {
    let port = text.trim().parse().ok().filter(|&port| port != 0);
    port.ok_or("a port is a number from 1 to 65535")
}

impl FromStr for Published {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const SYNTAX: &str = "write it as publish=HOSTPORT:GUESTPORT, or with an IPv4 address as publish=0.0.0.0:8080:80";
        let (address, host, guest) = match Vec::from_iter(text.split(':'))[..] {
            [host, guest] => (Ipv4Addr::LOCALHOST, host, guest),
            [address, host, guest] => (address.trim().parse().or(Err(SYNTAX))?, host, guest),
            _ => return Err(SYNTAX),
        };
        Ok(Self {
            host: SocketAddrV4::new(address, port(host)?),
            guest: port(guest)?,
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct NetOption {
    /// [`Tap::USER`] for a user-mode network.
    pub(super) tap: String,
    pub(super) mac: Option<Mac>,
    pub(super) published: Vec<Published>,
    /// The host's loopback ports that the guest may reach.
    pub(super) loopback: Vec<u16>,
}

impl NetOption {
    pub(super) fn is_user(&self) -> bool {
        self.tap == Tap::USER
    }
}

impl FromStr for NetOption {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const SYNTAX: &str = "write it as user[,publish=[ADDRESS:]HOSTPORT:GUESTPORT][,loopback=PORT] \
            or tap=NAME, perhaps with ,mac=MAC";
        let mut net = Self::default();
        for option in text.split(',').filter(|option| !option.trim().is_empty()) {
            let (key, value) = option.split_once('=').unwrap_or((option, ""));
            match (&*key.trim().to_ascii_lowercase(), value.trim()) {
                ("user", "") if net.tap.is_empty() => net.tap = Tap::USER.into(),
                ("tap", name) if net.tap.is_empty() && !name.is_empty() => net.tap = name.into(),
                ("mac", address) if net.mac.is_none() => net.mac = Some(address.parse()?),
                ("publish", ports) => {
                    let new: Published = ports.parse()?;
                    if (net.published.iter()).any(|old| old.host.port() == new.host.port()) {
                        return Err("a port of the host's can be published only once");
                    }
                    net.published.push(new);
                }
                ("loopback", number) => net.loopback.push(port(number)?),
                _ => return Err(SYNTAX),
            }
        }
        let has_ports = !net.published.is_empty() || !net.loopback.is_empty();
        match net.tap.is_empty() || has_ports && !net.is_user() {
            true => Err(SYNTAX),
            false => Ok(net),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disks_name_may_have_commas() {
        use {DiskAccess::*, DiskFormat::*};
        for (text, path, access, format) in [
            ("a,b.img,RO", "a,b.img", ReadOnly, None),
            ("a,ro,rw", "a,ro", Writable, None),
            ("ro", "ro", Writable, None),
            ("a,Format=Raw,ro", "a", ReadOnly, Some(Raw)),
            (
                "a,format=raw,rw,format=raw",
                "a,format=raw",
                Writable,
                Some(Raw),
            ),
            (
                "a,ephemeral,backing=anywhere,format=QCOW2",
                "a",
                Ephemeral,
                Some(Qcow2),
            ),
        ] {
            let disk = DiskOption::from(OsString::from(text));
            let DiskOptions {
                access: a,
                format: f,
                allows_any_backing,
                ..
            } = disk.options;
            assert_eq!((disk.path, a, f), (path.into(), access, format));
            assert_eq!(allows_any_backing, text.contains("anywhere"));
        }
    }

    #[test]
    fn a_network_needs_one_tap() {
        let net: NetOption = "MAC=02:00:00:00:00:01, tap = Tap0,".parse().unwrap();
        assert_eq!((&*net.tap, net.mac.is_some()), ("Tap0", true));
        for bad in [
            "",
            "tap0",
            "tap=",
            "tap=a,tap=b",
            "tap=a,mac=1",
            "tap=a,mtu=9",
            "mac=02:00:00:00:00:01",
            "tap=a,user",
            "tap=a,publish=1:2",
            "user,publish=80",
            "user,publish=0:80",
            "user,publish=[::1]:80:80",
            "user,publish=80:80,publish=80:81",
            "user,loopback=65536",
        ] {
            assert!(bad.parse::<NetOption>().is_err(), "{bad}");
        }
    }

    #[test]
    fn a_port_is_published_on_loopback_unless_an_address_is_given() {
        let net: NetOption = "User,publish=8080:80, publish=0.0.0.0:2222:22"
            .parse()
            .unwrap();
        let ports = net
            .published
            .iter()
            .map(|it| format!("{} {}", it.host, it.guest));
        assert_eq!(
            Vec::from_iter(ports),
            ["127.0.0.1:8080 80", "0.0.0.0:2222 22"]
        );
    }
}
