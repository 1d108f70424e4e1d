//! This host's leases, and the terms that the policy, the grants and the ledger give each.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use vpmu_core::MAX_INTERRUPTS_PER_SECOND;
use vpmu_lease::protocol::{TenantView, VmView};
use vpmu_lease::{Limits, Terms, Usage};

use crate::caller::Caller;
use crate::grants::Want;
use crate::ledger::{Ledger, today};
use crate::policy::Policy;
use crate::shares::{Claim, coarse, share};
use crate::vms::Vms;

/// How long a report stands for what a VM is doing.
const MEMORY: Duration = Duration::from_secs(2);
/// Reports come this often, at most.
const SHORTEST_REPORT: Duration = Duration::from_millis(250);
/// The part of the host's interrupts that is kept for guests which are not sampling.
const FOR_THE_IDLE: f64 = 0.04;

pub(crate) struct Lease {
    pub(crate) caller: Rc<Caller>,
    pub(crate) vcpus: u8,
    /// The counters that its guest is shown.
    pub(crate) size: u8,
    /// While it waits for its first counters: with fewer than this it would rather have none.
    pub(crate) least: u8,
    /// How many of them `fleet_counters` covers, if the tenant has that limit.
    pub(crate) granted: u8,
    /// Its last stamp, which it took before this moment of ours.
    pub(crate) clock: (Duration, Instant),
    /// Interrupts a second, as of `clock`.
    demand: f64,
    rate: Option<f64>,
    sent: Option<Allotment>,
    pub(crate) has_news: Rc<Notify>,
}

impl Lease {
    pub(crate) fn new(caller: Rc<Caller>, vcpus: u8) -> Self {
        Self {
            size: 0,
            least: 0,
            granted: 0,
            clock: (Duration::ZERO, Instant::now()),
            demand: 0.0,
            rate: None,
            sent: None,
            has_news: Rc::default(),
            caller,
            vcpus,
        }
    }

    pub(crate) fn hear(&mut self, stamp: Duration, usage: Usage, now: Instant) {
        let interval = (now - self.clock.1).clamp(SHORTEST_REPORT, MEMORY);
        self.demand = match usage.drops {
            // Half of the last, since a slow guest is not held back in every interval.
            0 => (1.5 * usage.samples as f64 / interval.as_secs_f64()).max(self.demand / 2.0),
            _ => f64::from(MAX_INTERRUPTS_PER_SECOND) * f64::from(self.vcpus),
        };
        self.clock = (stamp, now);
    }

    fn wanted(&self, tenant: Option<&TenantView>) -> u8 {
        let tenant = tenant.filter(|tenant| self.caller.may_act_for(tenant));
        let most = tenant.map_or(0, |tenant| tenant.limits.counters.unwrap_or(u32::MAX));
        most.min(self.size.into()) as u8
    }

    pub(crate) fn units(&self, counters: u8) -> u32 {
        u32::from(counters) * u32::from(self.vcpus)
    }
}

/// One tenant's part of this host.
#[derive(Default)]
pub(crate) struct Holding {
    /// Oldest first.
    pub(crate) leases: BTreeMap<u64, Lease>,
    pub(crate) vms: Vms,
    /// What the last broker granted to VMs that have not come back, and may still be using it.
    pub(crate) inherited: u32,
    /// What etcd has for this host. `None` after a write that may or may not have happened.
    pub(crate) published: Option<u32>,
    pub(crate) turn: Rc<tokio::sync::Mutex<()>>,
}

impl Holding {
    pub(crate) fn units(&self) -> u32 {
        let leases = self.leases.values();
        self.inherited + leases.map(|lease| lease.units(lease.granted)).sum::<u32>()
    }

    pub(crate) fn wants(&self, tenant: Option<&TenantView>) -> Vec<Want> {
        let is_limited = tenant.is_some_and(|tenant| tenant.limits.fleet_counters.is_some());
        let want = |lease: &Lease| Want {
            vcpus: lease.vcpus,
            held: lease.granted,
            wanted: if is_limited { lease.wanted(tenant) } else { 0 },
            least: lease.least,
        };
        self.leases.values().map(want).collect()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Shortfall {
    Disowned,
    Spent,
    Cut,
    Fleet,
}

/// The part of a lease's terms that changes, in a form that is quick to compare.
#[derive(Clone, Copy, PartialEq)]
struct Allotment {
    revision: u64,
    counters: u8,
    shortfall: Option<Shortfall>,
    rate: Option<f64>,
    until: Option<Instant>,
}

/// What all of a tenant's leases have in common just now.
struct Standing<'a> {
    tenant: Option<&'a TenantView>,
    is_spent: bool,
    revision: u64,
    honoured_until: Option<Instant>,
    has_budget: bool,
}

impl Standing<'_> {
    fn allot(&self, lease: &Lease) -> Allotment {
        let wanted = lease.wanted(self.tenant);
        let is_limited = self
            .tenant
            .is_some_and(|it| it.limits.fleet_counters.is_some());
        let (counters, shortfall) = match self.tenant {
            tenant if !tenant.is_some_and(|it| lease.caller.may_act_for(it)) => {
                (0, Some(Shortfall::Disowned))
            }
            _ if self.is_spent && lease.size > 0 => (0, Some(Shortfall::Spent)),
            _ if is_limited && lease.granted < wanted => (lease.granted, Some(Shortfall::Fleet)),
            _ => (wanted, (wanted < lease.size).then_some(Shortfall::Cut)),
        };
        Allotment {
            revision: self.revision,
            rate: self.has_budget.then(|| lease.rate.unwrap_or(0.0)),
            until: self.honoured_until.filter(|_| is_limited && counters > 0),
            counters,
            shortfall,
        }
    }
}

#[derive(Default)]
pub(crate) struct Rules {
    pub(crate) policy: Policy,
    pub(crate) revision: u64,
    pub(crate) ledger: Ledger,
    /// In a fleet: until when etcd is sure to keep our grants.
    pub(crate) honoured_until: Option<Instant>,
}

impl Rules {
    pub(crate) fn is_spent(&self, name: &str, limits: &Limits) -> bool {
        limits.counter_hours_per_day.is_some_and(|hours| {
            let day = today();
            self.ledger.account(name, day).on(day).counter_microseconds as f64 >= hours * 3.6e9
        })
    }

    fn standing(&self, name: &str) -> Standing<'_> {
        let tenant = self.policy.tenants.get(name);
        Standing {
            is_spent: tenant.is_some_and(|tenant| self.is_spent(name, &tenant.limits)),
            revision: self.revision,
            honoured_until: self.honoured_until,
            has_budget: self.policy.host.samples_per_second.is_some(),
            tenant,
        }
    }
}

#[derive(Default)]
pub(crate) struct Book {
    pub(crate) rules: Rules,
    pub(crate) holdings: BTreeMap<String, Holding>,
}

impl Book {
    pub(crate) fn lease(&mut self, tenant: &str, id: u64) -> Option<&mut Lease> {
        self.holdings.get_mut(tenant)?.leases.get_mut(&id)
    }

    /// How many leases a tenant has here, and their counters times their vCPUs.
    pub(crate) fn held_by(&self, name: &str) -> (u32, u32) {
        let standing = self.rules.standing(name);
        let leases = self
            .holdings
            .get(name)
            .into_iter()
            .flat_map(|it| it.leases.values());
        leases.fold((0, 0), |(count, units), lease| {
            (
                count + 1,
                units + lease.units(standing.allot(lease).counters),
            )
        })
    }

    /// A tenant's VMs that run here, or ended less than `memory` ago.
    pub(crate) fn vms_of(&self, name: &str, memory: Duration) -> BTreeMap<String, VmView> {
        let (standing, mut views) = (self.rules.standing(name), BTreeMap::new());
        let Some(holding) = self.holdings.get(name) else {
            return views;
        };
        for (vm, account) in &holding.vms.0 {
            if account.ended.is_none_or(|at| at.elapsed() < memory) {
                let view: &mut VmView = views.entry(vm.clone()).or_default();
                let leases = (account.leases.iter()).filter_map(|id| holding.leases.get(id));
                view.counters = leases.map(|it| it.units(standing.allot(it).counters)).sum();
                (view.total, view.is_running) = (account.total, account.ended.is_none());
            }
        }
        views
    }

    /// The lease's terms, which are taken to have been sent.
    pub(crate) fn terms(&mut self, name: &str, id: u64) -> Option<Terms> {
        let lease = self.holdings.get_mut(name)?.leases.get_mut(&id)?;
        let standing = self.rules.standing(name);
        let allotment = *lease.sent.insert(standing.allot(lease));
        let (Some(tenant), false) = (
            standing.tenant,
            allotment.shortfall == Some(Shortfall::Disowned),
        ) else {
            let why = format!("{} may no longer act for {name}", lease.caller.name());
            return Some(Terms::none(name, why));
        };
        let limits = tenant.limits.clone();
        let (stamp, stamped_by) = lease.clock;
        Some(Terms {
            tenant: name.into(),
            counters: allotment.counters,
            shortfall: allotment.shortfall.map(|shortfall| match shortfall {
                Shortfall::Spent => spent(name, &limits),
                Shortfall::Fleet => fleet_is_full(name, &limits),
                Shortfall::Cut | Shortfall::Disowned => too_many(name, &limits),
            }),
            host_counters: self.rules.policy.host.counters,
            samples_per_second: allotment.rate,
            until: (allotment.until)
                .map(|until| stamp.saturating_add(until.saturating_duration_since(stamped_by))),
            limits,
        })
    }

    /// Wakes the connection of each lease whose terms have changed.
    pub(crate) fn spread_news(&self) {
        for (name, holding) in &self.holdings {
            let standing = self.rules.standing(name);
            let has_changed =
                |lease: &&Lease| lease.sent.is_some_and(|sent| sent != standing.allot(lease));
            (holding.leases.values().filter(has_changed))
                .for_each(|lease| lease.has_news.notify_one());
        }
    }

    /// Shares the host's interrupts out among the tenants, and each one's among its VMs.
    pub(crate) fn share_interrupts(&mut self, now: Instant) {
        let Some(budget) = self.rules.policy.host.samples_per_second.map(f64::from) else {
            return;
        };
        let leases: usize = self.holdings.values().map(|it| it.leases.len()).sum();
        let floor = FOR_THE_IDLE * budget / leases as f64;
        let (mut tenants, mut vms) = (Vec::new(), Vec::new());
        for (name, holding) in &self.holdings {
            let standing = self.rules.standing(name);
            let limits = standing.tenant.map(|tenant| &tenant.limits);
            let each = limits
                .and_then(|limits| limits.samples_per_second)
                .unwrap_or(u32::MAX);
            let claims = Vec::from_iter(holding.leases.values().map(|lease| {
                let weight = f64::from(u8::from(standing.allot(lease).counters > 0 && each > 0));
                let recent = if now - lease.clock.1 < MEMORY {
                    lease.demand
                } else {
                    0.0
                };
                let demand = weight
                    * recent
                        .max(floor)
                        .min(f64::from(each) * f64::from(lease.vcpus));
                Claim { weight, demand }
            }));
            let demand: f64 = claims.iter().map(|claim| claim.demand).sum();
            let weight = limits
                .filter(|_| demand > 0.0)
                .map_or(0, |limits| limits.weight)
                .into();
            tenants.push(Claim { weight, demand });
            vms.push(claims);
        }
        for ((holding, part), claims) in self
            .holdings
            .values_mut()
            .zip(share(budget, &tenants))
            .zip(vms)
        {
            for (lease, rate) in holding.leases.values_mut().zip(share(part, &claims)) {
                lease.rate = Some(coarse(rate));
            }
        }
    }
}

pub(crate) fn too_many(name: &str, limits: &Limits) -> String {
    format!(
        "{name}'s quota is counters = {}",
        limits.counters.unwrap_or(u32::MAX)
    )
}

pub(crate) fn spent(name: &str, limits: &Limits) -> String {
    let hours = limits.counter_hours_per_day.unwrap_or_default();
    format!("{name} has used up its counter_hours_per_day = {hours}, until 00:00 UTC")
}

pub(crate) fn fleet_is_full(name: &str, limits: &Limits) -> String {
    let most = limits.fleet_counters.unwrap_or(u32::MAX);
    format!("too few of {name}'s fleet_counters = {most} are free")
}
