//! The file `state`: a line with the format's version and a checksum, and then JSON.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use vpmu_core::{Cpuid, Layout};
use vpmu_kvm::VmPmuState;

use super::Error;
use super::contents::Fingerprint;
use crate::cpuid::MAX_CPUS;
use crate::devices::virtio::{DiskFormat, Mac};
use crate::devices::{BusState, chipset};
use crate::vcpu_state::SavedVcpu;

pub(super) const MAGIC: &str = "tallyvm snapshot ";
/// Fields with defaults may be added. Any other change needs a new version, and a migration.
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub(super) struct State {
    pub(super) host_vendor: String,
    pub(super) memory_size: u64,
    pub(super) cmdline: String,
    pub(super) reboots: bool,
    pub(super) tenant: Option<String>,
    /// As `--vpmu` takes them.
    pub(super) vpmu: Option<String>,
    pub(super) layout: Option<Layout>,
    pub(super) memory: Fingerprint,
    pub(super) kernel: Fingerprint,
    pub(super) initrd: Option<Fingerprint>,
    pub(super) disks: Vec<SavedDisk>,
    pub(super) taps: Vec<(String, Mac)>,
    pub(super) tsc_khz: u32,
    /// The host's time since 1970, when the guest's clocks were read.
    #[serde(default)]
    pub(super) taken_at: Option<Duration>,
    pub(super) cpuid: Cpuid,
    pub(super) hooks: VmPmuState,
    pub(super) bus: BusState,
    pub(super) chipset: chipset::State,
    pub(super) vcpus: Vec<SavedVcpu>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SavedDisk {
    pub(super) path: PathBuf,
    pub(super) is_writable: bool,
    #[serde(default)]
    pub(super) format: DiskFormat,
    #[serde(default)]
    pub(super) allows_any_backing: bool,
    #[serde(default)]
    pub(super) is_ephemeral: bool,
    pub(super) own_serial: Option<String>,
    pub(super) has_copy: bool,
    pub(super) contents: Fingerprint,
}

/// The file that has this JSON.
pub(crate) fn seal(json: &[u8]) -> Vec<u8> {
    let line = format!("{MAGIC}{VERSION} {:08x}\n", crc32fast::hash(json));
    [line.as_bytes(), json].concat()
}

impl State {
    pub(super) fn decode(bytes: &[u8], path: &Path) -> Result<Self, Error> {
        let damaged = |how| Error::Damaged(path.into(), how);
        let header = || {
            let (line, json) = bytes.split_at(memchr::memchr(b'\n', bytes)? + 1);
            let (version, _) = str::from_utf8(line)
                .ok()?
                .strip_prefix(MAGIC)?
                .split_once(' ')?;
            Some((version.parse().ok()?, json))
        };
        let json = match header() {
            Some((VERSION, json)) => json,
            Some((version @ 2.., _)) => return Err(Error::Version(version)),
            _ => return Err(damaged("does not start as a snapshot's state does")),
        };
        if seal(json) != bytes {
            return Err(damaged("does not match its checksum"));
        }
        let state: Self =
            serde_json::from_slice(json).map_err(|_| damaged("describes no machine"))?;
        match (1..=MAX_CPUS.into()).contains(&state.vcpus.len()) {
            true => Ok(state),
            false => Err(Error::Inconsistent("vCPUs")),
        }
    }
}
