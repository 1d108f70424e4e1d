//! The shape of a virtual PMU: whose it is, and which counters and events it has.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::event::{Architectural, EventKind, Vendor};
use crate::model::{amd, intel, lbr};

/// A counter, by its bit in the global control and status registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CounterId {
    General(u8),
    Fixed(u8),
}

impl CounterId {
    pub(crate) fn bit(self) -> u64 {
        match self {
            Self::General(index) => 1 << index,
            Self::Fixed(index) => 1 << (32 + index),
        }
    }
}

/// The layout of Intel's debug store area.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum BranchTrace {
    /// 64-bit words in every mode, which CPUID's DTES64 promises and Linux requires.
    Wide,
    /// 32-bit words outside long mode.
    ByMode,
}

/// The shape of a virtual PMU, which is the same on all of a VM's vCPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(remote = "Self")]
pub struct Layout {
    pub(crate) vendor: Vendor,
    pub(crate) general: u8,
    pub(crate) fixed: u8,
    /// CPUID.0AH:EBX: a set bit hides one of Intel's architectural events.
    pub(crate) hidden_events: u32,
    pub(crate) branch_trace: Option<BranchTrace>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) has_lbr: bool,
}

impl Serialize for Layout {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        Self::serialize(self, to)
    }
}

impl<'de> Deserialize<'de> for Layout {
    fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let layout = Self::deserialize(from)?;
        let largest = Self::new(layout.vendor, layout.general, |_| true);
        match layout.general == largest.general && layout.fixed <= largest.fixed {
            true => Ok(layout),
            false => Err(serde::de::Error::custom("no PMU has so many counters")),
        }
    }
}

impl Layout {
    /// The indices that RDPMC may have, with either vendor.
    pub const RDPMC_INDICES: &[RangeInclusive<u32>] = &[0..=7, 0x4000_0000..=0x4000_0002];

    /// How many general counters a model can have. Linux wants two of Intel's at least.
    pub fn general_range(vendor: Vendor) -> RangeInclusive<u8> {
        match vendor {
            Vendor::Intel => 2..=intel::MAX_GENERAL,
            Vendor::Amd => 1..=amd::MAX_GENERAL,
        }
    }

    /// A PMU that hides what its source cannot count, as far as the vendor's CPUID allows.
    /// `general` is clamped to [`Self::general_range`].
    pub fn new(vendor: Vendor, general: u8, countable: impl Fn(EventKind) -> bool) -> Self {
        let range = Self::general_range(vendor);
        let supports = |event| countable(EventKind::Architectural(event));
        let (fixed, hidden_events) = match vendor {
            Vendor::Amd => (0, 0),
            // Fixed counters can only be left off the end, and the last is ref-cycles.
            Vendor::Intel => (
                2 + u8::from(supports(Architectural::RefCycles)),
                (0..)
                    .zip(intel::EVENTS)
                    .filter(|&(_, (event, _))| !supports(event))
                    .fold(0, |hidden, (bit, _)| hidden | 1 << bit),
            ),
        };
        Self {
            vendor,
            general: general.clamp(*range.start(), *range.end()),
            fixed,
            hidden_events,
            branch_trace: None,
            has_lbr: false,
        }
    }

    /// The same with no more counters than `most`, or as few as it can have while it keeps
    /// `general` general ones.
    pub fn within(self, most: u8, general: u8) -> Self {
        let fewest = general
            .max(*Self::general_range(self.vendor).start())
            .min(self.general);
        let fixed = most.saturating_sub(fewest).max(1).min(self.fixed);
        Self {
            general: most.saturating_sub(fixed).clamp(fewest, self.general),
            fixed,
            ..self
        }
    }

    /// The same with a branch trace store, if it is Intel's. That takes a [follower](crate::Followed).
    pub fn with_branch_trace(self, format: BranchTrace) -> Self {
        let branch_trace = (self.vendor == Vendor::Intel).then_some(format);
        Self {
            branch_trace,
            ..self
        }
    }

    /// Whether IA32_MISC_ENABLE should offer BTS.
    pub fn has_branch_trace(&self) -> bool {
        self.branch_trace.is_some()
    }

    /// The same with last branch records, which also take a follower. Linux finds Intel's only on
    /// [Skylake](crate::Identity::Skylake).
    pub fn with_lbr(self) -> Self {
        Self {
            has_lbr: true,
            ..self
        }
    }

    /// Whether it has last branch records.
    pub fn has_lbr(&self) -> bool {
        self.has_lbr
    }

    /// Their registers, which the VMM must trap beside [`Self::msr_ranges`].
    pub fn lbr_msr_ranges(&self) -> &'static [RangeInclusive<u32>] {
        if self.has_lbr {
            lbr::msr_ranges(self.vendor)
        } else {
            &[]
        }
    }

    /// Whose PMU this is.
    pub fn vendor(&self) -> Vendor {
        self.vendor
    }

    /// The number of general counters.
    pub fn general(&self) -> u8 {
        self.general
    }

    /// The number of fixed counters.
    pub fn fixed(&self) -> u8 {
        self.fixed
    }

    /// The registers that the VMM must trap, both for reads and for writes.
    pub fn msr_ranges(&self) -> &'static [RangeInclusive<u32>] {
        match self.vendor {
            Vendor::Intel => intel::MSR_RANGES,
            Vendor::Amd => amd::MSR_RANGES,
        }
    }

    pub(crate) fn counter_ids(&self) -> impl Iterator<Item = CounterId> {
        let general = (0..self.general).map(CounterId::General);
        general.chain((0..self.fixed).map(CounterId::Fixed))
    }

    /// One bit for each counter, as in the global registers.
    pub(crate) fn counter_bits(&self) -> u64 {
        self.counter_ids().fold(0, |bits, id| bits | id.bit())
    }
}
