//! Reading a guest from outside. The guest is hostile: no walk faults, blocks or loops.
//!
//! An [`AddressSpace`] reads its memory. An [`Inspector`] learns its kernel, and gives each vCPU
//! an [`Observer`], which takes a [`Snapshot`] of what that vCPU is running.

pub mod feed;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod inspector;
mod linux;
mod paging;
mod reader;
mod snapshot;
mod symbols;
#[cfg(any(test, feature = "fuzzing"))]
mod testing;

pub use inspector::{Findings, Inspector, Observer};
pub use paging::{AddressSpace, LinearAddress, Page, PagingRegisters};
pub use snapshot::{KernelFrame, Mapping, Registers, Snapshot, Stack, Task, VcpuState};
pub use symbols::SymbolTable;
