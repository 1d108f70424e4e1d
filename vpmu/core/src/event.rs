//! What a counter counts, in terms that belong to neither vendor.

use std::fmt;

/// Whose PMU, or whose event encodings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
    /// Has a meaning only on its own vendor's hardware.
    Raw {
        /// Whose encoding this is.
        vendor: Vendor,
        /// The event, unit mask, edge, invert and counter mask of the select register.
        config: u64,
    },
}

bitflags::bitflags! {
    /// The guest's privilege levels.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            EventKind::Architectural(event) => write!(f, "{event}")?,
            EventKind::Raw { config, .. } => write!(f, "r{config:x}")?,
        }
        f.write_str(match self.rings {
            Rings::USER => ":u",
            Rings::KERNEL => ":k",
            _ => "",
        })
    }
}
