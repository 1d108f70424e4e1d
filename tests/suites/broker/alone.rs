//! One broker, on its embedded store.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde_json::{Value, json};
use tallyvm_tests::broker::{Broker, applicant, exactly};
use tallyvm_tests::host::{self, wait_for};
use vpmu_lease::protocol::Applicant;
use vpmu_lease::{Connection, Holder, Lease, Terms, Usage};

pub(crate) const POLICY: &str =
    "[tenants.acme]\nusers = ['$ME']\ncounters = 4\nfleet_counters = 10\n";

/// A VM that has run its counters for so many seconds, and taken as many samples.
#[derive(Default)]
pub(crate) struct Spender(AtomicU64);

impl Spender {
    pub(crate) fn of(lease: &Lease) -> Arc<Self> {
        let spender = Arc::<Self>::default();
        lease.hand_to(spender.clone());
        spender
    }

    pub(crate) fn spend(&self, seconds: u64) {
        self.0.fetch_add(seconds, Relaxed);
    }
}

impl Holder for Spender {
    fn usage(&self) -> Usage {
        let seconds = self.0.load(Relaxed);
        Usage {
            counter_microseconds: seconds * 1_000_000,
            samples: seconds,
            ..Usage::default()
        }
    }

    fn hear(&self, _: &Terms, _: &Terms) {}
}

pub(crate) fn await_counters(lease: &Lease, counters: u8) {
    wait_for(&format!("{counters} counters"), || {
        lease.terms().counters == counters
    });
}

fn refusal(broker: &Broker, tenant: &str, vcpus: u8, counters: u8) -> String {
    broker
        .lease(tenant, vcpus, counters)
        .err()
        .unwrap()
        .to_string()
}

pub(crate) fn refusals_name_their_limit() {
    let broker = Broker::start(POLICY, "");
    assert!(refusal(&broker, "acne", 1, 1).contains("did you mean acme?"));
    assert!(refusal(&broker, "acme", 1, 5).contains("counters = 4"));
    let held = broker.lease("ACME", 2, 4).unwrap();
    assert!(refusal(&broker, "acme", 1, 3).contains("fleet_counters = 10"));
    assert_eq!(
        (
            broker.audit("denied").len(),
            broker.usage("acme", "denials")
        ),
        (3, 2.0)
    );
    drop(held);
    wait_for("the lease to be free", || {
        broker.lease("acme", 2, 4).is_ok()
    });
}

pub(crate) fn changes_reach_running_leases() {
    let broker = Broker::start(POLICY, "");
    let [old, new] = [(); 2].map(|()| broker.lease("acme", 1, 4).unwrap());
    broker.quota("set acme fleet_counters=5");
    await_counters(&new, 1);
    assert!(
        new.terms()
            .shortfall
            .as_ref()
            .unwrap()
            .contains("fleet_counters = 5")
    );
    assert_eq!(old.terms().counters, 4);

    assert!(
        broker
            .reload(&POLICY.replace("= 4", "= 2"))
            .contains("is in force")
    );
    await_counters(&old, 2);
    await_counters(&new, 2);
    assert_eq!(broker.quota("list")["tenants"]["acme"]["fleet_counters"], 5);
    broker.reload("");
    await_counters(&old, 0);
    broker.reload(POLICY);
    broker.quota("set acme fleet_counters=");
    await_counters(&old, 4);
    await_counters(&new, 4);
}

pub(crate) fn a_bad_policy_leaves_the_old() {
    let bad = POLICY
        .replace("= 4", "= 1")
        .replace("fleet_counters", "fleet_countres");
    let (status, said) = host::try_sh(&Broker::stopped(&bad, "").command());
    assert!(
        status == 1 && said.contains("line 4") && said.contains("`fleet_counters`?"),
        "{said}"
    );

    let mut broker = Broker::start(POLICY, "");
    assert!(broker.reload(&bad).ends_with("the old policy stays"));
    let (status, said) = host::try_sh(&format!(
        "tallyvm quota set acme counters=1 bst=on {}",
        broker.option()
    ));
    assert!(status == 1 && said.contains("`bts`?"), "{said}");
    for _ in 0..2 {
        assert_eq!(broker.quota("list")["tenants"]["acme"]["counters"], 4);
        broker.restart();
    }
}

pub(crate) fn a_crash_loses_no_policy_and_doubles_no_usage() {
    let mut broker = Broker::start(POLICY, "");
    let lease = broker.lease("acme", 2, 4).unwrap();
    let spender = Spender::of(&lease);
    // Each report is a bit of its own, so that one which counted twice would carry.
    let mut certain = 0;
    for round in 0..4 {
        let [stored, in_doubt, while_down] =
            [0, 1, 2].map(|report| 1 << (2 * (3 * round + report)));
        spender.spend(stored);
        wait_for("the report", || {
            broker.usage("acme", "samples") as u64 & stored != 0
        });
        // What the manual says that a crash may lose.
        std::thread::sleep(std::time::Duration::from_secs(2));
        spender.spend(in_doubt);
        broker.quota(&format!("set acme weight={}", round + 2));
        broker.kill();
        wait_for("the lease to notice", || !lease.is_connected());
        assert_eq!(lease.terms().counters, 4);
        spender.spend(while_down);
        broker.restart();
        assert_eq!(broker.quota("list")["tenants"]["acme"]["weight"], round + 2);
        wait_for("the lease to return", || {
            broker.usage("acme", "samples") as u64 & while_down != 0
        });
        certain |= stored | while_down;
        let counted = broker.usage("acme", "samples") as u64;
        assert_eq!(
            (counted & certain, counted & !spender.usage().samples),
            (certain, 0)
        );
        assert_eq!(broker.usage("acme", "counters"), 8.0);
    }
}

pub(crate) fn a_daily_budget_runs_out() {
    let broker = Broker::start(&format!("{POLICY}counter_hours_per_day = 0.5"), "");
    let lease = broker.lease("acme", 1, 2).unwrap();
    let spender = Spender::of(&lease);
    // Over and over, since the day may end meanwhile.
    wait_for("the budget to run out", || {
        spender.spend(600);
        lease.terms().counters == 0
    });
    assert!(broker.usage("acme", "counter_seconds") >= 1800.0);
    assert!(
        lease
            .terms()
            .shortfall
            .as_ref()
            .unwrap()
            .contains("counter_hours_per_day")
    );
    broker.quota("set acme counter_hours_per_day=unlimited");
    await_counters(&lease, 2);
}

pub(crate) fn a_host_has_one_broker() {
    let broker = Broker::start(POLICY, "");
    for second in [
        broker.command(),
        broker.command().replace("--state .", "--state other"),
    ] {
        let (status, said) = host::try_sh(&second);
        assert!(status == 1 && said.contains("another broker"), "{said}");
    }
    broker.lease("acme", 1, 1).unwrap();
}

pub(crate) fn usage_is_broken_down_by_vm() {
    let broker = Broker::start(&format!("{POLICY}[tenants.other]\nusers = ['$ME']"), "");
    let start = |tenant, vm: &str, seconds| {
        let (socket, vm) = (broker.file("socket"), vm.into());
        let connector = Box::new(move || Connection::dial(&socket));
        let lease = Lease::join(
            connector,
            Applicant {
                vm,
                ..applicant(tenant, 2)
            },
        )
        .unwrap();
        lease.take(exactly(1)).unwrap();
        Spender::of(&lease).spend(seconds);
        lease
    };
    let _running = [start("acme", "web", 3), start("other", "web", 100)];
    start("acme", "job", 4).end();
    start("acme", "job", 5).end();
    let figures = || {
        let listing = broker.quota("usage ACME --by-vm");
        let vms = listing["vms"].as_array().unwrap().iter();
        Value::from_iter(
            vms.map(|vm| json!([vm["name"], vm["running"], vm["counters"], vm["samples"]])),
        )
    };
    wait_for("the reports", || {
        figures() == json!([["job", false, 0, 9], ["web", true, 2, 3]])
    });
    assert_eq!(broker.usage("acme", "samples"), 12.0);

    for action in ["list", "usage"] {
        let listing = broker.quota(&format!("{action} other"));
        assert_eq!(
            Vec::from_iter(listing["tenants"].as_object().unwrap().keys()),
            ["other"]
        );
        let (status, said) =
            host::try_sh(&format!("tallyvm quota {action} acne {}", broker.option()));
        assert!(
            status == 1 && said.contains("no tenant named \"acne\""),
            "{said}"
        );
    }
}

pub(crate) fn promtool_accepts_the_metrics() {
    let broker = Broker::start(POLICY, "--metrics 0");
    let lease = broker.lease("acme", 2, 3).unwrap();
    Spender::of(&lease).spend(7);
    wait_for("the report", || broker.usage("acme", "samples") == 7.0);

    let said = broker.stderr();
    let address = said
        .split("http://")
        .nth(1)
        .unwrap()
        .split('/')
        .next()
        .unwrap();
    let _silent = TcpStream::connect(address).unwrap();
    let (mut stream, mut response) = (TcpStream::connect(address).unwrap(), String::new());
    stream
        .write_all(b"GET /metrics HTTP/1.1\r\nHost: broker\r\n\r\n")
        .unwrap();
    stream.read_to_string(&mut response).unwrap();
    let (_, metrics) = response.split_once("\r\n\r\n").unwrap();
    for line in [
        "samples_total{tenant=\"acme\"} 7\n",
        "slots{tenant=\"acme\"} 6\n",
        "vm_samples_total{tenant=\"acme\",vm=\"test\"} 7\n",
    ] {
        assert!(metrics.contains(line), "{metrics}");
    }
    std::fs::write(broker.file("metrics"), metrics).unwrap();
    let check = format!(
        "{} check metrics < {}",
        tallyvm_tests::host::tool("promtool"),
        broker.file("metrics").display()
    );
    assert_eq!(host::sh(&check), "");
}
