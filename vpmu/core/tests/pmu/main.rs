//! The vPMU as a guest and a VMM see it, over a simulated host.

#![allow(clippy::unwrap_used)]

mod alarms;
mod allocation;
mod allowance;
mod interrupts;
mod paravirt;
mod random;
mod registers;
mod rig;
mod saved;
mod sharing;
mod stacks;
mod store;
