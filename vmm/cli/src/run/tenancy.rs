//! Finds a VM's broker, and gets its lease.
//!
//! A lab cannot reach the host's sockets, but the host can reach the lab's. So a VM in an automatic
//! lab listens whenever it wants its broker, and the tallyvm outside connects the two.

use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io, thread};

use anyhow::bail;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tallyvm_images::session::{self, splice};
use tallyvm_machine::control::Name;
use vpmu_lease::protocol::Applicant;
use vpmu_lease::{Connection, Connector, Lease};

use super::guest::Guest;
use crate::places;

/// In the lab.
pub(super) const RELAY: &str = "/dev/shm/broker";
const BETWEEN_RELAYS: Duration = Duration::from_millis(200);
const TIME_FOR_THE_RELAY: Duration = Duration::from_secs(5);

pub(super) struct Broker {
    socket: PathBuf,
    /// Whether the host has named it. If that one is down, a VM still runs.
    is_required: bool,
    is_relayed: bool,
}

fn tenant_of<'a>(guest: &'a Guest) -> Option<&'a str> {
    (guest.args.tenant.as_deref()).or_else(|| guest.snapshot.as_ref()?.tenant())
}

impl Broker {
    /// `None` if the VM runs under the built-in limits.
    pub(super) fn find(guest: &Guest) -> anyhow::Result<Option<Self>> {
        let args = guest.args;
        let required = places::required_broker()?;
        let is_relayed = args.broker_relay && required.is_none();
        let is_required = required.is_some() || is_relayed;
        let is_same = |a: &Path, b: &Path| {
            a == b
                || a.canonicalize()
                    .is_ok_and(|a| b.canonicalize().is_ok_and(|b| a == b))
        };
        let socket = match (required, &args.broker) {
            (Some(required), Some(named)) if !is_same(&required, named) => bail!(
                "this host's VMs must use the broker at {}; leave --broker out",
                required.display()
            ),
            (Some(required), _) => required,
            (None, Some(named)) => named.clone(),
            (None, None) if args.tenant.is_some() => places::usual_broker()?,
            (None, None) if tenant_of(guest).is_none() => return Ok(None),
            // A snapshot's tenant need not have a broker here.
            (None, None) => match places::usual_broker() {
                Ok(usual) if usual.exists() => usual,
                _ => return Ok(None),
            },
        };
        Ok(Some(Self {
            socket,
            is_required,
            is_relayed,
        }))
    }

    pub(super) fn join(&self, guest: &Guest, name: &Name) -> anyhow::Result<Arc<Lease>> {
        let socket = self.socket.clone();
        let connector: Connector = match self.is_relayed {
            true => Box::new(move || await_relay(&socket, TIME_FOR_THE_RELAY)),
            false => Box::new(move || Connection::dial(&socket)),
        };
        let applicant = Applicant {
            tenant: tenant_of(guest).map(Into::into),
            vm: name.to_string(),
            vcpus: guest.args.cpus,
        };
        let join = if self.is_required {
            Lease::join_or_wait
        } else {
            Lease::join
        };
        let lease = join(connector, applicant);
        Ok(lease
            .map_err(|error| places::broker_failure(&self.socket, error))?
            .into())
    }

    /// Goes on until the process ends.
    pub(super) fn relay_to(&self, lab: session::Handle) {
        let socket = self.socket.clone();
        thread::spawn(move || {
            loop {
                if let Ok(vm) = lab.connect(RELAY.as_ref())
                    && let Ok(broker) = Connection::dial(&socket)
                {
                    splice(&vm, &broker);
                }
                thread::sleep(BETWEEN_RELAYS);
            }
        });
    }
}

/// In a lab: waits for the tallyvm outside to connect to `path`.
pub(super) fn await_relay(path: &Path, timeout: Duration) -> io::Result<UnixStream> {
    let listener = UnixListener::bind(path)?;
    let ready = poll(
        &mut [PollFd::new(listener.as_fd(), PollFlags::POLLIN)],
        PollTimeout::try_from(timeout).unwrap_or(PollTimeout::MAX),
    );
    fs::remove_file(path)?;
    match ready? {
        0 => Err(io::ErrorKind::TimedOut.into()),
        _ => Ok(listener.accept()?.0),
    }
}
