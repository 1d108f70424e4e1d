//! The values of `--disk` and `--net`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::str::FromStr;

use tallyvm_machine::{Disk, Mac};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct DiskOption {
    pub(super) path: PathBuf,
    pub(super) is_writable: bool,
    /// Whatever it starts with.
    pub(super) is_raw: bool,
}

impl DiskOption {
    pub(super) fn open(&self) -> Result<Disk, tallyvm_machine::Error> {
        match self.is_raw {
            true => Disk::open_raw(&self.path, self.is_writable),
            false => Disk::open(&self.path, self.is_writable),
        }
    }
}

impl From<OsString> for DiskOption {
    fn from(text: OsString) -> Self {
        let mut path = text.as_bytes();
        let mut strip = |suffix: &str| {
            let (rest, end) = path.split_at(path.len().saturating_sub(suffix.len()));
            let is_there = end.eq_ignore_ascii_case(suffix.as_bytes());
            if is_there {
                path = rest;
            }
            is_there
        };
        let ends_in_raw = strip(",format=raw");
        let is_writable = strip(",rw") || !strip(",ro");
        let is_raw = ends_in_raw || strip(",format=raw");
        Self {
            path: OsStr::from_bytes(path).into(),
            is_writable,
            is_raw,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct NetOption {
    pub(super) tap: String,
    pub(super) mac: Option<Mac>,
}

impl FromStr for NetOption {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const SYNTAX: &str = "write it as tap=NAME or tap=NAME,mac=MAC";
        let (mut tap, mut mac) = (None, None);
        for option in text.split(',').filter(|option| !option.trim().is_empty()) {
            let (key, value) = option.split_once('=').ok_or(SYNTAX)?;
            match (&*key.trim().to_ascii_lowercase(), value.trim()) {
                ("tap", name) if tap.is_none() && !name.is_empty() => tap = Some(name.into()),
                ("mac", address) if mac.is_none() => mac = Some(address.parse()?),
                _ => return Err(SYNTAX),
            }
        }
        Ok(Self {
            tap: tap.ok_or(SYNTAX)?,
            mac,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disks_name_may_have_commas() {
        for (text, path, is_writable, is_raw) in [
            ("a,b.img,RO", "a,b.img", false, false),
            ("a,ro,rw", "a,ro", true, false),
            ("ro", "ro", true, false),
            ("a,Format=Raw,ro", "a", false, true),
            ("a,format=raw,rw,format=raw", "a,format=raw", true, true),
        ] {
            let path = path.into();
            assert_eq!(
                DiskOption::from(OsString::from(text)),
                DiskOption {
                    path,
                    is_writable,
                    is_raw
                }
            );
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
        ] {
            assert!(bad.parse::<NetOption>().is_err(), "{bad}");
        }
    }
}
