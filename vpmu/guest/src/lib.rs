//! Reading a guest from outside. The guest is hostile: no walk faults, blocks or loops.
//!
//! An [`AddressSpace`] reads its memory. An [`Inspector`] learns its kernel, and gives each vCPU
//! an [`Observer`], which takes a [`GuestSample`] of what that vCPU is running.

pub mod feed;
pub mod files;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod inspector;
mod linux;
mod paging;
mod reader;
mod sample;
mod symbols;
#[cfg(any(test, feature = "fuzzing"))]
mod testing;
mod waits;

pub use inspector::{Findings, Inspector, Observer};
pub use paging::{AddressSpace, LinearAddress, Page, PagingRegisters};
pub use sample::{Details, GuestSample, KernelFrame, Mapping, Registers, Stack, Task, VcpuState};
pub use symbols::SymbolTable;
pub use waits::{Wait, WaitScanner};

/// The former name of [`GuestSample`].
#[deprecated(note = "renamed to `GuestSample`")]
pub type Snapshot = GuestSample;
