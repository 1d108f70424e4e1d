//! Owning wrappers for the host's perf events and their rings: see perf_event_open(2).

#![allow(unsafe_code)]

mod event;
mod obstacle;
mod pmu;
mod ring;

pub use event::{Event, Scope, attributes, paranoia};
pub use obstacle::{Obstacle, explain_refusal, is_kvms_vpmu_mediated};
pub use perf_event_open_sys::bindings as abi;
pub use pmu::{CorePmu, has_core_pmu, hybrid_pmus, ignores_exclude_host};
pub use ring::Ring;
