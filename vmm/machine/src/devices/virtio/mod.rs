//! Virtio 1.x devices on the PCI bus.

mod block;
mod devices;
mod disk;
mod net;
mod rng;
mod transport;

pub(crate) use block::Block;
pub(crate) use devices::Devices;
pub use disk::Disk;
pub(crate) use disk::DiskError;
pub(crate) use net::Net;
pub(crate) use net::TapError;
pub use net::{Mac, Tap};
pub(crate) use rng::Rng;
pub(crate) use transport::{TransportState, VirtioPci};
