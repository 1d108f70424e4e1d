//! What the end-to-end tests are written with.
//!
//! `TALLYVM` names the binary under test. Each suite puts itself on the host that it needs:
//! see [`run_suite`].

#![allow(clippy::unwrap_used)]

pub mod branches;
pub mod broker;
pub mod cpu;
mod guest;
pub mod host;
pub mod hostile;
mod kernels;
pub mod lab;
pub mod perf;
pub mod profile;
pub mod root;
pub mod stacks;
mod suite;
mod vm;
pub mod vpmu;

pub use guest::{Guest, WARNINGS, assert_clean};
pub use kernels::{for_each_kernel, kernel, perf_command, stock_kernel, stock_kernels};
pub use suite::{BENCH_FOLDER, Needs, Outcome, Place, Selection, Test, Verdict, run_suite};
pub use vm::{Ended, Vm};
