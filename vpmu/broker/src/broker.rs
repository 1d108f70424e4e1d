//! Keeps the book and the store in step.

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use tokio::sync::Mutex;
use vpmu_lease::Usage;
use vpmu_lease::protocol::HostLimits;

use crate::audit::{Audit, Entry};
use crate::book::Book;
use crate::grants::{Elsewhere, plan};
use crate::ledger::today;
use crate::policy::{self, Source};
use crate::store::Store;
use crate::{Config, Error};

/// For a race with other brokers.
const TIME_TO_WIN: Duration = Duration::from_secs(4);

/// Checks a policy file. Gives its text, and this host's own limits.
pub(crate) fn read_file(path: &Path) -> Result<(String, HostLimits), Error> {
    let text = policy::read(path).map_err(|error| Error::Read(path.into(), error))?;
    let policy = Source::of(text.clone()).compile();
    let policy = policy.map_err(|error| Error::Policy(path.display().to_string(), error))?;
    if policy.tenants.is_empty() {
        log::warn!(
            "{} has no tenants: only those that `quota set` adds can have a PMU",
            path.display()
        );
    }
    Ok((text, policy.host))
}

pub(crate) struct Broker {
    pub(crate) book: RefCell<Book>,
    pub(crate) audit: RefCell<Audit>,
    pub(crate) store: Store,
    file: PathBuf,
    /// Always the file's own, since hosts differ.
    host: Cell<Option<HostLimits>>,
    /// What the book's policy was compiled from. Held while the policy is read or changed.
    source: Mutex<Option<Source>>,
}

impl Broker {
    pub(crate) async fn open(config: &Config) -> Result<Self, Error> {
        let unusable = |error| Error::State(config.state.clone(), error);
        std::fs::create_dir_all(&config.state).map_err(unusable)?;
        Ok(Self {
            audit: Audit::open(config.state.join("audit.log"))
                .map_err(unusable)?
                .into(),
            store: Store::open(config).await?,
            book: RefCell::default(),
            file: config.policy.clone(),
            host: Cell::default(),
            source: Mutex::default(),
        })
    }

    /// Takes up the stored policy and usage, and the file if that wins.
    pub(crate) async fn load(&self) -> Result<(), Error> {
        let (stored, _) = self.store.policy().await?;
        let path = self.file.display();
        match (read_file(&self.file), stored) {
            (Err(error), None) => return Err(error),
            (Err(error @ Error::Read(..)), Some(_)) => return Err(error),
            // The stored [host] would be another's.
            (Err(error), Some(_)) if self.store.fleet.is_some() => return Err(error),
            (Err(error), Some(_)) => log::error!("{error}; the stored policy stays"),
            (Ok((text, host)), Some(stored)) if self.store.fleet.is_some() => {
                self.host.set(Some(host));
                let tenants = |file| Source::of(file).compile().map(|policy| policy.tenants).ok();
                if tenants(text) != tenants(stored.file) {
                    log::warn!(
                        "etcd's policy wins over {path}, which differs; SIGHUP publishes that"
                    );
                }
            }
            (Ok(file), stored) => {
                let changes = self.put_in_force(file).await?;
                if stored.is_some() && !changes.is_empty() {
                    let detail = format!("{path} is in force: it {changes}");
                    log::warn!("{detail}");
                    self.audit_policy(&detail);
                }
            }
        }
        self.follow_policy().await?;
        let (here, elsewhere) = self.store.usage(None).await?;
        let ledger = &mut self.book.borrow_mut().rules.ledger;
        (ledger.here, ledger.elsewhere) = (here, elsewhere);
        Ok(())
    }

    pub(crate) fn audit_policy(&self, detail: &str) {
        self.audit.borrow_mut().record(Entry {
            event: "policy",
            uid: nix::unistd::geteuid().as_raw(),
            tenant: None,
            vm: None,
            detail,
        });
    }

    /// Says what the file changes.
    pub(crate) async fn reload(&self) -> Result<String, Error> {
        self.put_in_force(read_file(&self.file)?).await
    }

    async fn put_in_force(&self, (text, host): (String, HostLimits)) -> Result<String, Error> {
        let mut changes = String::new();
        let replace = |source: &mut Source| source.replace_file(&text).map(|said| changes = said);
        self.change_policy(Some(host), replace).await?;
        Ok(changes)
    }

    /// The change is stored, and this host's VMs are being told, when this returns.
    pub(crate) async fn change_policy(
        &self,
        host: Option<HostLimits>,
        mut change: impl FnMut(&mut Source) -> Result<(), policy::Error>,
    ) -> Result<(), Error> {
        let mut current = self.source.lock().await;
        let deadline = Instant::now() + TIME_TO_WIN;
        while Instant::now() < deadline {
            let (source, revision) = self.store.policy().await?;
            // An etcd that has lost its data gets ours.
            let mut source = source.or_else(|| current.clone()).unwrap_or_default();
            change(&mut source).map_err(|error| Error::Usage(error.to_string()))?;
            if self.store.swap_policy(&source, revision).await? {
                self.host.set(host.or(self.host.get()));
                return self.adopt(current.insert(source)).await;
            }
        }
        Err(Error::Usage(
            "others keep changing the policy; try again".into(),
        ))
    }

    /// Takes up the stored policy if it is new, and gives the store's revision.
    pub(crate) async fn follow_policy(&self) -> Result<i64, Error> {
        let mut current = self.source.lock().await;
        let (stored, revision) = self.store.policy().await?;
        if let Some(source) = stored.filter(|stored| current.as_ref() != Some(stored)) {
            self.adopt(&source).await?;
            *current = Some(source);
        }
        Ok(revision)
    }

    async fn adopt(&self, source: &Source) -> Result<(), Error> {
        let mut policy =
            (source.compile()).map_err(|error| Error::Policy("the stored policy".into(), error))?;
        policy.host = self.host.get().unwrap_or(policy.host);
        let affected = {
            let book = &mut *self.book.borrow_mut();
            let before = std::mem::replace(&mut book.rules.policy, policy);
            book.rules.revision += 1;
            book.share_interrupts(Instant::now());
            let has_changed =
                |name: &&String| before.tenants.get(*name) != book.rules.policy.tenants.get(*name);
            Vec::from_iter(book.holdings.keys().filter(has_changed).cloned())
        };
        for tenant in affected {
            // If that fails, it is tried again soon.
            let _ = self.settle(&tenant).await;
        }
        self.book.borrow().spread_news();
        Ok(())
    }

    /// Brings a tenant's leases as near to what they want as its `fleet_counters` allow.
    ///
    /// Counters are in etcd before a lease has them, and stay there until it has them no longer.
    pub(crate) async fn settle(&self, name: &str) -> Result<(), Error> {
        let Some(turn) = self
            .book
            .borrow()
            .holdings
            .get(name)
            .map(|it| it.turn.clone())
        else {
            return Ok(());
        };
        let deadline = Instant::now() + TIME_TO_WIN;
        let late = || Error::Etcd("it is slow, or other hosts keep winning the race".into());
        let _turn = tokio::time::timeout(TIME_TO_WIN, turn.lock())
            .await
            .map_err(|_| late())?;
        while Instant::now() < deadline {
            let fleet = self
                .store
                .fleet
                .as_ref()
                .filter(|_| self.involves_the_fleet(name));
            let (elsewhere, revision) = match fleet {
                Some(etcd) => etcd.grants(name).await?,
                None => Default::default(),
            };
            let (units, gains) = self.shed(name, elsewhere);
            let published = |units| {
                let mut book = self.book.borrow_mut();
                book.holdings
                    .get_mut(name)
                    .and_then(|it| std::mem::replace(&mut it.published, units))
            };
            let is_safe = match fleet {
                Some(etcd) => {
                    let is_there = published(None) == Some(units) && gains.is_empty();
                    is_there || etcd.hold(name, units, revision).await?
                }
                None => true,
            };
            if !is_safe {
                continue;
            }
            published(Some(units));
            let mut book = self.book.borrow_mut();
            for (id, counters) in gains {
                book.lease(name, id)
                    .into_iter()
                    .for_each(|lease| lease.granted = counters);
            }
            return Ok(());
        }
        Err(late())
    }

    fn involves_the_fleet(&self, name: &str) -> bool {
        let book = self.book.borrow();
        let tenant = book.rules.policy.tenants.get(name);
        tenant.is_some_and(|tenant| tenant.limits.fleet_counters.is_some())
            || (book.holdings.get(name))
                .is_some_and(|it| it.published.is_none_or(|units| units > 0))
    }

    /// Takes from leases what they may not keep. Gives the total once the others have their gains.
    fn shed(&self, name: &str, elsewhere: Elsewhere) -> (u32, Vec<(u64, u8)>) {
        let Book { rules, holdings } = &mut *self.book.borrow_mut();
        let holding = holdings.entry(name.into()).or_default();
        let tenant = rules.policy.tenants.get(name);
        let limit = tenant.and_then(|tenant| tenant.limits.fleet_counters);
        let room = elsewhere.room(limit.unwrap_or(u32::MAX), holding.units());
        let planned = plan(
            room.saturating_sub(holding.inherited),
            &holding.wants(tenant),
        );

        let (mut units, mut gains) = (holding.inherited, Vec::new());
        for ((&id, lease), counters) in holding.leases.iter_mut().zip(planned) {
            units += lease.units(counters);
            gains.extend((counters > lease.granted).then_some((id, counters)));
            lease.granted = lease.granted.min(counters);
        }
        (units, gains)
    }

    pub(crate) async fn save_usage(&self) -> Result<(), Error> {
        let accounts = {
            let ledger = &mut self.book.borrow_mut().rules.ledger;
            let unsaved = std::mem::take(&mut ledger.unsaved).into_iter();
            Vec::from_iter(unsaved.map(|tenant| (tenant.clone(), ledger.here[&tenant])))
        };
        self.store.save_usage(&accounts).await.inspect_err(|_| {
            let tenants = accounts.iter().map(|(tenant, _)| tenant.clone());
            self.book.borrow_mut().rules.ledger.unsaved.extend(tenants);
        })
    }

    /// Learns what the other hosts have stored, for one tenant or for all.
    pub(crate) async fn read_usage(&self, tenant: Option<&str>) -> Result<(), Error> {
        if self.store.fleet.is_some() {
            let (_, elsewhere) = self.store.usage(tenant).await?;
            self.book
                .borrow_mut()
                .rules
                .ledger
                .elsewhere
                .extend(elsewhere);
        }
        Ok(())
    }

    /// A denial counts against a tenant only if the caller is one of its own.
    pub(crate) fn deny(
        &self,
        uid: u32,
        tenant: Option<&str>,
        vm: Option<&str>,
        why: String,
    ) -> String {
        if let Some(tenant) = tenant {
            let denial = Usage {
                denials: 1,
                ..Usage::default()
            };
            self.book
                .borrow_mut()
                .rules
                .ledger
                .add(tenant, denial, today());
        }
        self.audit.borrow_mut().record(Entry {
            event: "denied",
            detail: &why,
            uid,
            tenant,
            vm,
        });
        why
    }
}
