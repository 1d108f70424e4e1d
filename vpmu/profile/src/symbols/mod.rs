//! Names and source lines for addresses, from ELF files that are matched by build ID and never by name alone.

mod binary;
mod dwarf;
mod folder;
mod go;
mod image;
mod metered;
mod search;
mod store;
mod table;

pub use binary::Binary;
pub use dwarf::Line;
pub use folder::Error;
pub use go::GoFrame;
pub use image::build_id_of;
pub use search::Contents;
pub(crate) use store::CodeFile;
pub use store::{LinesOf, Store};
pub use vpmu_base::elf::{Head, build_id_in_notes};

/// An ID as `file` and `readelf` show it.
pub fn hex(id: &[u8]) -> String {
    id.iter().map(|byte| format!("{byte:02x}")).collect()
}
