//! What outlives the broker: records of JSON, each with its version, in a file or in etcd.
//!
//! | Key | Holds |
//! |---|---|
//! | `policy` | the file's text, and the overrides |
//! | `usage/TENANT/HOST` | one host's totals |
//! | `grants/TENANT/HOST` | in etcd: one host's part of `fleet_counters`, while its lease lasts |

mod etcd;
mod local;

use std::collections::BTreeMap;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub(crate) use etcd::{Etcd, Renewal};
use local::Local;

use crate::ledger::{Account, today};
use crate::policy::Source;
use crate::{Config, Error};

const VERSION: u32 = 1;
const POLICY: &str = "policy";

#[derive(Serialize, Deserialize)]
struct Record<T> {
    version: u32,
    #[serde(flatten)]
    body: T,
}

#[derive(Serialize, Deserialize)]
struct Grant {
    counters: u32,
}

fn encode(body: impl Serialize) -> Vec<u8> {
    let version = VERSION;
    serde_json::to_vec(&Record { version, body }).expect("records have only strings for keys")
}

fn decode<T: DeserializeOwned>(key: &str, bytes: &[u8]) -> Result<T, Error> {
    let record = serde_json::from_slice(bytes)
        .ok()
        .filter(|it: &Record<T>| it.version == VERSION);
    (record.map(|record| record.body))
        .ok_or_else(|| Error::Record(key.escape_default().to_string()))
}

/// The tenant and the host in a key of usage or of a grant.
fn owner(key: &str) -> (&str, &str) {
    let mut parts = key.splitn(3, '/').skip(1);
    (
        parts.next().unwrap_or_default(),
        parts.next().unwrap_or_default(),
    )
}

type Accounts = BTreeMap<String, Account>;

pub(crate) struct Store {
    /// In a fleet it holds only this host's name, and keeps a second broker out.
    local: Local,
    host: String,
    pub(crate) fleet: Option<Etcd>,
}

impl Store {
    pub(crate) async fn open(config: &Config) -> Result<Self, Error> {
        let local = Local::open(&config.state).await?;
        let host = local.host_name().await?;
        let fleet = match &config.etcd {
            Some(etcd) => Some(Etcd::connect(etcd, host.clone()).await?),
            None => None,
        };
        Ok(Self { local, host, fleet })
    }

    /// Reads every record of the embedded store in `folder`, and gives its policy.
    pub(crate) fn check(folder: &Path) -> Result<Option<Source>, Error> {
        let records = Local::peek(folder)?;
        for (key, bytes) in records.iter().filter(|(key, _)| key.starts_with("usage/")) {
            decode::<Account>(key, bytes)?;
        }
        records
            .get(POLICY)
            .map(|bytes| decode(POLICY, bytes))
            .transpose()
    }

    /// With the revision that [`Self::swap_policy`] wants.
    pub(crate) async fn policy(&self) -> Result<(Option<Source>, i64), Error> {
        let (records, revision) = self.scan(POLICY).await?;
        let source = records.first().map(|(key, bytes)| decode(key, bytes));
        Ok((source.transpose()?, revision))
    }

    /// Returns false if another broker has changed it since that revision.
    pub(crate) async fn swap_policy(&self, source: &Source, revision: i64) -> Result<bool, Error> {
        let record = vec![(POLICY.into(), encode(source))];
        match &self.fleet {
            Some(etcd) => etcd.swap(POLICY, encode(source), revision).await,
            // So a broker starts on a disk that takes no writes.
            None if self.local.scan(POLICY) == record => Ok(true),
            None => self.local.put(record).await.map(|()| true),
        }
    }

    /// This host's accounts, and the sums of the others'.
    pub(crate) async fn usage(&self, tenant: Option<&str>) -> Result<(Accounts, Accounts), Error> {
        let prefix = tenant.map_or("usage/".into(), |tenant| format!("usage/{tenant}/"));
        let (mut here, mut elsewhere) = (Accounts::new(), Accounts::new());
        for (key, bytes) in self.scan(&prefix).await?.0 {
            let (tenant, host) = owner(&key);
            let accounts = if host == self.host {
                &mut here
            } else {
                &mut elsewhere
            };
            let sum = accounts.entry(tenant.into()).or_default();
            *sum = sum.plus(decode(&key, &bytes)?, today());
        }
        Ok((here, elsewhere))
    }

    pub(crate) async fn save_usage(&self, accounts: &[(String, Account)]) -> Result<(), Error> {
        let record = |(tenant, account): &(String, Account)| {
            (format!("usage/{tenant}/{}", self.host), encode(account))
        };
        let records = accounts.iter().map(record).collect();
        match &self.fleet {
            Some(_) if accounts.is_empty() => Ok(()),
            Some(etcd) => etcd.put(records).await,
            None => self.local.put(records).await,
        }
    }

    async fn scan(&self, prefix: &str) -> Result<(Vec<(String, Vec<u8>)>, i64), Error> {
        match &self.fleet {
            Some(etcd) => etcd.scan(prefix).await,
            None => Ok((self.local.scan(prefix), 0)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fixtures_records_open_whole() {
        fn again<T: Serialize + DeserializeOwned>(key: &str, record: &str) -> Vec<u8> {
            encode(decode::<T>(key, record.as_bytes()).unwrap())
        }
        let lines = include_str!("../../fixtures/store-v1.txt").lines();
        let kinds = [again::<Source>, again::<Account>, again::<Grant>];
        for (line, again) in lines.zip(kinds) {
            let (key, record) = line.split_once(' ').unwrap();
            assert_eq!(again(key, record), record.as_bytes());
        }
        assert_eq!(owner("usage/acme/01"), ("acme", "01"));
        assert!(decode::<Grant>("a", br#"{"version":2,"counters":1}"#).is_err());
    }
}
