//! The values of `--disk` and `--net`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::str::FromStr;

use tallyvm_machine::Mac;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct DiskOption {
    pub(super) path: PathBuf,
    pub(super) is_writable: bool,
}

impl From<OsString> for DiskOption {
    fn from(text: OsString) -> Self {
        let text = text.as_bytes();
        let (path, suffix) = text.split_at(text.len().saturating_sub(3));
        let is_writable = !suffix.eq_ignore_ascii_case(b",ro");
        let has_suffix = !is_writable || suffix.eq_ignore_ascii_case(b",rw");
        Self {
            path: OsStr::from_bytes(if has_suffix { path } else { text }).into(),
            is_writable,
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
        for (text, path, is_writable) in [
            ("a,b.img,RO", "a,b.img", false),
            ("a,rw", "a", true),
            ("ro", "ro", true),
        ] {
            let path = path.into();
            assert_eq!(
                DiskOption::from(OsString::from(text)),
                DiskOption { path, is_writable }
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
