//! Owning wrappers for the host's perf events and their rings: see perf_event_open(2).

#![allow(unsafe_code)]

mod event;
mod ring;

pub use event::{Event, Scope, attributes, paranoia};
pub use perf_event_open_sys::bindings as abi;
pub use ring::Ring;
