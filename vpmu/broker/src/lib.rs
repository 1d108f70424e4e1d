//! Rations a host's PMU among tenants, alone or in a fleet. `docs/quotas.md` is the manual.
//!
//! All of it runs on one thread. No borrow of its state is held across an `await`.
//!
//! | Module | Job |
//! |---|---|
//! | `policy` | reads the file and the overrides |
//! | `book`, `grants`, `shares`, `ledger`, `vms` | who holds and has used what: no I/O |
//! | `store` | what outlives the broker: in a file, or in etcd |
//! | `broker`, `tasks` | keep the book and the store in step |
//! | `server`, `client`, `caller`, `lender` | the socket, and what is asked on it |
//! | `audit`, `metrics` | tell others |

mod audit;
mod book;
mod broker;
mod caller;
mod client;
mod grants;
mod ledger;
mod lender;
mod metrics;
mod policy;
mod server;
mod shares;
mod store;
mod tasks;
mod vms;

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use policy::named_socket;

/// How to run.
pub struct Config {
    /// The policy file.
    pub policy: PathBuf,
    /// Where to listen.
    pub socket: PathBuf,
    /// A folder for the store and the audit log.
    pub state: PathBuf,
    /// With this, policy, grants and usage are the fleet's.
    pub etcd: Option<EtcdConfig>,
    /// Where to serve Prometheus.
    pub metrics: Option<SocketAddr>,
}

/// How to reach etcd.
pub struct EtcdConfig {
    /// Its members.
    pub urls: Vec<String>,
    /// The authority that signed their certificates, as PEM.
    pub ca: Option<PathBuf>,
    /// Our own certificate and key, as PEM.
    pub identity: Option<(PathBuf, PathBuf)>,
    /// How long etcd keeps the grants of a broker that it does not hear from.
    pub lease: Duration,
}

/// Why the broker cannot start, or cannot do something.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error("{0}: {1}")]
    Policy(String, policy::Error),
    #[error("cannot read {0}: {1}; check the path and its permissions")]
    Read(PathBuf, io::Error),
    #[error("cannot use {0}: {1}")]
    State(PathBuf, io::Error),
    #[error("cannot listen on {0}: {1}")]
    Listen(String, io::Error),
    #[error("another broker is using {0}; a host has one")]
    InUse(PathBuf),
    #[error("{0}")]
    Store(String),
    #[error("the store has a record that this tallyvm cannot read ({0}); use a newer one")]
    Record(String),
    #[error("etcd cannot be reached: {0}")]
    Etcd(String),
    #[error("{0}")]
    Usage(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Checks a policy file, and the store in the folder `state`, as a start would. It changes nothing,
/// and says what it has found. The store of a running broker is left out.
pub fn check(file: &Path, state: &Path) -> Result<String, Error> {
    let (text, _) = broker::read_file(file)?;
    let (file, folder) = (file.display().to_string(), state.display());
    let of_the_store = match store::Store::check(state) {
        Ok(Some(mut stored)) => {
            let changes = stored.replace_file(&text);
            match &*changes.map_err(|error| Error::Policy(file.clone(), error))? {
                "" => format!("So is the store in {folder}, which has the same policy."),
                changes => format!("So is the store in {folder}. The file {changes}."),
            }
        }
        Ok(None) => format!("{folder} has no stored policy."),
        Err(Error::InUse(_)) => format!("A broker is using {folder}, so its store is not checked."),
        Err(error) => return Err(error),
    };
    Ok(format!("{file} is valid. {of_the_store}"))
}

/// Serves until SIGTERM or SIGINT. SIGHUP reads the policy file again.
pub fn run(config: Config) -> Result<(), Error> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .max_blocking_threads(8)
        .enable_all()
        .build()?;
    tokio::task::LocalSet::new().block_on(&runtime, server::serve(config))
}
