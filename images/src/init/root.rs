//! What `root=` names, and what a disk or a partition is called.

use std::fmt;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::str::FromStr;

use uuid::Uuid;

const SECTOR: u64 = 512;

/// Where a file system's superblock has what.
pub(super) struct FileSystem {
    pub(super) name: &'static str,
    magic: (u64, &'static [u8]),
    /// The offset of its UUID, and the offset and the size of its label.
    names: Option<(u64, u64, usize)>,
}

#[rustfmt::skip]
const FILE_SYSTEMS: [FileSystem; 5] = [
    FileSystem { name: "ext4", magic: (0x438, b"\x53\xef"), names: Some((0x468, 0x478, 16)) },
    FileSystem { name: "xfs", magic: (0, b"XFSB"), names: Some((32, 108, 12)) },
    FileSystem { name: "btrfs", magic: (0x1_0040, b"_BHRfS_M"), names: Some((0x1_0020, 0x1_012b, 256)) },
    FileSystem { name: "erofs", magic: (0x400, b"\xe2\xe1\xf5\xe0"), names: Some((0x430, 0x440, 16)) },
    FileSystem { name: "squashfs", magic: (0, b"hsqs"), names: None },
];

impl FileSystem {
    pub(super) fn on(device: &File) -> Option<&'static Self> {
        FILE_SYSTEMS.iter().find(|kind| {
            let (offset, magic) = kind.magic;
            read(device, offset, magic.len()).is_some_and(|found| found == magic)
        })
    }
}

/// A kind of name, which `blkid` shows too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tag {
    Uuid,
    Label,
    PartUuid,
    PartLabel,
}

const TAGS: [(Tag, &str); 4] = [
    (Tag::Uuid, "UUID"),
    (Tag::Label, "LABEL"),
    (Tag::PartUuid, "PARTUUID"),
    (Tag::PartLabel, "PARTLABEL"),
];

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(TAGS[*self as usize].1)
    }
}

impl Tag {
    /// Its value for `device`, which may be a partition with some number on a disk.
    pub(super) fn of(self, device: &File, partition: Option<(&File, u64)>) -> Option<String> {
        let names = || FileSystem::on(device)?.names;
        let value = match self {
            Self::Uuid => Uuid::from_slice(&read(device, names()?.0, 16)?)
                .ok()?
                .to_string(),
            Self::Label => {
                let label = names().and_then(|(_, offset, size)| read(device, offset, size))?;
                String::from_utf8_lossy(&label).into()
            }
            Self::PartUuid => partition_names(partition?)?.0,
            Self::PartLabel => partition_names(partition?)?.1,
        };
        let value = value.split('\0').next()?;
        (!value.is_empty()).then(|| value.into())
    }

    pub(super) fn matches(self, found: &str, wanted: &str) -> bool {
        match self {
            Self::Uuid | Self::PartUuid => found.eq_ignore_ascii_case(wanted),
            Self::Label | Self::PartLabel => found == wanted,
        }
    }
}

/// A partition's UUID and label, as Linux has them. An MBR's has no label.
fn partition_names((disk, number): (&File, u64)) -> Option<(String, String)> {
    const PROTECTS_A_GPT: u8 = 0xee;
    let start = read(disk, 0, 2 * SECTOR as usize)?;
    let word = |offset: usize| {
        start[offset..]
            .first_chunk()
            .copied()
            .map(u32::from_le_bytes)
    };
    // A GPT that an MBR has replaced may still be there.
    if (0..4).all(|slot| start[450 + 16 * slot] != PROTECTS_A_GPT) {
        return Some((format!("{:08x}-{number:02x}", word(440)?), String::new()));
    }
    let (table, entry_size) = (u64::from(word(512 + 72)?), u64::from(word(512 + 84)?));
    let entry = read(disk, table * SECTOR + (number - 1) * entry_size, 128)?;
    let label = entry[56..].as_chunks().0.iter().copied();
    Some((
        Uuid::from_slice_le(&entry[16..32]).ok()?.to_string(),
        String::from_utf16_lossy(&Vec::from_iter(label.map(u16::from_le_bytes))),
    ))
}

fn read(device: &File, offset: u64, size: usize) -> Option<Vec<u8>> {
    let mut bytes = vec![0; size];
    device.read_exact_at(&mut bytes, offset).ok()?;
    Some(bytes)
}

/// The value of `root=`.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Root {
    /// By its name in `/dev`.
    Device(String),
    Tagged(Tag, String),
}

/// A `root=` that our init cannot find a root by.
#[derive(Debug, thiserror::Error)]
#[error(
    "root={} is not supported; write root=/dev/NAME, UUID=, PARTUUID=, LABEL= or PARTLABEL=",
    .0.escape_debug()
)]
pub struct UnsupportedRoot(String);

impl FromStr for Root {
    type Err = UnsupportedRoot;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_one_word = |word: &str| !word.is_empty() && !word.contains('/');
        if let Some(name) = text.strip_prefix("/dev/").filter(|name| is_one_word(name)) {
            return Ok(Self::Device(name.into()));
        }
        let (key, value) = text.split_once('=').unwrap_or_default();
        match TAGS.iter().find(|(_, name)| name.eq_ignore_ascii_case(key)) {
            // After a slash Linux has PARTNROFF=, which names another partition.
            Some((Tag::PartUuid, _)) if !is_one_word(value) => None,
            Some(&(tag, _)) if !value.is_empty() => Some(Self::Tagged(tag, value.into())),
            _ => None,
        }
        .ok_or_else(|| UnsupportedRoot(text.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_forms_are_refused_by_name() {
        assert_eq!(
            "label=/".parse().ok(),
            Some(Root::Tagged(Tag::Label, "/".into()))
        );
        assert_eq!("/dev/vdb2".parse().ok(), Some(Root::Device("vdb2".into())));
        for form in [
            "",
            "254:1",
            "vda1",
            "UUID=",
            "ID=x",
            "PARTUUID=1/PARTNROFF=1",
            "/dev/mapper/a",
        ] {
            let refusal = form.parse::<Root>().unwrap_err().to_string();
            assert!(
                refusal.starts_with(&format!("root={form} is not")),
                "{refusal}"
            );
        }
    }
}
