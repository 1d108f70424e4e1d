//! One file's branch profile, as BOLT and llvm-profgen read it.

use std::collections::BTreeMap;
use std::fmt::Write;

use anyhow::{Context, bail};
use tallyvm_machine::{CodeObject, Place, Tally};

use super::symbols::Symbols;
use crate::text::inert;

/// All by offset in the file. `None` is outside it.
pub(super) struct Profile<'a> {
    pub(super) object: &'a CodeObject,
    branches: BTreeMap<[Option<u64>; 2], u64>,
    /// From a branch's target to the next branch, and whether the first came from another function.
    ranges: BTreeMap<([u64; 2], bool), u64>,
}

impl<'a> Profile<'a> {
    /// Of the file whose path ends in `name`, or else of the program that ran the most.
    pub(super) fn new(
        tally: &'a Tally,
        symbols: &mut Symbols,
        name: Option<&str>,
    ) -> anyhow::Result<Self> {
        let mut instructions = BTreeMap::<u32, u64>::new();
        for (place, block) in &tally.blocks {
            *instructions.entry(place.object).or_default() += block[0];
        }
        let ran = instructions
            .iter()
            .filter_map(|(&index, count)| Some((count, index, tally.objects.get(index as usize)?)));
        let is_meant = |object: &CodeObject| match name {
            Some(name) => {
                std::path::Path::new(&object.mapping.path).ends_with(name.trim_start_matches("./"))
            }
            None => object.is_program,
        };
        let Some((_, index, object)) = ran
            .clone()
            .filter(|it| is_meant(it.2))
            .max_by_key(|it| it.0)
        else {
            let paths = Vec::from_iter(ran.map(|it| inert(&it.2.mapping.path)));
            bail!(
                "the command ran no code of that file; give --object one of: {}",
                paths.join(", ")
            );
        };

        let mut profile = Self {
            branches: BTreeMap::new(),
            ranges: BTreeMap::new(),
            object,
        };
        let inside = |place: Place| (place.object == index).then_some(place.offset);
        for &([from, to, next], times) in &tally.paths {
            if inside(from).or(inside(to)).is_some() {
                *profile.branches.entry([from, to].map(inside)).or_default() += times;
            }
            // Otherwise a signal or an exec came between the two branches.
            if let (Some(start), Some(end)) = (inside(to), inside(next))
                && start <= end
                && symbols.function(to) == symbols.function(next)
                // BOLT takes a range in the PLT for a sign of the wrong binary.
                && symbols.is_named(to)
            {
                let is_entry =
                    inside(from).is_none() || symbols.function(from) != symbols.function(to);
                *profile.ranges.entry(([start, end], is_entry)).or_default() += times;
            }
        }
        Ok(profile)
    }

    /// What `perf2bolt -pa` reads.
    pub(super) fn bolt(&self, symbols: &mut Symbols) -> anyhow::Result<String> {
        let base = symbols.link_address(self.object).with_context(|| {
            let path = inert(&self.object.mapping.path);
            format!(
                "the host has no copy of {path}; build it in the current folder, or in a --share"
            )
        })?;
        let mut text = String::new();
        for (ends, times) in &self.branches {
            let [from, to] = ends.map(|end| end.map_or(0, |offset| base.wrapping_add(offset)));
            let _ = writeln!(text, "B {from:x} {to:x} {times} 0");
        }
        for ((ends, is_entry), times) in &self.ranges {
            let [start, end] = ends.map(|offset| base.wrapping_add(offset));
            let _ = writeln!(
                text,
                "{} {start:x} {end:x} {times}",
                if *is_entry { 'f' } else { 'F' }
            );
        }
        Ok(text)
    }

    /// What `llvm-profgen --unsymbolized-profile` reads. Its offsets are from the first page of code.
    pub(super) fn llvm(&self) -> String {
        let in_code = |offset: u64| offset.wrapping_sub(self.object.mapping.start);
        let mut ranges = BTreeMap::<_, u64>::new();
        for ((ends, _), times) in &self.ranges {
            *ranges.entry(ends.map(in_code)).or_default() += times;
        }
        let ranges = ranges
            .iter()
            .map(|([start, end], times)| format!("{start:x}-{end:x}:{times}\n"));
        let branches = self.branches.iter().filter_map(|(&[from, to], times)| {
            Some(format!(
                "{:x}->{:x}:{times}\n",
                in_code(from?),
                in_code(to?)
            ))
        });
        let section = |lines: Vec<String>| format!("{}\n{}", lines.len(), lines.concat());
        section(ranges.collect()) + &section(branches.collect())
    }
}
