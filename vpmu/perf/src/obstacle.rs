//! Why a host that has counters cannot count a guest's events.

use std::{fs, io};

/// What keeps a host's counters from its guests. It travels inside an [`io::Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Obstacle {
    /// A guest's counts would include the hypervisor's work.
    #[error(
        "this host's counters go on counting outside its guests, as they do in a VM on an AMD host \
         under KVM; run tallyvm on the bare host"
    )]
    CountsOutsideGuests,
    /// KVM (Linux 7.0) has handed the counters to a VM.
    #[error(
        "a VM on this host has KVM's mediated vPMU, and while it runs nothing else may count a \
         guest's events; end that VM"
    )]
    MediatedVpmu,
}

/// Whether KVM passes the whole PMU through to each VM that has KVM's own vPMU.
pub fn is_kvms_vpmu_mediated() -> bool {
    ["kvm_intel", "kvm_amd"].iter().any(|module| {
        let path = format!("/sys/module/{module}/parameters/enable_mediated_pmu");
        fs::read(path).is_ok_and(|value| value.starts_with(b"Y"))
    })
}

impl Obstacle {
    /// The obstacle that `error` holds, or that explains this failure to open an event.
    pub fn of(error: &io::Error) -> Option<Self> {
        if let Some(inner) = error.get_ref() {
            return inner.downcast_ref().copied();
        }
        let is_unsupported = error.raw_os_error() == Some(libc::EOPNOTSUPP);
        (is_unsupported && is_kvms_vpmu_mediated()).then_some(Self::MediatedVpmu)
    }
}

impl From<Obstacle> for io::Error {
    fn from(obstacle: Obstacle) -> Self {
        Self::new(io::ErrorKind::Unsupported, obstacle)
    }
}

/// Why `perf_event_open` was refused, and the remedy. `instead` is the way round an obstacle.
pub fn explain_refusal(error: &io::Error, instead: impl Fn(Obstacle) -> &'static str) -> String {
    match Obstacle::of(error) {
        Some(obstacle) => format!("{obstacle}, or take {}", instead(obstacle)),
        None => format!(
            "perf_event_open failed: {error}; if a seccomp filter or security module confines \
             tallyvm, allow it that call"
        ),
    }
}
