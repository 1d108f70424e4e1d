//! The names of the host kernel's functions, from /proc.

use std::collections::HashMap;
use std::fs;
use std::ops::Range;

use vpmu_guest::SymbolTable;
use vpmu_profile::Layer;
use vpmu_profile::recording::{FrameId, Object};

use super::{KERNEL, Out, UNKNOWN};

#[derive(Default)]
pub(super) struct HostKernel {
    symbols: SymbolTable,
    /// The kernel and its modules, by address. An address in none of them is in code that came
    /// later, and must not take a neighbour's name.
    parts: Vec<(Range<u64>, String)>,
    frames: HashMap<u64, FrameId>,
}

impl HostKernel {
    /// `None` if the kernel hides its addresses from this user.
    pub(super) fn read() -> Option<Self> {
        let hex = |text: &str| {
            u64::from_str_radix(text, 16)
                .ok()
                .filter(|&address| address != 0)
        };
        let mut kernel = Self::default();
        let mut text = 0..0;
        for line in fs::read_to_string("/proc/kallsyms").ok()?.lines() {
            if let Some((address, rest)) = line.split_once(' ')
                && let Some(("t" | "T" | "w" | "W", name)) = rest.split_once(' ')
                && let Some(address) = hex(address)
            {
                match name.split('\t').next().unwrap_or(name) {
                    "_stext" => text.start = address,
                    "_etext" => text.end = address,
                    name => kernel.symbols.push(address, name.as_bytes()),
                }
            }
        }
        if text.is_empty() {
            return None;
        }
        kernel.symbols.sort();

        let module = |line: &str| {
            let fields: Vec<_> = line.split(' ').collect();
            let start = hex(fields.get(5)?.strip_prefix("0x")?)?;
            Some((
                start..start.checked_add(fields[1].parse().ok()?)?,
                format!("[{}]", fields[0]),
            ))
        };
        let modules = fs::read_to_string("/proc/modules").unwrap_or_default();
        kernel.parts = modules.lines().filter_map(module).collect();
        kernel.parts.push((text, KERNEL.into()));
        kernel.parts.sort_by_key(|(addresses, _)| addresses.start);
        Some(kernel)
    }

    /// Appends a call chain's frames, innermost first.
    pub(super) fn add_frames(&mut self, out: &mut Out, chain: &[u64], frames: &mut Vec<FrameId>) {
        for (depth, ip) in chain.iter().enumerate() {
            let address = ip.wrapping_sub((depth > 0).into());
            frames.push(*self.frames.entry(address).or_insert_with(|| {
                let part = self.parts.iter().rfind(|(part, _)| part.contains(&address));
                let object = out.object(&Object {
                    layer: Layer::HostKernel,
                    path: part.map_or(UNKNOWN, |(_, name)| name).into(),
                    id: Vec::new(),
                });
                // Offsets, so that a recording does not give the kernel's place away.
                let offset = part.map_or(0, |(part, _)| address - part.start);
                out.frame(
                    object,
                    offset,
                    part.and_then(|_| self.symbols.name(address)),
                )
            }));
        }
    }
}
