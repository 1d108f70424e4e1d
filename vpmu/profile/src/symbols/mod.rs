//! Names for addresses, from ELF files that are matched by build ID and never by name alone.

mod binary;
mod image;
mod store;
mod table;

pub use binary::Binary;
pub use store::{Error, Store};
pub use vpmu_base::elf::{Head, build_id_in_notes};

/// An ID as `file` and `readelf` show it.
pub(crate) fn hex(id: &[u8]) -> String {
    id.iter().map(|byte| format!("{byte:02x}")).collect()
}
