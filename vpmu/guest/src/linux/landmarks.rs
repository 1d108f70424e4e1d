//! The few kernel symbols that lead to everything else.

use std::ops::Range;

const WANTED: [&str; 23] = [
    "_text",
    "_etext",
    "_sinittext",
    "_einittext",
    "__entry_text_start",
    "__entry_text_end",
    "__start_notes",
    "__stop_notes",
    "__start_BTF",
    "__stop_BTF",
    "__start_orc_unwind",
    "__stop_orc_unwind",
    "__start_orc_unwind_ip",
    "__stop_orc_unwind_ip",
    "pcpu_hot",
    "current_task",
    "cpu_current_top_of_stack",
    "init_task",
    "init_top_pgt",
    "modules",
    "panic",
    "system_state",
    "vmemmap_base",
];

#[derive(Default)]
pub(super) struct Landmarks([Option<u64>; WANTED.len()]);

impl Landmarks {
    /// Keeps the symbol, if it is one of ours.
    pub(super) fn offer(&mut self, name: &[u8], address: u64) {
        if let Some(index) = WANTED.iter().position(|wanted| wanted.as_bytes() == name) {
            self.0[index].get_or_insert(address);
        }
    }

    pub(super) fn get(&self, name: &str) -> Option<u64> {
        self.0[WANTED.iter().position(|wanted| *wanted == name)?]
    }

    pub(super) fn between(&self, start: &str, end: &str) -> Option<Range<u64>> {
        Some(self.get(start)?..self.get(end)?)
    }

    /// The section that the linker marks with `__start_NAME` and `__stop_NAME`.
    pub(super) fn section(&self, name: &str) -> Option<Range<u64>> {
        self.between(&format!("__start_{name}"), &format!("__stop_{name}"))
    }
}
