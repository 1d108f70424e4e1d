//! The fleet's store.
//!
//! A request that times out may still take effect, at any later time. So whatever must not happen
//! late or twice is conditional on the revision that it was worked out from.

use std::cell::Cell;
use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use etcd_client::{
    Certificate, Client, Compare, CompareOp, ConnectOptions, GetOptions, Identity, PutOptions,
    TlsOptions, Txn, TxnOp,
};
use tokio::time::timeout;

use super::{Grant, POLICY, decode, encode, owner};
use crate::grants::Elsewhere;
use crate::{Error, EtcdConfig};

const ROOT: &str = "/tallyvm/";
/// For one member. Then the next is asked.
const TIMEOUT: Duration = Duration::from_millis(1500);
/// etcd's default limit.
const MOST_OPERATIONS: usize = 128;
const LARGEST_RESPONSE: usize = 64 << 20;
/// The part of a lease's life for which we trust it. The rest is for VMs to notice, and for drift.
const TRUSTED: f64 = 0.7;

pub(crate) struct Etcd {
    members: Vec<Client>,
    /// The one that last answered.
    current: Cell<usize>,
    host: String,
    pub(crate) lifetime: Duration,
    /// Our grants last as long as this lease of etcd's. Zero while there is none.
    lease: Cell<i64>,
}

/// What came of renewing our lease.
pub(crate) enum Renewal {
    /// Its grants can be honoured until then.
    Until(Instant),
    /// It has lapsed, and all of our grants with it.
    Lapsed,
}

fn failure(error: etcd_client::Error) -> Error {
    let mut text = match &error {
        etcd_client::Error::GRpcStatus(status) => status.message().to_owned(),
        error => error.to_string(),
    };
    if let etcd_client::Error::GRpcStatus(status) = &error
        && let Some(cause) =
            std::iter::successors(std::error::Error::source(status), |it| it.source()).last()
        && !text.contains(&cause.to_string())
    {
        text = format!("{text}: {cause}");
    }
    Error::Etcd(text.escape_debug().to_string())
}

fn tls(config: &EtcdConfig) -> Result<Option<TlsOptions>, Error> {
    let read = |path: &Path| fs::read(path).map_err(|error| Error::Read(path.into(), error));
    let secure = config
        .urls
        .iter()
        .filter(|url| url.starts_with("https://"))
        .count();
    let complaint = match &config.ca {
        None if secure == 0 && config.identity.is_none() => return Ok(None),
        _ if secure < config.urls.len() => "with TLS, every URL of --etcd must start with https://",
        None => "an https:// URL needs --etcd-ca, the authority that signed etcd's certificate",
        Some(ca) => {
            let tls = TlsOptions::new().ca_certificate(Certificate::from_pem(read(ca)?));
            return Ok(Some(match &config.identity {
                Some((certificate, key)) => {
                    tls.identity(Identity::from_pem(read(certificate)?, read(key)?))
                }
                None => tls,
            }));
        }
    };
    Err(Error::Usage(complaint.into()))
}

impl Etcd {
    pub(super) async fn connect(config: &EtcdConfig, host: String) -> Result<Self, Error> {
        let mut options = ConnectOptions::new()
            .with_connect_timeout(TIMEOUT)
            .with_keep_alive(2 * TIMEOUT + Duration::from_secs(5), TIMEOUT)
            .with_require_leader(true);
        if let Some(tls) = tls(config)? {
            options = options.with_tls(tls);
        }
        let mut members = Vec::new();
        for url in &config.urls {
            members.push(
                Client::connect([url], Some(options.clone()))
                    .await
                    .map_err(failure)?,
            );
        }
        Ok(Self {
            current: Cell::new(0),
            lifetime: config.lease,
            lease: Cell::new(0),
            members,
            host,
        })
    }

    /// Asks each member in turn, so `request` must be safe to make twice.
    async fn ask<T>(
        &self,
        request: impl AsyncFn(Client) -> Result<T, etcd_client::Error>,
    ) -> Result<T, Error> {
        let (first, count) = (self.current.get(), self.members.len());
        let mut error = None;
        for member in (first..first + count).map(|member| member % count) {
            match timeout(TIMEOUT, request(self.members[member].clone())).await {
                Ok(Ok(response)) => {
                    self.current.set(member);
                    return Ok(response);
                }
                Ok(Err(refusal)) => error = Some(failure(refusal)),
                Err(_) => {}
            }
        }
        Err(error.unwrap_or_else(|| Error::Etcd("no member answers".into())))
    }

    pub(super) async fn scan(&self, prefix: &str) -> Result<(Vec<(String, Vec<u8>)>, i64), Error> {
        let get = async |client: Client| {
            let mut kv = client
                .kv_client()
                .max_decoding_message_size(LARGEST_RESPONSE);
            kv.get(
                format!("{ROOT}{prefix}"),
                Some(GetOptions::new().with_prefix()),
            )
            .await
        };
        let response = self.ask(get).await?;
        let records = response.kvs().iter().map(|record| {
            let key = String::from_utf8_lossy(&record.key()[ROOT.len()..]);
            (key.into(), record.value().into())
        });
        Ok((
            records.collect(),
            response.header().map_or(0, |header| header.revision()),
        ))
    }

    pub(super) async fn put(&self, records: Vec<(String, Vec<u8>)>) -> Result<(), Error> {
        for records in records.chunks(MOST_OPERATIONS) {
            let put = |(key, value): &(String, Vec<u8>)| {
                TxnOp::put(format!("{ROOT}{key}"), &**value, None)
            };
            self.commit(Txn::new().and_then(Vec::from_iter(records.iter().map(put))))
                .await?;
        }
        Ok(())
    }

    pub(super) async fn swap(
        &self,
        key: &str,
        value: Vec<u8>,
        revision: i64,
    ) -> Result<bool, Error> {
        let put = TxnOp::put(format!("{ROOT}{key}"), value, None);
        self.commit(Txn::new().when([unchanged(key, revision)]).and_then([put]))
            .await
    }

    async fn commit(&self, transaction: Txn) -> Result<bool, Error> {
        let response = self.ask(async |mut client: Client| client.txn(transaction.clone()).await);
        Ok(response.await?.succeeded())
    }

    /// Returns when the policy changes, the member fails, or after `longest`.
    pub(crate) async fn policy_changes(&self, after: i64, longest: Duration) {
        let watch = async {
            let from = etcd_client::WatchOptions::new().with_start_revision(after + 1);
            let mut client = self.members[self.current.get()].clone();
            let mut changes = client
                .watch(format!("{ROOT}{POLICY}"), Some(from))
                .await
                .ok()?;
            loop {
                let response = changes.message().await.ok()??;
                if response.canceled() || !response.events().is_empty() {
                    return Some(());
                }
            }
        };
        let _ = timeout(longest, watch).await;
    }

    pub(crate) async fn renew(&self) -> Result<Renewal, Error> {
        let (asked_at, lease) = (Instant::now(), self.lease.get());
        let seconds = self.lifetime.as_secs() as i64;
        if lease == 0 {
            let grant = async |mut client: Client| client.lease_grant(seconds, None).await;
            self.lease.set(self.ask(grant).await?.id());
        } else {
            let keep = async |mut client: Client| match client.lease_keep_alive(lease).await {
                Err(etcd_client::Error::LeaseKeepAliveError(why)) if why.contains("not found") => {
                    Ok(false)
                }
                kept => kept.map(|_| true),
            };
            if !self.ask(keep).await? {
                self.lease.set(0);
                return Ok(Renewal::Lapsed);
            }
        }
        Ok(Renewal::Until(asked_at + self.lifetime.mul_f64(TRUSTED)))
    }

    /// Ends our lease, so that our grants return at once.
    pub(crate) async fn resign(&self) {
        let lease = self.lease.take();
        let _ = self
            .ask(async |mut client: Client| client.lease_revoke(lease).await)
            .await;
    }

    /// What the other hosts hold of a tenant's, and the revision that [`Self::hold`] wants.
    pub(crate) async fn grants(&self, tenant: &str) -> Result<(Elsewhere, i64), Error> {
        let (records, revision) = self.scan(&format!("grants/{tenant}/")).await?;
        let mut elsewhere = Elsewhere::default();
        for (key, bytes) in records.iter().filter(|(key, _)| owner(key).1 != self.host) {
            let Grant { counters } = decode(key, bytes)?;
            elsewhere.all = elsewhere.all.saturating_add(counters);
            if *owner(key).1 < *self.host {
                elsewhere.earlier = elsewhere.all;
            }
        }
        Ok((elsewhere, revision))
    }

    /// Sets our part. Returns false if any host's has changed since `revision`, or ours has lapsed.
    pub(crate) async fn hold(
        &self,
        tenant: &str,
        counters: u32,
        revision: i64,
    ) -> Result<bool, Error> {
        let condition = unchanged(&format!("grants/{tenant}/"), revision).with_prefix();
        self.put_grant(tenant, counters, condition).await
    }

    /// Moves what this host's last broker held to our own lease, and says how much that is.
    pub(crate) async fn inherit(&self) -> Result<Vec<(String, u32)>, Error> {
        let mut inherited = Vec::new();
        for (key, bytes) in self.scan("grants/").await?.0 {
            let (tenant, host) = owner(&key);
            let Grant { counters } = decode(&key, &bytes)?;
            let is_still_there = Compare::value(format!("{ROOT}{key}"), CompareOp::Equal, bytes);
            if host == self.host && self.put_grant(tenant, counters, is_still_there).await? {
                inherited.push((tenant.into(), counters));
            }
        }
        Ok(inherited)
    }

    /// A part of zero is written too: a key that is gone could not stop a late write.
    async fn put_grant(
        &self,
        tenant: &str,
        counters: u32,
        condition: Compare,
    ) -> Result<bool, Error> {
        let lease = self.lease.get();
        if lease == 0 {
            return Err(Error::Etcd("this host's lease has lapsed".into()));
        }
        let key = format!("{ROOT}grants/{tenant}/{}", self.host);
        let put = TxnOp::put(
            key,
            encode(Grant { counters }),
            Some(PutOptions::new().with_lease(lease)),
        );
        let is_done = self
            .commit(Txn::new().when([condition]).and_then([put]))
            .await?;
        Ok(is_done && self.lease.get() == lease)
    }
}

fn unchanged(key: &str, revision: i64) -> Compare {
    Compare::mod_revision(format!("{ROOT}{key}"), CompareOp::Less, revision + 1)
}
