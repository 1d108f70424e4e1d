//! A tenant's limits on its PMU, the broker's protocol, and its client: all that a VMM links.
//!
//! A VMM [joins](Lease::join) its host's broker and [takes](Lease::take) counters. It then holds
//! each vCPU to the [`Terms`], which can change at any time, by handing the vPMU their
//! [allowance](Terms::allowance). The lease ends with its connection.

mod connection;
mod keeper;
mod lease;
mod limits;
pub mod protocol;

pub use connection::{Connection, Error};
pub use lease::{Connector, Holder, Lease};
pub use limits::{Events, Introspect, Limits, Terms, Tier, Usage};
