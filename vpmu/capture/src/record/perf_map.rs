//! Names code that was made at run time, from the `/tmp/perf-PID.map` that its maker writes.
//!
//! Each line is a start and a size in hexadecimal, and a name. A later line replaces the earlier
//! ones that it overlaps.

use std::collections::{BTreeMap, HashMap};

use vpmu_guest::files::{LONGEST_READ, Reply};

const PAGE: u64 = 4096;
const LONGEST_LINE: usize = 4096;
/// How much of one map is read. Its lines take up to five times as much memory.
const LARGEST_MAP: u64 = 64 << 20;
/// For all of a VM's maps together, as counted by [`cost`].
const MOST_BYTES: usize = 128 << 20;
const MOST_MAPS: usize = 256;
/// So many reads, at most, bring a map up to date for one sample.
const READS_AT_ONCE: usize = 16;
/// How soon a map that was missing is looked for again.
const RETRY_NS: u64 = 200_000_000;

const TOO_LARGE: &str =
    "its perf maps are too large to read whole, so some generated code has no name";

fn cost(name: &str) -> usize {
    64 + name.len()
}

#[derive(Default)]
struct PerfMap {
    identity: u64,
    offset: u64,
    /// The start of a line whose end has yet to come. `None` while the rest of one is skipped.
    line: Option<Vec<u8>>,
    /// By start: the end, and the name.
    symbols: BTreeMap<u64, (u64, String)>,
    bytes: usize,
    /// It has all that was written before this time.
    current_until: u64,
}

/// One VM's, by process.
#[derive(Default)]
pub(super) struct PerfMaps {
    maps: HashMap<u32, PerfMap>,
    pub(super) lack: Option<&'static str>,
}

impl PerfMaps {
    /// For a sample that was taken at `time`. `read` takes an offset and a length in the process's map.
    pub(super) fn name(
        &mut self,
        (pid, address, time): (u32, u64, u64),
        read: impl Fn(u64, u32) -> Reply,
    ) -> Option<String> {
        if self
            .maps
            .get(&pid)
            .is_none_or(|map| map.current_until < time)
        {
            let mut map = self.maps.remove(&pid).unwrap_or_default();
            let used =
                |maps: &HashMap<_, PerfMap>| maps.values().map(|map| map.bytes).sum::<usize>();
            // Those of the processes that were seen longest ago give way.
            while (self.maps.len() >= MOST_MAPS || used(&self.maps) > MOST_BYTES / 2)
                && let Some((&oldest, _)) =
                    self.maps.iter().min_by_key(|(_, map)| map.current_until)
            {
                self.maps.remove(&oldest);
            }
            let now = vpmu_base::now();
            map.current_until = map.update(read).map_or(now + RETRY_NS, |()| now);
            self.lack = self.lack.or(map.is_full().then_some(TOO_LARGE));
            self.maps.insert(pid, map);
        }
        let (_, (end, name)) = self.maps[&pid].symbols.range(..=address).next_back()?;
        (address < *end).then(|| name.clone())
    }
}

impl PerfMap {
    fn is_full(&self) -> bool {
        self.offset >= LARGEST_MAP || self.bytes >= MOST_BYTES / 2
    }

    fn update(&mut self, read: impl Fn(u64, u32) -> Reply) -> Option<()> {
        for _ in 0..READS_AT_ONCE {
            let part = read(self.offset, if self.is_full() { 0 } else { LONGEST_READ })?;
            // Its maker has started it again, or another process has the ID.
            if part.identity != self.identity || part.size < self.offset {
                *self = Self {
                    identity: part.identity,
                    line: Some(Vec::new()),
                    ..Self::default()
                };
                continue;
            }
            self.offset += part.bytes.len() as u64;
            self.parse(&part.bytes);
            if self.offset == part.size || self.is_full() {
                break;
            }
            if part.bytes.is_empty() {
                // The guest has dropped this page from its memory.
                (self.offset, self.line) = (
                    (self.offset + 1).next_multiple_of(PAGE).min(part.size),
                    None,
                );
            }
        }
        Some(())
    }

    fn parse(&mut self, bytes: &[u8]) {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            if let Some(line) = &mut self.line {
                line.extend(piece.iter().take(LONGEST_LINE - line.len()));
            }
            if piece.ends_with(b"\n")
                && let Some(line) = self.line.replace(Vec::new())
            {
                self.add(&String::from_utf8_lossy(&line));
            }
        }
    }

    fn add(&mut self, line: &str) -> Option<()> {
        let mut rest = line.trim_start_matches('\u{feff}').trim();
        let mut number = || {
            let (word, after) = rest.split_once([' ', '\t'])?;
            rest = after.trim_start();
            u64::from_str_radix(word.trim_start_matches("0x").trim_start_matches("0X"), 16).ok()
        };
        let start = number()?;
        let end = start.checked_add(number()?).filter(|&end| end > start)?;
        while let Some((&old, (_, name))) =
            (self.symbols.range(..end).next_back()).filter(|(_, (old_end, _))| *old_end > start)
        {
            self.bytes -= cost(name);
            self.symbols.remove(&old);
        }
        self.bytes += cost(rest);
        self.symbols.insert(start, (end, rest.into()));
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use vpmu_guest::files::Part;

    use super::*;

    /// A file that lacks the `hole`, and comes in pieces.
    fn name_in(maps: &mut PerfMaps, text: &[u8], hole: Range<u64>, address: u64) -> Option<String> {
        maps.name((1, address, u64::MAX), |offset, length| {
            let present = (offset..text.len() as u64).take_while(|at| !hole.contains(at));
            Some(Part {
                identity: 7,
                size: text.len() as u64,
                bytes: present
                    .take(length as usize)
                    .map(|at| text[at as usize])
                    .collect(),
            })
        })
    }

    #[test]
    fn lines_are_read_as_their_makers_write_them() {
        let text = "\u{feff}10 10 plain\r\n\n0x20  0X10\tLazy:*two words\nnonsense\n30 0 empty\n\
                    ffffffffffffffff 2 wraps\n40 20 old\n48 4 new\n70 10 unfinis";
        let mut maps = PerfMaps::default();
        let names = [0x1f, 0x20, 0x30, 0x40, 0x4b, 0x70]
            .map(|at| name_in(&mut maps, text.as_bytes(), 0..0, at));
        let expected = [
            Some("plain"),
            Some("Lazy:*two words"),
            None,
            None,
            Some("new"),
            None,
        ];
        assert_eq!(names.each_ref().map(Option::as_deref), expected);

        let grown = format!("{text}hed\n");
        assert_eq!(
            name_in(&mut maps, grown.as_bytes(), 0..0, 0x70).unwrap(),
            "unfinished"
        );
        assert_eq!(
            name_in(&mut maps, b"70 1 again\n", 0..0, 0x70).unwrap(),
            "again"
        );
    }

    #[test]
    fn a_page_that_is_gone_costs_only_its_own_lines() {
        let text = String::from_iter((0..1000).map(|line| format!("{line:04x} 1 f{line:04}\n")));
        let mut maps = PerfMaps::default();
        let named = (0..1000)
            .filter_map(|at| Some((at, name_in(&mut maps, text.as_bytes(), 4096..8192, at)?)));
        let named = Vec::from_iter(named);
        assert!(named.iter().all(|(at, name)| *name == format!("f{at:04}")));
        assert_eq!(named.len(), 1000 - 4096 / 13 - 1);
    }

    #[test]
    fn an_endless_map_takes_bounded_memory() {
        let mut maps = PerfMaps::default();
        let endless = |offset: u64, length: u32| {
            let lines = (0..u64::from(length) / 256)
                .map(|line| format!("{:012x} 1 {:x<240}\n", offset + line, ""));
            Some(Part {
                identity: 7,
                size: u64::MAX,
                bytes: String::from_iter(lines).into(),
            })
        };
        for pid in [1, 1, 1, 1, 1, 2, 2, 2, 2, 2, 3] {
            maps.name((pid, 0, u64::MAX), endless);
            assert!(
                maps.maps.values().map(|map| map.bytes).sum::<usize>() < MOST_BYTES + (4 << 20)
            );
        }
        assert_eq!(maps.lack, Some(TOO_LARGE));
    }
}
