//! The ways in which the host can fail the vPMU. What a guest does wrong is a fault in the guest.

use crate::options::ParseError;

/// Why the vPMU cannot be set up, or cannot go on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message says it")]
pub enum Error {
    #[error(transparent)]
    Options(#[from] ParseError),
    #[error(transparent)]
    Counters(vpmu_source::Error),
    #[error("source=hardware is unavailable: {0}; or take source=clock, which has cycles only")]
    NoHardware(vpmu_source::Error),
    #[error("this CPU is neither Intel's nor AMD's; choose model=intel or model=amd")]
    UnknownVendor,
    #[error("this host's KVM cannot disable its own PMU; upgrade it to Linux 5.18 or later")]
    OldKvm,
    #[error(
        "this host's KVM answers RDPMC itself, so this guest's counts would be wrong; load the \
         host's module, take model=paravirt, or upgrade the host to Linux 6.9"
    )]
    KvmAnswersRdpmc,
    #[error("{0}")]
    Quota(String),
    #[error(
        "this host's KVM has no vPMU of its own: the CPU has no PMU or is hybrid, or kvm.enable_pmu \
         is off; leave model= out"
    )]
    NoNative,
    #[error(
        "KVM's mediated vPMU needs the whole PMU, and the host has a perf event that counts in \
         guests; end the VMs with source=hardware and any profiler, and turn off \
         kernel.nmi_watchdog, or leave model= out"
    )]
    PmuInUse,
    #[error("model=native can have {0:?} counters on this host; take one of those")]
    NativeCounters(Vec<u8>),
    #[error(
        "cannot hook the guest's interrupt handlers: it has more than {0} at once; run it with \
         model=paravirt, and without traces or source=exact"
    )]
    TooManyHooks(usize),
    #[error(
        "the guest's kernel has written to the memory that holds its translated code; run it with \
         follow=step, or without traces and source=exact"
    )]
    DamagedCache,
    #[error("the saved state is not one that this vPMU can have had")]
    BadState,
    #[error("cannot {action}")]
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
