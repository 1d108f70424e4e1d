//! Reading a guest's memory from outside. The guest is hostile: no walk faults, blocks or loops.

mod paging;

pub use paging::{AddressSpace, LinearAddress, PagingRegisters};
