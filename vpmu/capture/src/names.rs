//! Names single addresses of a guest's programs, or of a bare-metal guest.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use vpmu_guest::Mapping;
use vpmu_profile::Layer;
use vpmu_profile::recording::Object;
use vpmu_profile::symbols::{Binary, LinesOf, Store};

use crate::Error;
use crate::record::places;

/// Names addresses from the files that the host has of a guest.
pub struct Namer {
    store: Store,
    folders: Vec<PathBuf>,
    bare_kernel: Option<Binary>,
}

impl Namer {
    /// For a guest that can see these folders of the host's, or that is this ELF file.
    pub fn new(folders: Vec<PathBuf>, bare_kernel: Option<&Path>) -> Result<Self, Error> {
        let mut store = Store::new(None)?;
        store.set_lines(LinesOf::Nothing);
        Ok(Self {
            store,
            bare_kernel: bare_kernel.and_then(Binary::open),
            folders,
        })
    }

    /// The address of the lowest segment of a mapping's file, as that file has it.
    pub fn link_address(&mut self, mapping: &Mapping) -> Option<u64> {
        self.binary(mapping).map(|binary| binary.base_address())
    }

    fn binary(&mut self, mapping: &Mapping) -> Option<Arc<Binary>> {
        if !mapping.image.is_empty() {
            return Binary::from_bytes(&mapping.image).map(Into::into);
        }
        let object = Object {
            layer: Layer::GuestUser,
            path: mapping.path.clone(),
            id: mapping.id.clone(),
        };
        (self.store).find(&object, &places(&self.folders, &mapping.path))
    }

    /// The function that has `address`, or else its file in brackets.
    pub fn function(&mut self, mappings: &[Mapping], address: u64) -> Option<String> {
        if let Some(kernel) = &self.bare_kernel {
            return kernel.name(address.wrapping_sub(kernel.base_address()));
        }
        let mapping = mappings
            .iter()
            .find(|mapping| (mapping.start..mapping.end).contains(&address))?;
        let offset = address.wrapping_sub(mapping.base);
        let binary = self.binary(mapping);
        let file = || {
            format!(
                "[{}]",
                mapping
                    .path
                    .rsplit('/')
                    .next()
                    .unwrap_or_default()
                    .trim_matches(['[', ']'])
            )
        };
        Some(
            binary
                .and_then(|binary| binary.name(offset))
                .unwrap_or_else(file),
        )
    }
}
