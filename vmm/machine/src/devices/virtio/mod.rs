//! Virtio 1.x devices on the PCI bus.

mod block;
mod devices;
mod net;
mod rng;
mod transport;

pub(crate) use block::Block;
pub use block::Disk;
pub(crate) use block::DiskError;
pub(crate) use devices::Devices;
pub(crate) use net::Net;
pub(crate) use net::TapError;
pub use net::{Mac, Tap};
pub(crate) use rng::Rng;
pub(crate) use transport::{TransportState, VirtioPci};
