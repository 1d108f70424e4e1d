//! Holds a machine to its lease, and tells the lease what the machine has used.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use vpmu_core::{Allowance, Consumption, InterruptPool, Vendor};
use vpmu_lease::protocol::NoticeKind;
use vpmu_lease::{Holder, Introspect, Lease, Terms, Usage};

use crate::vcpu::orders::Mailbox;
use crate::vpmu::Native;

/// How often a vCPU whose terms have lapsed looks for new ones.
const WHILE_LAPSED: Duration = Duration::from_millis(500);

/// A VM's lease, as `ps` shows it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeaseStatus {
    /// Whose VM it is. It is empty if the broker has never said.
    pub tenant: String,
    /// How many counters may run on each vCPU.
    pub counters: u8,
    /// Which limit has taken counters from it.
    pub shortfall: Option<String>,
    /// Whether the broker is there.
    pub connected: bool,
}

/// One vCPU's totals, on a cache line that no other writes to.
#[derive(Default)]
#[repr(align(128))]
struct Tab {
    counter_microseconds: AtomicU64,
    samples: AtomicU64,
    drops: AtomicU64,
    denials: AtomicU64,
}

struct Account {
    vcpus: Vec<(Mailbox, Tab)>,
    pool: Arc<InterruptPool>,
    refused_profilers: AtomicU64,
    native: Option<Arc<Native>>,
}

impl Holder for Account {
    fn usage(&self) -> Usage {
        let own = Usage {
            denials: self.refused_profilers.load(Relaxed),
            ..Usage::default()
        };
        let of_vcpus = self.vcpus.iter().map(|(_, tab)| Usage {
            counter_microseconds: tab.counter_microseconds.load(Relaxed),
            samples: tab.samples.load(Relaxed),
            drops: tab.drops.load(Relaxed),
            denials: tab.denials.load(Relaxed),
        });
        of_vcpus.fold(own, Usage::plus)
    }

    fn hear(&self, before: &Terms, now: &Terms) {
        (self.pool).set_rate(now.samples_per_second.unwrap_or(f64::INFINITY));
        if !before.allow_the_same(now) {
            self.vcpus.iter().for_each(|(vcpu, _)| vcpu.kick());
        }
        let has_budget = |terms: &Terms| terms.samples_per_second.is_some();
        if let Some(native) = &self.native
            && (!before.allow_the_same(now) || has_budget(before) != has_budget(now))
            && let Err(error) = native.enforce(now)
        {
            log::error!("the new quota is not in force: {error}");
        }
        let counters = match now.counters {
            0 => "no counters".into(),
            1 => "1 counter".into(),
            counters => format!("{counters} counters"),
        };
        match &now.shortfall {
            _ if before.counters == now.counters => {}
            Some(why) => log::warn!(
                "the guest now has {counters}: {}",
                why.escape_default().to_string().replace("\\'", "'")
            ),
            None if before.shortfall.is_some() => log::info!("the guest has its {counters} again"),
            None => {}
        }
    }
}

/// A machine's lease.
#[derive(Clone)]
pub(crate) struct Tenancy {
    pub(crate) lease: Arc<Lease>,
    account: Arc<Account>,
}

/// The vendor whose raw events a policy means.
pub(crate) fn vendor() -> Vendor {
    vpmu_source::host_vendor().unwrap_or(Vendor::Intel)
}

impl Tenancy {
    pub(crate) fn new(lease: Arc<Lease>, vcpus: &[Mailbox], native: Option<Arc<Native>>) -> Self {
        let account = Arc::new(Account {
            vcpus: vcpus
                .iter()
                .map(|vcpu| (vcpu.clone(), Tab::default()))
                .collect(),
            pool: Arc::new(InterruptPool::new(Instant::now())),
            refused_profilers: AtomicU64::new(0),
            native,
        });
        lease.hand_to(account.clone());
        let terms = lease.terms();
        account.hear(&terms, &terms);
        Self { lease, account }
    }

    pub(crate) fn status(&self) -> LeaseStatus {
        let terms = self.lease.terms();
        LeaseStatus {
            tenant: terms.tenant.clone(),
            counters: terms.counters,
            shortfall: terms.shortfall.clone(),
            connected: self.lease.is_connected(),
        }
    }

    pub(crate) fn refuse_profiler(&self, detail: String) {
        self.account.refused_profilers.fetch_add(1, Relaxed);
        self.lease.notice(NoticeKind::Denied, detail);
    }
}

/// How deeply the host may look into a machine with this lease, or with none.
pub(crate) fn introspect(tenancy: Option<&Tenancy>) -> Introspect {
    tenancy.map_or(Introspect::Full, |it| it.lease.terms().limits.introspect)
}

/// One vCPU's side of the lease. It never waits for the broker, and takes a lock only for news.
pub(crate) struct VcpuLease<'a> {
    pub(crate) lease: &'a Lease,
    pool: &'a Arc<InterruptPool>,
    tab: &'a Tab,
    seen: Option<(u64, Arc<Terms>)>,
    /// When the terms must be looked at again, whatever has become of the lease's thread.
    pub(crate) due: Option<Instant>,
}

impl<'a> VcpuLease<'a> {
    pub(crate) fn new(tenancy: &'a Tenancy, vcpu: u16) -> Self {
        Self {
            lease: &tenancy.lease,
            pool: &tenancy.account.pool,
            tab: &tenancy.account.vcpus[usize::from(vcpu)].1,
            seen: None,
            due: None,
        }
    }

    /// The allowance, if it has changed.
    #[inline]
    pub(crate) fn news(&mut self, now: Instant) -> Option<Allowance> {
        let generation = self.lease.generation();
        let is_known = self
            .seen
            .as_ref()
            .is_some_and(|(seen, _)| *seen == generation);
        if is_known && self.due.is_none_or(|due| now < due) {
            return None;
        }
        let terms = self.lease.terms();
        self.due = (self.lease.end_of(&terms)).or(is_known.then(|| now + WHILE_LAPSED));
        let before = self.seen.replace((generation, terms.clone()));
        (before.is_none_or(|(_, before)| !before.allow_the_same(&terms))).then(|| Allowance {
            pool: Some(self.pool.clone()),
            ..terms.allowance(vendor())
        })
    }

    pub(crate) fn account_for(&self, totals: Consumption, new_samples: u64) {
        let tab = self.tab;
        (tab.counter_microseconds).store(totals.counter_time.as_micros() as u64, Relaxed);
        tab.samples
            .store(tab.samples.load(Relaxed) + new_samples, Relaxed);
        tab.drops.store(totals.held_back, Relaxed);
        tab.denials.store(totals.denials, Relaxed);
    }
}
