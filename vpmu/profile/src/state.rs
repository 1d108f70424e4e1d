//! What a CPU was doing, and whose code it ran.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// What a CPU was doing when a counter overflowed. Recordings rely on the order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    /// Running a guest's program.
    GuestUser,
    /// Running a guest's kernel.
    GuestKernel,
    /// Running KVM or the VMM for a VM.
    Hypervisor,
    /// Anything else.
    Host,
}

/// A word that names no [`State`].
#[derive(Debug, thiserror::Error)]
#[error("the states are guest-user, guest-kernel, hypervisor and host")]
pub struct UnknownState;

impl State {
    /// Every state, in order.
    pub const ALL: [Self; 4] = [
        Self::GuestUser,
        Self::GuestKernel,
        Self::Hypervisor,
        Self::Host,
    ];

    /// Its name on the command line and in reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::GuestUser => "guest-user",
            Self::GuestKernel => "guest-kernel",
            Self::Hypervisor => "hypervisor",
            Self::Host => "host",
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for State {
    type Err = UnknownState;

    fn from_str(word: &str) -> Result<Self, UnknownState> {
        (Self::ALL.into_iter().find(|state| state.name() == word)).ok_or(UnknownState)
    }
}

/// Whose code an object holds. Recordings rely on the order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Layer {
    /// A guest's program or library.
    GuestUser,
    /// A guest's kernel or module.
    GuestKernel,
    /// The host's program or library, the VMM included.
    HostUser,
    /// The host's kernel or module, KVM included.
    HostKernel,
}

impl Layer {
    /// Whether the code is a guest's.
    pub fn is_guest(self) -> bool {
        matches!(self, Self::GuestUser | Self::GuestKernel)
    }
}
