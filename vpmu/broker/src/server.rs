//! The broker's socket and signals.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::net::{TcpListener, UnixListener};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::spawn_local;
use tokio::time::sleep;

use crate::broker::Broker;
use crate::{Config, Error, client, metrics, tasks};

const MOST_CLIENTS: usize = 16_384;
/// For the store, etcd and Prometheus.
const SPARE_DESCRIPTORS: usize = 128;
/// etcd may be starting too.
const TIME_TO_START: Duration = Duration::from_secs(8);

pub(crate) async fn serve(config: Config) -> Result<(), Error> {
    let mut hangup = signal(SignalKind::hangup())?;
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    let broker = Rc::new(Broker::open(&config).await?);
    // Before the policy is touched, in case another broker is there.
    let listener = listen(&config.socket)?;
    let _socket = Unlink(&config.socket);
    let deadline = Instant::now() + TIME_TO_START;
    while let Err(error) = broker.load().await {
        if !matches!(error, Error::Etcd(_)) || Instant::now() > deadline {
            return Err(error);
        }
        sleep(Duration::from_millis(250)).await;
    }
    if let Some(address) = config.metrics {
        let listener = TcpListener::bind(address).await;
        let listener = listener.map_err(|error| Error::Listen(address.to_string(), error))?;
        log::info!("metrics are at http://{}/metrics", listener.local_addr()?);
        spawn_local(metrics::serve(broker.clone(), listener));
    }
    tasks::start(&broker).await?;
    spawn_local(accept(broker.clone(), listener, Seats::new()?));
    log::info!("listening on {}", config.socket.display());

    loop {
        tokio::select! {
            _ = hangup.recv() => reload(&broker, &config.policy).await,
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
        }
    }
    broker.audit.borrow_mut().tend(true);
    // VMs go on under their terms, so their grants must run out by themselves.
    let is_idle = broker
        .book
        .borrow()
        .holdings
        .values()
        .all(|it| it.units() == 0);
    if let Some(etcd) = broker.store.fleet.as_ref().filter(|_| is_idle) {
        etcd.resign().await;
    }
    broker.save_usage().await
}

async fn reload(broker: &Broker, file: &Path) {
    broker.audit.borrow_mut().reopen();
    let detail = match broker.reload().await {
        Ok(changes) if changes.is_empty() => {
            format!("{} is in force, and changes nothing", file.display())
        }
        Ok(changes) => format!("{} is in force: it {changes}", file.display()),
        Err(error) => format!("{error}; the old policy stays"),
    };
    log::warn!("{detail}");
    broker.audit_policy(&detail);
}

struct Unlink<'a>(&'a Path);

impl Drop for Unlink<'_> {
    fn drop(&mut self) {
        let _ = fs::remove_file(self.0);
    }
}

/// Anyone may connect: the policy says what each may do.
fn listen(path: &Path) -> Result<UnixListener, Error> {
    if fs::symlink_metadata(path).is_ok_and(|found| found.file_type().is_socket()) {
        match std::os::unix::net::UnixStream::connect(path) {
            Ok(_) => return Err(Error::InUse(path.into())),
            Err(_) => _ = fs::remove_file(path),
        }
    }
    let bind = || {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, Permissions::from_mode(0o666))?;
        Ok(listener)
    };
    bind().map_err(|error| Error::Listen(path.display().to_string(), error))
}

async fn accept(broker: Rc<Broker>, listener: UnixListener, seats: Rc<Seats>) {
    for id in 0.. {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of descriptors or memory, which may pass.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let Ok(peer) = stream.peer_cred() else {
            continue;
        };
        match seats.take(peer.uid()) {
            Some(seat) => {
                let broker = broker.clone();
                spawn_local(async move {
                    client::serve(&broker, id, stream, peer).await;
                    drop(seat);
                });
            }
            None => client::turn_away(stream),
        }
    }
}

/// Connections, by user. One may have as many as are still free, so none can take them all.
struct Seats {
    all: usize,
    taken: RefCell<HashMap<u32, usize>>,
}

struct Seat(Rc<Seats>, u32);

impl Seats {
    fn new() -> io::Result<Rc<Self>> {
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        let most = most.min((MOST_CLIENTS + SPARE_DESCRIPTORS) as u64);
        setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
        Ok(Rc::new(Self {
            all: (most as usize).saturating_sub(SPARE_DESCRIPTORS),
            taken: RefCell::default(),
        }))
    }

    fn take(self: &Rc<Self>, uid: u32) -> Option<Seat> {
        let mut taken = self.taken.borrow_mut();
        let free = self.all.saturating_sub(taken.values().sum());
        (taken.get(&uid).copied().unwrap_or(0) < free).then(|| {
            *taken.entry(uid).or_default() += 1;
            Seat(self.clone(), uid)
        })
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut taken = self.0.taken.borrow_mut();
        taken.entry(self.1).and_modify(|seats| *seats -= 1);
        taken.retain(|_, seats| *seats > 0);
    }
}
