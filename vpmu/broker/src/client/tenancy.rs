//! What a VM asks. Its lease lasts as long as this does.

use std::cell::RefMut;
use std::rc::Rc;
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use vpmu_core::Event;
use vpmu_lease::protocol::{Applicant, Ask, Notice, NoticeKind, Reply};
use vpmu_lease::{Limits, Terms, Usage};

use super::{Outcome, reply};
use crate::audit::Entry;
use crate::book::{self, Holding, Lease};
use crate::broker::Broker;
use crate::caller::Caller;
use crate::ledger::today;
use crate::lender;
use crate::policy::Policy;

const LONGEST_NAME: usize = 63;
/// For each vCPU, over the life of a connection.
const MOST_LOANS: u32 = 512;

pub(super) struct Tenancy<'a> {
    broker: &'a Broker,
    id: u64,
    caller: Rc<Caller>,
    tenant: String,
    vm: String,
    has_news: Rc<Notify>,
    has_taken: bool,
    loans_left: u32,
}

fn choose_tenant(policy: &Policy, caller: &Caller, named: Option<&str>) -> Result<String, String> {
    let user = caller.name();
    let Some(name) = named.map(str::to_ascii_lowercase) else {
        let own = policy
            .tenants
            .iter()
            .filter(|(_, tenant)| caller.is_named_by(tenant));
        return match Vec::from_iter(own.map(|(name, _)| name.as_str()).take(8))[..] {
            [only] => Ok(only.into()),
            [] if caller.uid == 0 => {
                Err("name a tenant with --tenant; `tallyvm quota list` shows them".into())
            }
            [] => Err(format!(
                "{user} may act for no tenant; ask to be put in one's `users`"
            )),
            ref several => Err(format!(
                "choose one of {} with --tenant",
                several.join(", ")
            )),
        };
    };
    match policy.tenants.get(&name) {
        Some(tenant) if caller.may_act_for(tenant) => Ok(name),
        Some(_) => Err(format!(
            "{user} may not act for {name}; ask to be put in its `users`"
        )),
        None if caller.is_administrator() => Err(policy.no_such(&name)),
        // A suggestion would give others' names away.
        None => Err(Policy::default().no_such(&name) + "; `tallyvm quota list` shows yours"),
    }
}

impl<'a> Tenancy<'a> {
    pub(super) fn join(
        broker: &'a Broker,
        id: u64,
        caller: &Rc<Caller>,
        applicant: Applicant,
    ) -> Result<Self, String> {
        let Applicant { tenant, vm, vcpus } = applicant;
        if vcpus == 0 || vm.len() > LONGEST_NAME {
            return Err(format!(
                "a VM has vCPUs, and a name of at most {LONGEST_NAME} bytes"
            ));
        }
        let tenant = choose_tenant(
            &broker.book.borrow().rules.policy,
            caller,
            tenant.as_deref(),
        );
        let tenant = tenant.map_err(|why| broker.deny(caller.uid, None, Some(&vm), why))?;
        let lease = Lease::new(caller.clone(), vcpus);
        let has_news = lease.has_news.clone();
        let mut book = broker.book.borrow_mut();
        let unpublished = || Holding {
            published: Some(0),
            ..Holding::default()
        };
        let holding = book
            .holdings
            .entry(tenant.clone())
            .or_insert_with(unpublished);
        holding.leases.insert(id, lease);
        holding.vms.join(&vm, id);
        Ok(Self {
            caller: caller.clone(),
            has_taken: false,
            loans_left: MOST_LOANS * u32::from(vcpus),
            broker,
            id,
            tenant,
            vm,
            has_news,
        })
    }

    fn holding(&self) -> RefMut<'_, Holding> {
        RefMut::map(self.broker.book.borrow_mut(), |book| {
            book.holdings
                .get_mut(&self.tenant)
                .expect("holdings are never removed")
        })
    }

    fn lease(&self) -> RefMut<'_, Lease> {
        RefMut::map(self.holding(), |holding| {
            holding
                .leases
                .get_mut(&self.id)
                .expect("only its tenancy removes a lease")
        })
    }

    fn terms(&self) -> Option<Terms> {
        self.broker.book.borrow_mut().terms(&self.tenant, self.id)
    }

    fn limits(&self) -> Result<Limits, String> {
        let policy = &self.broker.book.borrow().rules.policy;
        choose_tenant(policy, &self.caller, Some(&self.tenant))?;
        Ok(policy.tenants[&self.tenant].limits.clone())
    }

    fn deny(&self, why: String) -> String {
        let denial = Usage {
            denials: 1,
            ..Usage::default()
        };
        self.holding().vms.add(&self.vm, denial);
        (self.broker).deny(self.caller.uid, Some(&self.tenant), Some(&self.vm), why)
    }

    pub(super) async fn news(&self) -> Option<Terms> {
        self.has_news.notified().await;
        self.terms()
    }

    pub(super) fn granted(&self) -> Outcome {
        let size = self.lease().size;
        reply(Reply::Granted {
            size,
            terms: self.terms().ok_or("the lease is gone")?,
        })
    }

    pub(super) async fn take(&mut self, ask: Ask) -> Outcome {
        if std::mem::replace(&mut self.has_taken, true) {
            return Err("a lease takes its counters once".into());
        }
        self.lease().clock = (ask.stamp, Instant::now());
        let limits = self.limits()?;
        match ask.resumed {
            Some(in_use) => self.resume(ask.wanted, in_use).await,
            None => self
                .admit(ask, &limits)
                .await
                .map_err(|why| self.deny(why))?,
        }
        self.granted()
    }

    /// Its guest has been shown `size` counters, and may get them all again later.
    async fn resume(&self, size: u8, in_use: u8) {
        let units = self.lease().units(in_use.min(size));
        let left = self.holding().inherited.checked_sub(units);
        if let Some(left) = left {
            self.holding().inherited = left;
            self.lease().granted = in_use.min(size);
        }
        self.lease().size = size;
        let _ = self.broker.settle(&self.tenant).await;
    }

    async fn admit(&self, ask: Ask, limits: &Limits) -> Result<(), String> {
        let (name, least) = (&self.tenant, ask.least);
        let most = limits
            .counters
            .unwrap_or(u32::MAX)
            .min(ask.wanted.max(least).into()) as u8;
        let too_many = |why| format!("{least} counters cannot be had: {why}; leave counters= out");
        if least > most {
            return Err(too_many(book::too_many(name, limits)));
        }
        if ask.needs_bts && !limits.bts {
            return Err(format!("{name}'s quota has bts = false; leave bts=on out"));
        }
        if least > 0 && self.broker.book.borrow().rules.is_spent(name, limits) {
            return Err(too_many(book::spent(name, limits)));
        }
        self.lease().size = most;
        if limits.fleet_counters.is_none() {
            return Ok(());
        }

        self.lease().least = least;
        let outcome = self.broker.settle(name).await;
        let mut lease = self.lease();
        (lease.size, lease.least) = (lease.granted, 0);
        match outcome {
            _ if lease.size >= least.max(1) || most == 0 => Ok(()),
            Err(error) => Err(format!(
                "{name}'s fleet_counters cannot be checked: {error}"
            )),
            Ok(()) if least > 0 => Err(too_many(book::fleet_is_full(name, limits))),
            Ok(()) => Err(book::fleet_is_full(name, limits)),
        }
    }

    pub(super) fn report(&self, stamp: Duration, usage: Usage) -> Outcome {
        self.lease().hear(stamp, usage, Instant::now());
        self.holding().vms.add(&self.vm, usage);
        (self.broker.book.borrow_mut().rules.ledger).add(&self.tenant, usage, today());
        Ok(None)
    }

    pub(super) fn notice(&self, notice: &Notice) -> Outcome {
        self.broker.audit.borrow_mut().record(Entry {
            event: match notice.kind {
                NoticeKind::Denied => "denied",
                NoticeKind::Profiled => "profiled",
                NoticeKind::Traced => "traced",
            },
            uid: self.caller.uid,
            tenant: Some(&self.tenant),
            vm: Some(&self.vm),
            detail: &notice.detail,
        });
        Ok(None)
    }

    fn borrow(&mut self) -> Result<(), String> {
        let left = self.loans_left.checked_sub(1);
        self.loans_left = left.ok_or("this VM has had as many events as it may")?;
        Ok(())
    }

    pub(super) async fn probe(&mut self) -> Outcome {
        self.borrow()?;
        reply(
            spawn_blocking(lender::describe)
                .await
                .map_err(|error| error.to_string())??,
        )
    }

    pub(super) async fn open(&mut self, thread: i32, name: &str) -> Outcome {
        self.borrow()?;
        let event = Event::parse(name, lender::vendor()).ok_or("there is no such event")?;
        let allowed = self.limits()?.events.resolve(lender::vendor());
        if self.lease().size == 0 || allowed.is_some_and(|allowed| !allowed.contains(&event.kind)) {
            return Err(self.deny(format!("{}'s quota does not allow {event}", self.tenant)));
        }
        let (uid, pid) = (self.caller.uid, self.caller.pid);
        let fd = spawn_blocking(move || lender::open(uid, pid, thread, event));
        Ok(Some((
            Reply::Opened,
            Some(fd.await.map_err(|error| error.to_string())??),
        )))
    }
}

impl Drop for Tenancy<'_> {
    fn drop(&mut self) {
        let mut holding = self.holding();
        holding.leases.remove(&self.id);
        holding.vms.leave(&self.vm, self.id, Instant::now());
    }
}
