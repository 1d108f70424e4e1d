//! What the broker does unasked. Each task is a task, so that etcd holds none of the others up.

use std::rc::Rc;
use std::time::{Duration, Instant};

use tokio::task::spawn_local;
use tokio::time::sleep;

use crate::Error;
use crate::book::{Book, Holding};
use crate::broker::Broker;
use crate::store::{Etcd, Renewal};

const TICK: Duration = Duration::from_millis(250);
/// With a VM's reports, this bounds the usage that a crash loses.
const BETWEEN_SAVES: Duration = Duration::from_secs(1);
/// Leases that have less than they want look for more once in so many ticks.
const TICKS_BETWEEN_LOOKS: u32 = 4;
/// A watch on a member that has been cut off can stay silent.
const LONGEST_WATCH: Duration = Duration::from_secs(3);
const RENEWALS_PER_LIFETIME: u32 = 6;

pub(crate) async fn start(broker: &Rc<Broker>) -> Result<(), Error> {
    if let Some(etcd) = &broker.store.fleet {
        renew(broker, etcd).await?;
        for (tenant, units) in etcd.inherit().await? {
            let mut book = broker.book.borrow_mut();
            let holding = book.holdings.entry(tenant).or_default();
            (holding.inherited, holding.published) = (units, Some(units));
        }
        spawn_local(keep_the_lease(broker.clone()));
        spawn_local(follow_the_policy(broker.clone()));
    }
    spawn_local(tend(broker.clone()));
    spawn_local(settle(broker.clone()));
    spawn_local(save(broker.clone()));
    Ok(())
}

/// Tells of a failure, and of its end, once each.
#[derive(Default)]
struct Trouble(bool);

impl Trouble {
    fn note<T>(&mut self, task: &str, outcome: Result<T, Error>) -> Option<T> {
        match (std::mem::replace(&mut self.0, outcome.is_err()), &outcome) {
            (false, Err(error)) => log::warn!("cannot {task}: {error}"),
            (true, Ok(_)) => log::info!("can {task} again"),
            _ => {}
        }
        outcome.ok()
    }
}

async fn tend(broker: Rc<Broker>) {
    loop {
        sleep(TICK).await;
        broker.audit.borrow_mut().tend(false);
        let mut book = broker.book.borrow_mut();
        book.share_interrupts(Instant::now());
        book.spread_news();
    }
}

async fn settle(broker: Rc<Broker>) {
    for tick in (0..TICKS_BETWEEN_LOOKS).cycle() {
        sleep(TICK).await;
        let unsettled = tenants(&broker, |book, name, holding| {
            holding.published != Some(holding.units())
                || tick == 0
                    && book
                        .rules
                        .policy
                        .tenants
                        .get(name)
                        .is_some_and(|it| it.limits.fleet_counters.is_some())
                    && !holding.leases.is_empty()
        });
        for tenant in unsettled {
            // The lease's task tells of etcd's absence.
            let _ = broker.settle(&tenant).await;
        }
    }
}

async fn save(broker: Rc<Broker>) {
    let mut trouble = Trouble::default();
    loop {
        sleep(BETWEEN_SAVES).await;
        trouble.note("store usage", broker.save_usage().await);
        let on_a_budget = tenants(&broker, |book, name, holding| {
            let tenant = book.rules.policy.tenants.get(name);
            !holding.leases.is_empty()
                && tenant.is_some_and(|it| it.limits.counter_hours_per_day.is_some())
        });
        for tenant in on_a_budget {
            if broker.read_usage(Some(&tenant)).await.is_err() {
                break;
            }
        }
    }
}

fn tenants(broker: &Broker, test: impl Fn(&Book, &str, &Holding) -> bool) -> Vec<String> {
    let book = broker.book.borrow();
    let chosen = book
        .holdings
        .iter()
        .filter(|(name, holding)| test(&book, name, holding));
    chosen.map(|(name, _)| name.clone()).collect()
}

async fn keep_the_lease(broker: Rc<Broker>) -> Option<()> {
    let etcd = broker.store.fleet.as_ref()?;
    // By then the last broker's terms have lapsed.
    let mut heirs_wait_until = Some(Instant::now() + etcd.lifetime);
    let mut trouble = Trouble::default();
    loop {
        sleep(if trouble.0 {
            TICK
        } else {
            etcd.lifetime / RENEWALS_PER_LIFETIME
        })
        .await;
        trouble.note("renew this host's grants", renew(&broker, etcd).await);
        if heirs_wait_until
            .take_if(|until| *until <= Instant::now())
            .is_some()
        {
            (broker.book.borrow_mut().holdings.values_mut()).for_each(|it| it.inherited = 0);
        }
    }
}

async fn renew(broker: &Broker, etcd: &Etcd) -> Result<(), Error> {
    loop {
        let renewal = etcd.renew().await?;
        let mut book = broker.book.borrow_mut();
        match renewal {
            Renewal::Until(until) => {
                book.rules.honoured_until = Some(until);
                book.spread_news();
                return Ok(());
            }
            Renewal::Lapsed => {
                for holding in book.holdings.values_mut() {
                    (holding.inherited, holding.published) = (0, Some(0));
                    holding
                        .leases
                        .values_mut()
                        .for_each(|lease| lease.granted = 0);
                }
            }
        }
    }
}

async fn follow_the_policy(broker: Rc<Broker>) -> Option<()> {
    let etcd = broker.store.fleet.as_ref()?;
    let mut trouble = Trouble::default();
    loop {
        if let Some(revision) = trouble.note("follow the policy", broker.follow_policy().await) {
            etcd.policy_changes(revision, LONGEST_WATCH).await;
        }
        sleep(TICK / 5).await;
    }
}
