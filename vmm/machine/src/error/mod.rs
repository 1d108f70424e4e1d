//! The ways in which the host can fail a machine.

mod parts;
mod snapshot;

use std::io;

pub use parts::{BootError, DiskError, TapError};
pub use snapshot::SnapshotError;

/// Why a machine could not be built or go on.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// This user may not open `/dev/kvm`.
    #[error("no permission to open /dev/kvm; run `sudo usermod -aG kvm $USER`, then log in again")]
    KvmDenied,
    /// The host cannot run guests.
    #[error("KVM is not usable here: {0}")]
    KvmAbsent(String),
    /// The machine asked for is out of bounds.
    #[error("a machine can have {least} to {most} {what}, not {asked}")]
    #[expect(missing_docs, reason = "the message shows what each field is")]
    OutOfRange {
        what: &'static str,
        asked: u64,
        least: u64,
        most: u64,
    },
    /// The kernel or its initial RAM disk will not do.
    #[error(transparent)]
    Boot(#[from] BootError),
    /// The vPMU asked for is unavailable, or has failed.
    #[error(transparent)]
    Vpmu(#[from] vpmu_kvm::Error),
    /// A disk cannot be used.
    #[error(transparent)]
    Disk(#[from] DiskError),
    /// A tap cannot be used.
    #[error(transparent)]
    Tap(#[from] TapError),
    /// A snapshot cannot be made, or cannot be run.
    #[error(transparent)]
    Snapshot(#[from] SnapshotError),
    /// The host has no seccomp.
    #[error(transparent)]
    Jail(#[from] tallyvm_jail::Error),
    /// KVM could not carry on with the guest's code.
    #[error("KVM gave up on the guest at {rip:#x} ({reason}); check that the kernel is for a PC")]
    #[expect(missing_docs, reason = "the message shows what each field is")]
    Guest { reason: String, rip: u64 },
    /// The file server of the share with this tag has gone.
    #[error(
        "the file server of the share `{0}` has ended: it was killed, or the guest broke its protocol"
    )]
    FileServer(String),
    /// A vCPU did not answer a request.
    #[error("the machine has ended, or one of its vCPUs does not answer")]
    Unresponsive,
    /// Linux cannot be traced while it patches its own text.
    #[error("the guest has not booted yet; try again when it has")]
    Booting,
    /// The guest's processes cannot be told apart.
    #[error(
        "the guest is not a Linux whose symbols and BTF can be read, so its processes are unknown"
    )]
    NoProcesses,
    /// A machine has one trace at a time.
    #[error("it is being traced already; end that trace first")]
    Traced,
    /// The tenant's quota forbids a trace.
    #[error("a trace shows everything, and its tenant's quota has introspect = {0}")]
    Private(vpmu_lease::Introspect),
    /// A call to the host failed.
    #[error("cannot {action}")]
    #[expect(missing_docs, reason = "the message shows what each field is")]
    Host {
        action: &'static str,
        source: Box<dyn std::error::Error + Send + Sync>,
    },
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Says what a failed call to the host was meant to do.
pub(crate) trait Context<T> {
    fn context(self, action: &'static str) -> Result<T>;
}

impl<T, E: std::error::Error + Send + Sync + 'static> Context<T> for Result<T, E> {
    fn context(self, action: &'static str) -> Result<T> {
        self.map_err(|source| Error::Host {
            action,
            source: Box::new(source),
        })
    }
}

impl Error {
    /// From the code in `KVM_EXIT_FAIL_ENTRY`.
    pub(crate) fn failed_entry(code: u64) -> Self {
        // An exit reason if bit 31 is set, or else a VM-instruction error (SDM volume 3C).
        let (what, parameter) = match (code as u32, "kvm_intel.dump_invalid_vmcs") {
            (u32::MAX, _) => ("invalid state in the VMCB", "kvm_amd.dump_invalid_vmcb"),
            (0x8000_0021, intel) => ("invalid guest state", intel),
            (0x8000_0022, intel) => ("an MSR would not load", intel),
            (0x8000_0029, intel) => ("a machine check", intel),
            (7, intel) => ("invalid control fields", intel),
            (8, intel) => ("invalid host state", intel),
            (_, intel) => ("another reason", intel),
        };
        let why = format!(
            "the CPU refused: {what} ({code:#x}); to see the guest's state in the host's log, set \
             {parameter}=1 and try again"
        );
        Self::Host {
            action: "enter the guest",
            source: why.into(),
        }
    }

    pub(crate) fn check_range(
        what: &'static str,
        asked: u64,
        range: std::ops::RangeInclusive<u64>,
    ) -> Result<()> {
        if range.contains(&asked) {
            return Ok(());
        }
        let (least, most) = range.into_inner();
        Err(Self::OutOfRange {
            what,
            asked,
            least,
            most,
        })
    }

    pub(crate) fn refused(action: &'static str) -> Self {
        Self::Host {
            action,
            source: Box::new(io::Error::from(io::ErrorKind::Unsupported)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::error::Error as _;

    use super::*;

    #[test]
    fn a_failed_entry_names_its_reason_and_the_vendors_dump() {
        let [intel, amd] =
            [0x8000_0021, u64::MAX].map(|it| Error::failed_entry(it).source().unwrap().to_string());
        assert!(
            intel.contains("invalid guest state (0x80000021)"),
            "{intel}"
        );
        assert!(intel.contains("kvm_intel.dump_invalid_vmcs=1"), "{intel}");
        assert!(amd.contains("kvm_amd.dump_invalid_vmcb=1"), "{amd}");
    }
}
