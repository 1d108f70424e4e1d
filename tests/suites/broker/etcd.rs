//! A real etcd on loopback, and a wire to it that can be cut.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use tallyvm_tests::host;
use tempfile::TempDir;

fn listen() -> TcpListener {
    TcpListener::bind("127.0.0.1:0").unwrap()
}

pub(crate) struct Etcd {
    members: Vec<Option<Child>>,
    commands: Vec<String>,
    pub(crate) addresses: Vec<SocketAddr>,
    _folder: TempDir,
}

impl Etcd {
    /// Clients reach it by `scheme`. It has further `options`.
    pub(crate) fn start(members: usize, scheme: &str, options: &str) -> Self {
        let listeners = Vec::from_iter((0..2 * members).map(|_| listen()));
        let mut addresses =
            Vec::from_iter(listeners.into_iter().map(|it| it.local_addr().unwrap()));
        let peers = addresses.split_off(members);
        let cluster = (peers.iter().enumerate()).map(|(id, peer)| format!("m{id}=http://{peer}"));
        let (cluster, folder) = (
            Vec::from_iter(cluster).join(","),
            tempfile::tempdir().unwrap(),
        );
        let command = |id: usize| {
            let (client, peer) = (format!("{scheme}://{}", addresses[id]), peers[id]);
            format!(
                "exec {} --name m{id} --data-dir {}/{id} --initial-cluster {cluster} {options} \
                 --listen-client-urls {client} --advertise-client-urls {client} \
                 --listen-peer-urls http://{peer} --initial-advertise-peer-urls http://{peer}",
                tallyvm_tests::host::tool("etcd"),
                folder.path().display()
            )
        };
        let mut etcd = Self {
            members: Vec::from_iter((0..members).map(|_| None)),
            commands: (0..members).map(command).collect(),
            addresses,
            _folder: folder,
        };
        (0..members).for_each(|id| etcd.revive(id));
        etcd
    }

    pub(crate) fn revive(&mut self, id: usize) {
        let mut command = host::shell(&self.commands[id]);
        self.members[id] = Some(command.stderr(Stdio::null()).spawn().unwrap());
        host::wait_for("etcd to listen", || {
            TcpStream::connect(self.addresses[id]).is_ok()
        });
    }

    pub(crate) fn kill(&mut self, id: usize) {
        if let Some(mut member) = self.members[id].take() {
            let _ = member.kill();
            member.wait().unwrap();
        }
    }
}

impl Drop for Etcd {
    fn drop(&mut self) {
        (0..self.members.len()).for_each(|id| self.kill(id));
    }
}

/// While it is cut, bytes wait, and arrive late.
#[derive(Clone, Default)]
pub(crate) struct Wire(Arc<AtomicBool>);

impl Wire {
    pub(crate) fn set_cut(&self, is_cut: bool) {
        self.0.store(is_cut, Relaxed);
    }

    /// The option that leads a broker to `etcd` over this wire.
    pub(crate) fn option(&self, etcd: &Etcd) -> String {
        let urls = etcd
            .addresses
            .iter()
            .map(|&member| format!("http://{}", self.lead_to(member)));
        format!("--etcd {}", Vec::from_iter(urls).join(","))
    }

    fn lead_to(&self, member: SocketAddr) -> SocketAddr {
        let (listener, wire) = (listen(), self.clone());
        let address = listener.local_addr().unwrap();
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let Ok(far) = TcpStream::connect(member) else {
                    continue;
                };
                wire.carry(near.try_clone().unwrap(), far.try_clone().unwrap());
                wire.carry(far, near);
            }
        });
        address
    }

    fn carry(&self, mut from: TcpStream, mut to: TcpStream) {
        let is_cut = self.0.clone();
        let _ = to.set_nodelay(true);
        thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(length @ 1..) = from.read(&mut bytes) {
                while is_cut.load(Relaxed) {
                    thread::sleep(Duration::from_millis(20));
                }
                if to.write_all(&bytes[..length]).is_err() {
                    break;
                }
            }
            let _ = to.shutdown(Shutdown::Both);
        });
    }
}
