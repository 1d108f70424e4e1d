//! Where a virtual PMU's counts come from: the host's counters, or its clock.
//!
//! A source belongs to the thread that runs its vCPU. When an alarm is due it sends that
//! thread a signal of the VMM's choosing, which makes `KVM_RUN` return.
//!
//! `examples/embed.rs` adds a vPMU to a bare kvm-ioctls loop.

mod clock;
mod exact;
mod hardware;
mod module;
mod timer;

pub use clock::{Activity, Clock};
pub use exact::Exact;
pub use hardware::{Borrowed, Error, Hardware, HostPmu, Order, host_vendor, lend};
pub use module::{Attachment, HostModule, Reserved, Switch, SwitchKind, SwitchRing};
pub use timer::WakeTimer;
