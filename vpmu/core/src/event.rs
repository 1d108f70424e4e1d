//! What a counter counts, in terms that belong to neither vendor.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::follow::{BranchCounts, Retired};

/// Whose PMU, or whose event encodings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Vendor {
    /// Architectural performance monitoring, version 2.
    Intel,
    /// The core PMU, with PerfMonV2.
    Amd,
}

impl fmt::Display for Vendor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Intel => "intel",
            Self::Amd => "amd",
        })
    }
}

/// An event that means the same on every CPU that has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Architectural {
    /// Core cycles while not halted.
    Cycles,
    /// Retired instructions.
    Instructions,
    /// Cycles of the bus or crystal clock while not halted.
    BusCycles,
    /// References to the last-level cache.
    CacheReferences,
    /// Misses in the last-level cache.
    CacheMisses,
    /// Retired branches.
    Branches,
    /// Retired branches that were mispredicted.
    BranchMisses,
    /// Cycles at the TSC's rate while not halted.
    RefCycles,
}

impl fmt::Display for Architectural {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cycles => "cycles",
            Self::Instructions => "instructions",
            Self::BusCycles => "bus-cycles",
            Self::CacheReferences => "cache-references",
            Self::CacheMisses => "cache-misses",
            Self::Branches => "branches",
            Self::BranchMisses => "branch-misses",
            Self::RefCycles => "ref-cycles",
        })
    }
}

/// An event, in whichever ring it happens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKind {
    /// Can be counted on either vendor's hardware.
    Architectural(Architectural),
    /// One of Linux's other generic events, by its number. The host's kernel says what it means.
    Generic(u8),
    /// One of Linux's cache events, likewise: the cache, operation and result, a byte each.
    Cache(u32),
    /// Has a meaning only on its own vendor's hardware.
    Raw {
        /// Whose encoding this is.
        vendor: Vendor,
        /// The event, unit mask, edge, invert and counter mask of the select register.
        config: u64,
    },
}

const GENERIC: [(u8, &str); 4] = [
    (2, "cache-references"),
    (3, "cache-misses"),
    (7, "stalled-cycles-frontend"),
    (8, "stalled-cycles-backend"),
];
const CACHES: [&str; 7] = [
    "L1-dcache",
    "L1-icache",
    "LLC",
    "dTLB",
    "iTLB",
    "branch",
    "node",
];
/// By operation and result.
const ACCESSES: [[&str; 2]; 3] = [
    ["loads", "load-misses"],
    ["stores", "store-misses"],
    ["prefetches", "prefetch-misses"],
];

fn generic_name(number: u8) -> Option<&'static str> {
    let known = GENERIC.iter().find(|(known, _)| *known == number);
    known.map(|(_, name)| *name)
}

fn cache_name(config: u32) -> Option<(&'static str, &'static str)> {
    let [cache, operation, result, 0] = config.to_le_bytes().map(usize::from) else {
        return None;
    };
    Some((CACHES.get(cache)?, ACCESSES.get(operation)?.get(result)?))
}

impl Architectural {
    /// Every one.
    pub const ALL: [Self; 8] = [
        Self::Cycles,
        Self::Instructions,
        Self::BusCycles,
        Self::CacheReferences,
        Self::CacheMisses,
        Self::Branches,
        Self::BranchMisses,
        Self::RefCycles,
    ];
}

impl EventKind {
    /// The events that have names, on this vendor's CPU.
    pub fn named(vendor: Vendor) -> impl Iterator<Item = Self> {
        use Architectural::{CacheMisses, CacheReferences};
        // AMD has no last-level events of its own, and Linux lends it the L2's.
        let architectural = (Architectural::ALL.into_iter()).filter(move |event| {
            vendor == Vendor::Intel || ![CacheReferences, CacheMisses].contains(event)
        });
        let caches = (0..CACHES.len() as u32).flat_map(|cache| {
            (0..6).map(move |access| Self::Cache(cache | (access / 2) << 8 | (access % 2) << 16))
        });
        (architectural.map(Self::Architectural))
            .chain(GENERIC.map(|(number, _)| Self::Generic(number)))
            .chain(caches)
    }

    /// Reads a name or `rHEX`, as `perf` does. A raw encoding of a named event is that event.
    pub fn parse(text: &str, vendor: Vendor) -> Option<Self> {
        let text = text.to_ascii_lowercase();
        let name = match &*text {
            "cpu-cycles" => "cycles",
            "branch-instructions" => "branches",
            name => name,
        };
        if let Some(digits) = name.strip_prefix('r')
            && let Ok(config) = u64::from_str_radix(digits.trim_start_matches("0x"), 16)
        {
            return crate::model::raw_event(vendor, config);
        }
        Self::named(vendor).find(|kind| kind.to_string().eq_ignore_ascii_case(name))
    }

    /// What a select register of this vendor's has for it, if we know.
    pub fn encoding(self, vendor: Vendor) -> Option<u64> {
        match self {
            Self::Architectural(event) => {
                let known = crate::model::known_events(vendor)
                    .iter()
                    .find(|(known, _)| *known == event);
                known.map(|&(_, encoding)| encoding)
            }
            Self::Raw {
                vendor: own,
                config,
            } => (own == vendor).then_some(config),
            Self::Generic(_) | Self::Cache(_) => None,
        }
    }

    pub(crate) fn generic(number: u64) -> Option<Self> {
        let number = number.try_into().ok()?;
        generic_name(number).map(|_| Self::Generic(number))
    }

    pub(crate) fn cache(config: u64) -> Option<Self> {
        let config = config.try_into().ok()?;
        cache_name(config).map(|_| Self::Cache(config))
    }
}

bitflags::bitflags! {
    /// The guest's privilege levels.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Rings: u8 {
        /// Ring 0.
        const KERNEL = 1;
        /// Rings 1 to 3.
        const USER = 2;
    }
}

impl Rings {
    /// The class of a privilege level.
    pub fn of(level: u8) -> Self {
        if level == 0 { Self::KERNEL } else { Self::USER }
    }
}

/// An event and the rings in which it counts. Displays as `perf` spells it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    /// What happens.
    pub kind: EventKind,
    /// Where it counts; never empty.
    pub rings: Rings,
}

impl Event {
    /// Reads what [`Display`](fmt::Display) writes.
    pub fn parse(text: &str, vendor: Vendor) -> Option<Self> {
        let (name, rings) = match text.split_once(':') {
            Some((name, "u")) => (name, Rings::USER),
            Some((name, "k")) => (name, Rings::KERNEL),
            _ => (text, Rings::all()),
        };
        EventKind::parse(name, vendor).map(|kind| Self { kind, rings })
    }

    pub(crate) fn is_instructions(self) -> bool {
        self.kind == EventKind::Architectural(Architectural::Instructions)
    }

    pub(crate) fn is_credited_in(self, ring: Rings) -> bool {
        let count = (self.within(Retired::ONE)).or(BranchCounts::default().count_of(self.kind));
        self.rings.contains(ring) && count.is_some()
    }

    /// How often it happened in these instructions, if a follower can know that.
    pub(crate) fn within(self, retired: Retired) -> Option<u64> {
        match self.kind {
            EventKind::Architectural(Architectural::Instructions) => Some(retired.instructions),
            EventKind::Architectural(Architectural::Branches) => Some(retired.branches),
            _ => None,
        }
    }
}

impl fmt::Display for EventKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Architectural(event) => write!(f, "{event}"),
            Self::Generic(number) => f.write_str(generic_name(number).unwrap_or("?")),
            Self::Cache(config) => {
                let (cache, access) = cache_name(config).unwrap_or(("?", "?"));
                write!(f, "{cache}-{access}")
            }
            Self::Raw { config, .. } => write!(f, "r{config:x}"),
        }
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.kind)?;
        f.write_str(match self.rings {
            Rings::USER => ":u",
            Rings::KERNEL => ":k",
            _ => "",
        })
    }
}
