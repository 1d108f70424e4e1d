//! What init sets up for a command beyond its [`Plan`](super::Plan), which cannot grow.

use std::ffi::OsString;
use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

use crate::sys;

/// More of a command's surroundings.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Setup {
    /// The soft and the hard limit on each resource, by its number.
    pub(crate) limits: Vec<[u64; 2]>,
    /// The folder that is to be `/lib/modules/RELEASE`, as the guest sees it.
    pub modules: Option<OsString>,
    /// A network card to bring up.
    pub network: Option<Network>,
}

impl Setup {
    /// With the resource limits that this process has now.
    pub fn current() -> Self {
        Self {
            limits: sys::resource_limits(),
            ..Self::default()
        }
    }
}

/// A network card's settings.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Network {
    /// Which card, as `/sys/class/net` writes it.
    pub mac: String,
    /// Its address, in a /24.
    pub address: Ipv4Addr,
    /// The default route.
    pub gateway: Ipv4Addr,
    /// What `/etc/resolv.conf` is to say.
    pub resolver: String,
}
