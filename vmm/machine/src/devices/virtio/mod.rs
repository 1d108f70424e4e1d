//! Virtio 1.x devices on the PCI bus.

mod block;
mod disk;
mod net;
mod rng;
mod traffic;
mod transport;

pub(crate) use block::Block;
pub(crate) use disk::Backend;
pub use disk::{Disk, DiskAccess, DiskFormat, DiskOptions};
#[cfg(feature = "fuzzing")]
pub(crate) use net::Link;
pub(crate) use net::Net;
pub use net::{Mac, Tap, UserNet};
pub(crate) use rng::Rng;
pub(crate) use traffic::TrafficCounter;
pub use traffic::{Flow, Traffic};
pub(crate) use transport::{TransportState, VirtioPci};
