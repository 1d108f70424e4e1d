//! Brokers that share an etcd.

use std::collections::HashMap;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use tallyvm_tests::broker::{self, Broker};
use tallyvm_tests::host::{self, wait_for};
use vpmu_lease::Lease;

use crate::alone::{Spender, await_counters};
use crate::etcd::{Etcd, Wire};

const LIMIT: u32 = 64;
const CLIENTS: u64 = 200;
const POLICY: &str = "[tenants.acme]\nusers = ['$ME']\nfleet_counters = 64\n";

/// Clients that take leases and give them back, and what they hold by their own account.
#[derive(Default)]
struct Race {
    leases: Mutex<HashMap<u64, (Arc<Lease>, u8)>>,
    grants: [AtomicU64; 3],
    peak: AtomicU64,
    is_over: AtomicBool,
}

impl Race {
    fn run(&self, client: u64, socket: &Path) {
        let mut seed = client;
        let mut random = |below: u64| {
            seed = seed
                .wrapping_mul(6364136223846793005)
                .wrapping_add(1442695040888963407);
            (seed >> 33) % below
        };
        while !self.is_over.load(Relaxed) {
            let (vcpus, counters) = (1 + random(2) as u8, 1 + random(3) as u8);
            if let Ok(lease) = broker::lease(socket.into(), "acme", vcpus, counters) {
                self.grants[client as usize % 3].fetch_add(1, Relaxed);
                self.hold(client, lease.into(), vcpus);
                thread::sleep(Duration::from_millis(random(1500)));
                self.release(client);
            }
            thread::sleep(Duration::from_millis(random(2000)));
        }
    }

    fn hold(&self, client: u64, lease: Arc<Lease>, vcpus: u8) {
        self.leases.lock().unwrap().insert(client, (lease, vcpus));
        self.look();
    }

    fn release(&self, client: u64) {
        let lease = self.leases.lock().unwrap().remove(&client);
        drop(lease);
    }

    fn look(&self) {
        let leases = self.leases.lock().unwrap();
        let held = leases
            .values()
            .map(|(lease, vcpus)| u64::from(lease.terms().counters * vcpus));
        self.peak.fetch_max(held.sum(), Relaxed);
    }

    /// Until each of these hosts has made some more grants.
    fn go_on(&self, hosts: &[usize]) {
        let before = self.grants.each_ref().map(|grants| grants.load(Relaxed));
        wait_for("more grants", || {
            self.look();
            hosts
                .iter()
                .all(|&host| self.grants[host].load(Relaxed) > before[host] + 5)
        });
    }
}

/// Ends the race even if the test fails.
struct Whistle<'a>(&'a Race);

impl Drop for Whistle<'_> {
    fn drop(&mut self) {
        self.0.is_over.store(true, Relaxed);
    }
}

pub(crate) fn grants_never_pass_the_limit() {
    let mut etcd = Etcd::start(3, "http", "");
    let wires = [(); 3].map(|()| Wire::default());
    let start =
        |wire: &Wire| Broker::start(POLICY, &format!("{} --etcd-lease 5s", wire.option(&etcd)));
    let mut brokers = wires.each_ref().map(start);
    let sockets = brokers.each_ref().map(|broker| broker.file("socket"));
    let race = Race::default();
    // A lease on each host that stays through everything.
    let anchors = brokers
        .each_ref()
        .map(|broker| Arc::new(broker.lease("acme", 2, 4).unwrap()));
    (CLIENTS..)
        .zip(&anchors)
        .for_each(|(id, lease)| race.hold(id, lease.clone(), 2));

    thread::scope(|scope| {
        let _whistle = Whistle(&race);
        for client in 0..CLIENTS {
            let (race, socket) = (&race, &sockets[client as usize % 3]);
            scope.spawn(move || race.run(client, socket));
        }
        race.go_on(&[0, 1, 2]);
        for (member, broker) in brokers.iter_mut().enumerate() {
            broker.restart();
            race.go_on(&[0, 1, 2]);
            etcd.kill(member);
            race.go_on(&[0, 1, 2]);
            etcd.revive(member);
        }
        wires[1].set_cut(true);
        brokers[2].kill();
        anchors[1..]
            .iter()
            .for_each(|lease| await_counters(lease, 0));
        // For as long again, so that their grants return and the last host hands them out.
        for _ in 0..25 {
            race.look();
            thread::sleep(Duration::from_millis(200));
        }
        race.go_on(&[0]);
        wires[1].set_cut(false);
        brokers[2].restart();
        race.go_on(&[0, 1, 2]);
    });
    anchors.iter().for_each(|lease| await_counters(lease, 4));
    println!("grants {:?}, at most {:?} at once", race.grants, race.peak);
    assert_eq!(race.peak.load(Relaxed), u64::from(LIMIT));

    // Whatever a host that is cut off or dead held comes back, but only after it has stopped.
    race.release(CLIENTS);
    anchors[0].end();
    wires[1].set_cut(true);
    brokers[2].kill();
    wait_for("all grants to return", || {
        brokers[0].lease("acme", 16, 4).is_ok()
    });
    assert_eq!([1, 2].map(|host| anchors[host].terms().counters), [0, 0]);
}

pub(crate) fn policy_and_usage_are_shared() {
    let etcd = Etcd::start(1, "http", "");
    let option = format!("--etcd http://{}", etcd.addresses[0]);
    let first = Broker::start(POLICY, &option);
    let mut second = Broker::start("[host]\ncounters = 3\n[tenants.stale]", &option);
    assert!(second.stderr().contains("etcd's policy wins"));
    let [here, there] = [&first, &second].map(|broker| broker.lease("acme", 8, 4).unwrap());
    assert_eq!(
        (here.terms().host_counters, there.terms().host_counters),
        (None, Some(3))
    );

    first.quota("set acme fleet_counters=40");
    wait_for("the cut", || {
        here.terms().counters + there.terms().counters == 5
    });
    first.reload(&format!("{POLICY}counters = 2"));
    await_counters(&here, 2);
    await_counters(&there, 2);

    Spender::of(&here).spend(1000);
    Spender::of(&there).spend(2000);
    wait_for("both hosts' usage", || {
        first.usage("acme", "samples") == 3000.0
    });
    second.restart();
    wait_for("both hosts' usage", || {
        second.usage("acme", "samples") == 3000.0
    });
}

pub(crate) fn tls_needs_a_client_certificate() {
    let keys = tempfile::tempdir().unwrap();
    let at = keys.path().display();
    let request = "openssl req -x509 -days 1 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256";
    host::sh(&format!(
        "cd {at} && {request} -subj /CN=ca -keyout ca.key -out ca.pem &&
         for name in etcd broker; do
             {request} -subj /CN=$name -CA ca.pem -CAkey ca.key -keyout $name.key -out $name.pem \
                 -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:false || exit
         done"
    ));
    let secure = format!(
        "--client-cert-auth --trusted-ca-file {at}/ca.pem --cert-file {at}/etcd.pem --key-file {at}/etcd.key"
    );
    let etcd = Etcd::start(1, "https", &secure);
    let anonymous = format!("--etcd https://{} --etcd-ca {at}/ca.pem", etcd.addresses[0]);
    let known = format!("{anonymous} --etcd-cert {at}/broker.pem --etcd-key {at}/broker.key");
    Broker::start(POLICY, &known).lease("acme", 1, 1).unwrap();

    let (status, said) = host::try_sh(&Broker::stopped(POLICY, &anonymous).command());
    println!("{said}");
    assert!(status == 1 && said.contains("certificates"), "{said}");
}
