//! What a tenant may have, what one VM has been granted, and what it has used.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use vpmu_core::{Allowance, EventKind, MAX_INTERRUPTS_PER_SECOND, Vendor};

/// A tenant's limits. `None` is no limit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Limits {
    /// Counters that may run at once on each vCPU.
    pub counters: Option<u32>,
    /// What they may count.
    pub events: Events,
    /// Overflow interrupts for each vCPU.
    pub samples_per_second: Option<u32>,
    /// Whether guests may trace their branches.
    pub bts: bool,
    /// Its share of the host's overflow interrupts, against other tenants' weights.
    pub weight: u32,
    /// What the host's profiler may read.
    pub introspect: Introspect,
    /// Counters times vCPUs, over all its VMs on all hosts.
    pub fleet_counters: Option<u32>,
    /// The time for which its counters may run in one day of UTC.
    pub counter_hours_per_day: Option<f64>,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            counters: None,
            events: Events::Tier(Tier::All),
            samples_per_second: None,
            bts: true,
            weight: 1,
            introspect: Introspect::Full,
            fleet_counters: None,
            counter_hours_per_day: None,
        }
    }
}

/// How deeply the host's profiler may look into a guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Introspect {
    /// Not at all: samples have only their state.
    None,
    /// At its kernel's stacks, but at no process.
    Kernel,
    /// At everything, its branches too.
    Full,
}

impl Introspect {
    /// Each, with its name.
    pub const NAMES: [(&str, Self); 3] = [
        ("none", Self::None),
        ("kernel", Self::Kernel),
        ("full", Self::Full),
    ];
}

impl fmt::Display for Introspect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::NAMES[*self as usize].0)
    }
}

/// A set of events.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Events {
    /// One of ours.
    Tier(Tier),
    /// As `perf` spells them. Raw ones are in the encoding of the host's vendor.
    List(Vec<String>),
}

/// Each tier includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Tier {
    /// Cycles, instructions, branches and their misses.
    Architectural,
    /// Also stalls and kinds of branch, but no cache's events.
    Standard,
    /// Every event.
    All,
}

impl Tier {
    /// Each, with its name.
    pub const NAMES: [(&str, Self); 3] = [
        ("architectural", Self::Architectural),
        ("standard", Self::Standard),
        ("all", Self::All),
    ];
}

const ARCHITECTURAL: &str = "cycles instructions branches branch-misses ref-cycles bus-cycles";
const STANDARD: &str =
    "stalled-cycles-frontend stalled-cycles-backend branch-loads branch-load-misses";
/// Conditional branches before and since Ice Lake, calls, returns, taken ones and far ones.
const STANDARD_INTEL: &str = "r1c4 r11c4 r2c4 r8c4 r20c4 r40c4";
/// Conditional branches, taken ones, returns and far ones; then stalls before Zen, on Zen 1, and since.
const STANDARD_AMD: &str = "rd1 rc4 rc8 rc6 rd0 r287 r187 ra9";

impl Events {
    /// Its members on this vendor's CPU. `None` is every event.
    pub fn resolve(&self, vendor: Vendor) -> Option<Arc<[EventKind]>> {
        let raw = match vendor {
            Vendor::Intel => STANDARD_INTEL,
            Vendor::Amd => STANDARD_AMD,
        };
        let lists = match self {
            Self::Tier(Tier::All) => return None,
            Self::Tier(Tier::Standard) => vec![ARCHITECTURAL, STANDARD, raw],
            Self::Tier(Tier::Architectural) => vec![ARCHITECTURAL],
            Self::List(names) => names.iter().map(String::as_str).collect(),
        };
        let names = lists.into_iter().flat_map(str::split_whitespace);
        Some(
            names
                .filter_map(|name| EventKind::parse(name, vendor))
                .collect(),
        )
    }
}

impl fmt::Display for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tier(tier) => f.write_str(Tier::NAMES[*tier as usize].0),
            Self::List(names) if names.is_empty() => f.write_str("none"),
            Self::List(names) => f.write_str(&names.join(",")),
        }
    }
}

/// What one VM may have just now.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Terms {
    /// Whose VM it is.
    pub tenant: String,
    /// The tenant's limits.
    pub limits: Limits,
    /// Counters that may run at once on each vCPU. It is less than the limit if others bind.
    pub counters: u8,
    /// Which limit has taken counters from it since it started.
    pub shortfall: Option<String>,
    /// Physical counters that each vCPU may hold.
    pub host_counters: Option<u32>,
    /// Its share of the host's overflow interrupts, for all its vCPUs together.
    pub samples_per_second: Option<f64>,
    /// When its counters must stop unless it has new terms, on the clock of its
    /// [stamps](crate::protocol::Request::Report).
    pub until: Option<Duration>,
}

impl Terms {
    /// Nothing at all, for this reason.
    pub fn none(tenant: &str, why: String) -> Self {
        Self {
            tenant: tenant.into(),
            limits: Limits {
                counters: Some(0),
                bts: false,
                introspect: Introspect::None,
                ..Limits::default()
            },
            counters: 0,
            shortfall: Some(why),
            host_counters: None,
            samples_per_second: None,
            until: None,
        }
    }

    /// Each vCPU's part, on a host of this vendor. The VMM adds the pool of interrupts.
    pub fn allowance(&self, vendor: Vendor) -> Allowance {
        let rate = self.limits.samples_per_second.unwrap_or(u32::MAX);
        Allowance {
            counters: self.counters,
            meters: (self.host_counters).map_or(u8::MAX, |most| most.try_into().unwrap_or(u8::MAX)),
            events: self.limits.events.resolve(vendor),
            interrupts_per_second: rate.min(MAX_INTERRUPTS_PER_SECOND),
            branch_trace: self.limits.bts,
            pool: None,
        }
    }

    /// Whether the two have the same [allowance](Self::allowance).
    pub fn allow_the_same(&self, other: &Self) -> bool {
        (&self.limits, self.counters, self.host_counters)
            == (&other.limits, other.counters, other.host_counters)
    }
}

/// What a VM or a tenant has used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    /// The time for which each counter ran, added up.
    pub counter_microseconds: u64,
    /// Overflow interrupts.
    pub samples: u64,
    /// Overflow interrupts that a limit held back, so that samples were late or lost.
    pub drops: u64,
    /// Refused VMs, events, counters, traces and profilers.
    pub denials: u64,
}

impl Usage {
    /// The sum.
    pub fn plus(self, other: Self) -> Self {
        self.zip(other, u64::saturating_add)
    }

    /// The growth since `earlier`.
    pub fn since(self, earlier: Self) -> Self {
        self.zip(earlier, u64::saturating_sub)
    }

    fn zip(self, other: Self, join: fn(u64, u64) -> u64) -> Self {
        Self {
            counter_microseconds: join(self.counter_microseconds, other.counter_microseconds),
            samples: join(self.samples, other.samples),
            drops: join(self.drops, other.drops),
            denials: join(self.denials, other.denials),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_top_tier_has_shared_caches() {
        for (vendor, for_rr, last_level) in [
            (Vendor::Intel, "r5101c4", "r412e"),
            (Vendor::Amd, "r5100d1", "r0964"),
        ] {
            let has = |tier, name| {
                let events = Events::Tier(tier).resolve(vendor);
                events
                    .is_none_or(|events| events.contains(&EventKind::parse(name, vendor).unwrap()))
            };
            assert!(has(Tier::Standard, for_rr) && !has(Tier::Architectural, for_rr));
            assert!(has(Tier::Architectural, "rc0"));
            for name in ["cache-misses", "cache-references", "LLC-loads", last_level] {
                assert!(has(Tier::All, name) && !has(Tier::Standard, name), "{name}");
            }
        }
    }
}
