//! A virtual PMU as a pure state machine: no I/O, no clock of its own, no KVM.
//!
//! A VMM makes one [`Vpmu`] per vCPU and drives it from that vCPU's thread. It
//! traps the registers in [`Layout::msr_ranges`], passes each access on, and
//! calls [`Vpmu::before_entry`] before it runs the guest again. Counts come
//! from a [`Source`], and interrupts leave through an [`InterruptSink`].
//!
//! [`paravirt`] is the same for a guest that has tallyvm's own driver.

mod allowance;
mod bank;
mod cpuid;
mod estimate;
mod event;
mod follow;
mod identity;
mod interrupt;
mod layout;
mod loss;
mod model;
mod mux;
pub mod paravirt;
mod plan;
mod rate;
mod source;
mod stack;
mod store;
mod vpmu;

pub use allowance::{Allowance, Consumption};
pub use cpuid::{Cpuid, Leaf};
pub use event::{Architectural, Event, EventKind, Rings, Vendor};
pub use follow::{Branch, BranchCounts, BranchKind, Followed, Headroom, LinearMemory, Retired};
pub use identity::{Identity, is_before_ice_lake};
pub use interrupt::{Delivery, InterruptPool, InterruptSink, MAX_INTERRUPTS_PER_SECOND};
pub use layout::{BranchTrace, Layout};
pub use loss::{Loss, LossKind};
pub use model::Fault;
pub use plan::{Plan, Planner, Served};
pub use rate::RateLimiter;
pub use source::{AfterRun, Health, Meter, NO_ALARM, Reading, Refusal, Source};
pub use stack::{BranchFilter, BranchStack, STACK_DEPTH};
pub use vpmu::{Saved, Vpmu};
