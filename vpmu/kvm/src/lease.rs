//! Holds a VM to its lease, and reports the VM's usage to the lease.

use std::sync::Arc;
use std::sync::atomic::{
    AtomicI32, AtomicU64,
    Ordering::{Relaxed, SeqCst},
};
use std::time::{Duration, Instant};

use nix::unistd::{Pid, gettid};
use serde::{Deserialize, Serialize};
use vpmu_core::{Allowance, Consumption, InterruptPool};
use vpmu_lease::protocol::NoticeKind;
use vpmu_lease::{Holder, Lease, Terms, Usage};

use crate::native::Native;
use crate::{host, kick};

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
struct VcpuTotals {
    /// The vCPU's thread, or zero until that has started.
    thread: AtomicI32,
    counter_microseconds: AtomicU64,
    samples: AtomicU64,
    drops: AtomicU64,
    denials: AtomicU64,
}

struct Account {
    vcpus: Vec<VcpuTotals>,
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
        let of_vcpus = self.vcpus.iter().map(|usage| Usage {
            counter_microseconds: usage.counter_microseconds.load(Relaxed),
            samples: usage.samples.load(Relaxed),
            drops: usage.drops.load(Relaxed),
            denials: usage.denials.load(Relaxed),
        });
        of_vcpus.fold(own, Usage::plus)
    }

    fn hear(&self, before: &Terms, now: &Terms) {
        (self.pool).set_rate(now.samples_per_second.unwrap_or(f64::INFINITY));
        if !before.allow_the_same(now) {
            let threads = self.vcpus.iter().map(|vcpu| vcpu.thread.load(SeqCst));
            (threads.filter(|&thread| thread != 0))
                .for_each(|thread| kick::kick(Pid::from_raw(thread)));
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

/// A VM's lease.
pub(crate) struct VmLease {
    pub(crate) lease: Arc<Lease>,
    account: Arc<Account>,
}

impl VmLease {
    pub(crate) fn new(lease: Arc<Lease>, vcpus: u8, native: Option<Arc<Native>>) -> Self {
        let account = Arc::new(Account {
            vcpus: (0..vcpus).map(|_| VcpuTotals::default()).collect(),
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

/// One vCPU's side of the lease. It never waits for the broker, and takes a lock only for new terms.
pub(crate) struct VcpuLease<'a> {
    pub(crate) lease: &'a Lease,
    pool: &'a Arc<InterruptPool>,
    usage: &'a VcpuTotals,
    seen: Option<(u64, Arc<Terms>)>,
    /// When the terms must be looked at again, whatever has become of the lease's thread.
    pub(crate) due: Option<Instant>,
}

impl<'a> VcpuLease<'a> {
    /// Must be called on the vCPU's thread, which new terms will then kick.
    pub(crate) fn new(vm: &'a VmLease, vcpu: u16) -> Self {
        let usage = &vm.account.vcpus[usize::from(vcpu)];
        usage.thread.store(gettid().as_raw(), SeqCst);
        Self {
            lease: &vm.lease,
            pool: &vm.account.pool,
            usage,
            seen: None,
            due: None,
        }
    }

    /// The allowance, if it has changed.
    #[inline]
    pub(crate) fn new_allowance(&mut self, now: Instant) -> Option<Allowance> {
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
            ..terms.allowance(host::vendor())
        })
    }

    pub(crate) fn record_usage(&self, totals: Consumption, new_samples: u64) {
        let usage = self.usage;
        (usage.counter_microseconds).store(totals.counter_time.as_micros() as u64, Relaxed);
        usage
            .samples
            .store(usage.samples.load(Relaxed) + new_samples, Relaxed);
        usage.drops.store(totals.held_back, Relaxed);
        usage.denials.store(totals.denials, Relaxed);
    }
}
