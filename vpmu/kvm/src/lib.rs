//! The virtual PMU on a kvm-ioctls VM. `examples/vmm.rs` is a whole VMM that boots Linux with it.
//!
//! 1. [`VmPmu::attach`] it to a VM that has KVM's in-kernel APIC and no vCPU yet.
//! 2. Give each vCPU the CPUID that this has edited, and [`VmPmu::prepare`] it.
//! 3. On each vCPU's thread, make a [`Kickable`] and a [`VcpuPmu`], and loop:
//!
//! ```no_run
//! # use vpmu_kvm::*;
//! # fn run(mut pmu: VcpuPmu, mut vcpu: Kickable) -> Result<(), Error> {
//! loop {
//!     match pmu.before_run(&mut vcpu)? {
//!         Entry::Run => {}
//!         Entry::Again => continue,
//!         Entry::CountsLost => return Ok(()),
//!     }
//!     if let Handling::NotMine(exit) = pmu.handle_exit(vcpu.run())? {
//!         // The VMM's own devices.
//!     }
//! }
//! # }
//! ```
//!
//! The vPMU takes over the VM's MSR filter, the vCPUs' guest-debug state, writes to ports 0xe4 and
//! 0xe5, and the signals SIGIO and SIGPROF. It reports losses through the `log` crate.
//!
//! Each module uses only those listed after it.
//!
//! | Modules | Job |
//! |---|---|
//! | `run` | one vCPU's interface: routes each VM exit to the driver, RDPMC or the follower |
//! | `vm` | the VM's interface |
//! | `follow` | runs guest code under observation, for branch traces and exact counts |
//! | `driver` | drives one vCPU's engine: MSRs, PMIs, timers, losses and its lease |
//! | `emulated`, `lease`, `native` | set up our PMU or KVM's own, and hold it to a lease |
//! | `resolve`, `losses`, `backend` | fit the options to the host; log losses; open the source |
//! | `rdpmc`, `engine`, `pmi`, `hooks` | serve RDPMC; wrap the core; deliver PMIs; patch guest text |
//! | `fast_path`, `probe` | test the host module's fast path, with a tiny guest |
//! | `cpu`, `vcpu`, `msr`, `cpuid`, `kick`, `host`, `error`, `options` | KVM and the CPU's rules |

mod backend;
mod cpu;
pub mod cpuid;
mod driver;
mod emulated;
mod engine;
mod error;
mod fast_path;
mod follow;
mod hooks;
mod host;
pub mod kick;
mod lease;
mod losses;
pub mod msr;
mod native;
mod options;
mod pmi;
mod probe;
mod rdpmc;
mod resolve;
mod run;
mod vcpu;
mod vm;

pub use cpu::segment::Descriptor;
pub use engine::VcpuPmuState;
pub use error::Error;
pub use fast_path::test_fast_path;
pub use follow::{BranchSink, CachePlace, LastBranch};
pub use host::linux_version;
pub use kick::Kickable;
pub use lease::LeaseStatus;
pub use losses::{LossReport, VcpuUsage, VpmuStatus};
pub use options::{Model, OnLoss, Options, ParseError, SourceKind};
pub use rdpmc::kvm_answers_rdpmc;
pub use run::{Entry, Handling, VcpuPmu, read_vcpu_registers, read_vcpu_state};
pub use vm::{VmConfig, VmPmu, VmPmuState};
pub use vpmu_trace::{BlockCount, Outputs};
