//! Virtio 1.x devices on the PCI bus.

mod block;
mod disk;
mod net;
mod rng;
mod transport;

pub(crate) use block::Block;
pub use disk::Disk;
pub(crate) use net::Net;
pub use net::{Mac, Tap};
pub(crate) use rng::Rng;
pub(crate) use transport::{TransportState, VirtioPci};
