//! A KVM virtual machine with a virtual PMU.
//!
//! Describe one in a [`Config`], build it with [`Machine::new`] and [`Machine::run`] it.
//! Other threads watch and stop it through a [`Handle`].
//!
//! Each module uses only those listed after it.
//!
//! | Modules | Job |
//! |---|---|
//! | `fuzzing`, `machine`, `handle`, `config` | build and run it; reach it from other threads |
//! | `vcpu`, `snapshot`, `feed`, `count`, `trace` | a vCPU's thread, and what makes requests of it |
//! | `requests`, `board`, `control` | those requests; what the threads share; the control socket |
//! | `boot`, `devices`, `pti` | load a kernel; emulate devices; tell whether the guest has PTI |
//! | `sampling`, `vcpu_state`, `stats` | read a vCPU |
//! | `memory`, `fixed_cpu`, `cpuid`, `host`, `ending`, `heap`, `sync`, `vpmu_options`, `error` | the basics |

mod board;
mod boot;
mod config;
pub mod control;
mod count;
mod cpuid;
mod devices;
mod ending;
mod error;
mod feed;
mod fixed_cpu;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod handle;
mod heap;
pub mod host;
mod machine;
mod memory;
mod pti;
mod requests;
mod sampling;
pub mod snapshot;
mod stats;
mod sync;
mod trace;
mod vcpu;
mod vcpu_state;
mod vpmu_options;

pub use boot::KernelKind;
pub use config::{Config, Extras, Share};
pub use count::{CodeObject, Counter, Place, Tally};
pub use cpuid::MAX_CPUS;
pub use devices::virtio::{
    Disk, DiskAccess, DiskFormat, DiskOptions, Flow, Mac, Tap, Traffic, UserNet,
};
pub use ending::Exit;
pub use error::{BootError, DiskError, Error, TapError};
pub use feed::{Feed, GuestFiles};
pub use handle::Handle;
pub use heap::map_large_blocks;
pub use machine::Machine;
pub use stats::VcpuStats;
pub use trace::{Stretch, Trace};
pub use vpmu_kvm::{
    LastBranch, LeaseStatus, LossReport, Model, OnLoss, SourceKind, VcpuUsage, VpmuStatus,
};
pub use vpmu_options::VpmuOptions;
