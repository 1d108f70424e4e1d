//! What a vCPU has waited, and what its VM exits have cost.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The reason of a VM exit that was not recorded.
pub const UNKNOWN_EXIT: &str = "unknown";

/// A reason as we show it, given KVM's name for it.
pub fn plain_exit_name(name: &str) -> String {
    name.to_lowercase().replace(' ', "_")
}

/// A vCPU's running totals, from the host module's switch records.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Switches {
    /// Nanoseconds in the guest.
    pub guest: u64,
    /// Nanoseconds on a CPU, outside the guest.
    pub hypervisor: u64,
    /// Nanoseconds for which it could have run, and waited for a CPU.
    pub stolen: u64,
    /// How often it lost its CPU while it could have run on.
    pub preemptions: u64,
    /// How often it moved to another CPU.
    pub migrations: u64,
    /// Records that found the ring full. The other totals are then short.
    pub lost: u64,
    /// By reason.
    pub exits: BTreeMap<String, ExitCost>,
}

impl Switches {
    /// What has been added since these were `earlier`.
    pub fn since(&self, earlier: &Self) -> Self {
        let growth = |field: fn(&Self) -> u64| field(self).saturating_sub(field(earlier));
        let exits = self.exits.iter().map(|(reason, cost)| {
            let before = earlier.exits.get(reason).copied().unwrap_or_default();
            let cost = ExitCost {
                count: cost.count.saturating_sub(before.count),
                nanoseconds: cost.nanoseconds.saturating_sub(before.nanoseconds),
            };
            (reason.clone(), cost)
        });
        Self {
            guest: growth(|totals| totals.guest),
            hypervisor: growth(|totals| totals.hypervisor),
            stolen: growth(|totals| totals.stolen),
            preemptions: growth(|totals| totals.preemptions),
            migrations: growth(|totals| totals.migrations),
            lost: growth(|totals| totals.lost),
            exits: exits.filter(|(_, cost)| cost.count > 0).collect(),
        }
    }
}

/// The exits of one reason.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExitCost {
    /// How many there were.
    pub count: u64,
    /// The time on a CPU from each to the next entry.
    pub nanoseconds: u64,
}
