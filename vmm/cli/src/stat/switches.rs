//! What the host's module saw of a vCPU in one interval.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;
use vpmu_profile::recording::Switches;

const REASONS_SHOWN: usize = 4;

pub(super) const HEADINGS: [&str; 8] = [
    "VM",
    ">VCPU",
    ">GUEST",
    ">HYPERVISOR",
    ">STOLEN",
    ">PREEMPTED",
    ">MOVED",
    "DEAREST EXITS, AND THE COST OF ONE",
];

/// Times are in seconds.
#[derive(Serialize)]
pub(super) struct Switching {
    guest: f64,
    hypervisor: f64,
    stolen: f64,
    preemptions: u64,
    migrations: u64,
    pub(super) lost: u64,
    exits: BTreeMap<String, Cost>,
}

#[derive(Serialize)]
struct Cost {
    count: u64,
    seconds: f64,
}

impl Switching {
    pub(super) fn between(now: &Switches, earlier: &Switches) -> Self {
        let seconds = |nanoseconds| Duration::from_nanos(nanoseconds).as_secs_f64();
        let growth = now.since(earlier);
        let exits = growth.exits.into_iter().map(|(reason, cost)| {
            let (count, seconds) = (cost.count, seconds(cost.nanoseconds));
            (reason, Cost { count, seconds })
        });
        Self {
            guest: seconds(growth.guest),
            hypervisor: seconds(growth.hypervisor),
            stolen: seconds(growth.stolen),
            preemptions: growth.preemptions,
            migrations: growth.migrations,
            lost: growth.lost,
            exits: exits.collect(),
        }
    }

    pub(super) fn cells(&self, vm: String, vcpu: usize) -> [String; HEADINGS.len()] {
        let mut exits: Vec<_> = self.exits.iter().collect();
        exits.retain(|(_, cost)| cost.seconds > 0.0);
        exits.sort_by(|(_, a), (_, b)| b.seconds.total_cmp(&a.seconds));

        let dearest = exits.iter().take(REASONS_SHOWN).map(|(reason, cost)| {
            format!("{reason} {:.1}us", 1e6 * cost.seconds / cost.count as f64)
        });
        [
            vm,
            vcpu.to_string(),
            format!("{:.3}s", self.guest),
            format!("{:.3}s", self.hypervisor),
            format!("{:.3}s", self.stolen),
            self.preemptions.to_string(),
            self.migrations.to_string(),
            dearest.collect::<Vec<_>>().join(", "),
        ]
    }
}
