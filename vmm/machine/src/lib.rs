//! A KVM virtual machine with a virtual PMU.
//!
//! Describe one in a [`Config`], build it with [`Machine::new`] and [`Machine::run`] it.
//! Other threads watch and stop it through a [`Handle`].

mod board;
mod boot;
mod config;
pub mod control;
mod cpuid;
mod devices;
mod ending;
mod error;
mod feed;
mod follow;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod handle;
mod heap;
pub mod host;
mod machine;
mod memory;
mod patch;
mod pti;
pub mod snapshot;
mod tenancy;
mod vcpu;
mod vpmu;

pub use boot::KernelKind;
pub use config::{Config, Exit, MAX_CPUS, Share};
pub use devices::virtio::{Disk, Mac, Tap};
pub use error::Error;
pub use feed::Feed;
pub use follow::{LastBranch, Stretch, Trace};
pub use handle::Handle;
pub use heap::map_large_blocks;
pub use machine::Machine;
pub use tenancy::LeaseStatus;
pub use vcpu::stats::VcpuStats;
pub use vpmu::{LossReport, Model, OnLoss, SourceKind, VpmuOptions, VpmuStatus};
