//! Where a virtual PMU's counts come from: the host's counters, or its clock.
//!
//! A source belongs to the thread that runs its vCPU. When an alarm is due it sends that
//! thread a signal of the VMM's choosing, which makes `KVM_RUN` return.
//!
//! `examples/embed.rs` drives a source by hand. A whole VMM is easier with `vpmu-kvm`.

mod clock;
mod exact;
mod hardware;
mod module;
mod timer;

pub use clock::{Activity, Clock};
pub use exact::Exact;
pub use hardware::{BorrowRequest, Borrowed, Error, Hardware, HostPmu, host_vendor, lend};
pub use module::{
    Attachment, HostModule, Reserved, ServeError, SharedPlan, Switch, SwitchCounter, SwitchKind,
    SwitchRing,
};
pub use timer::WakeTimer;
pub use vpmu_perf::{Obstacle, is_kvms_vpmu_mediated};

/// The former name of [`BorrowRequest`].
#[deprecated(note = "renamed to `BorrowRequest`")]
pub type Order = BorrowRequest;
