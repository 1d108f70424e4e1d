//! Each limit, as a guest's perf meets it. The quota changes under one running guest.

use std::time::{Duration, Instant};

use tallyvm_machine::control::{self, ExtraRequest};
use tallyvm_tests::Guest;
use tallyvm_tests::broker::Broker;
use tallyvm_tests::host::{self, wait_for};
use tallyvm_tests::perf::{RECORD, try_stat};
use tallyvm_tests::profile::{Stacks, Watcher};
use vpmu_guest::files;

const POLICY: &str =
    "[tenants.acme]\ncounters = 3\nevents = ['instructions', 'branches', 'cycles']\n";
const EXACT: [u64; 2] = [2_000_004, 1_000_000];

struct Tenant {
    broker: Broker,
    guest: Guest,
}

pub(crate) fn each_is_at_work(model: &str) {
    let broker = Broker::start(POLICY, "");
    let guest = Guest::boot(&format!(
        "--cpus 1 --vpmu=model={model} --tenant acme {}",
        broker.option()
    ));
    let mut tenant = Tenant { broker, guest };
    tenant.events(model);
    tenant.counters(model);
    tenant.samples();
    tenant.guest.assert_clean_log();
    match model {
        "amd" => tenant.introspection(),
        _ => tenant.branch_traces(model),
    }
    tenant.guest.assert_clean_log();
    tenant.budget();
    tenant.guest.assert_clean_log();
}

impl Tenant {
    /// The broker has sent the new terms when it answers, but the VM may not have read them.
    fn set(&self, values: &str) {
        self.broker.quota(&format!("set acme {values} counters=0"));
        wait_for("the new terms", || {
            self.guest.ps()["lease"]["counters"] == 0
        });
        self.broker.quota("set acme counters=");
        wait_for("the new terms", || {
            self.guest.ps()["lease"]["counters"] == 3
        });
    }

    /// A count that is missing is zero.
    fn count(&mut self, events: &str) -> Vec<u64> {
        let counts = try_stat(&mut self.guest, events, "loop");
        counts.into_iter().map(Option::unwrap_or_default).collect()
    }

    fn events(&mut self, model: &str) {
        let raw = match (model, tallyvm_tests::cpu::own_model()) {
            ("intel", _) | ("paravirt", "intel") => "rc4:u",
            _ => "rc2:u",
        };
        assert_eq!(self.count(&format!("instructions:u,{raw}")), EXACT);
        self.set("events=instructions,cycles");
        assert_eq!(
            self.count(&format!("instructions:u,branches:u,{raw}")),
            [EXACT[0], 0, 0]
        );
        assert!(
            self.guest.lost("denied") && self.guest.stderr().contains("branches:u is not counted")
        );
        wait_for("the denial", || self.broker.usage("acme", "denials") > 0.0);
        assert!(self.broker.audit("denied")[0].starts_with("branches:u"));
        self.set("events=");
    }

    fn counters(&mut self, model: &str) {
        // One of Intel's is a fixed one.
        assert_eq!(
            self.guest.ps()["counters"],
            if model == "intel" { 2 } else { 3 }
        );
        self.broker.quota("set acme counters=1");
        wait_for("the cut", || {
            self.guest
                .stderr()
                .contains("now has 1 counter: acme's quota is counters = 1")
        });
        let counts = self.count("instructions:u,branches:u");
        assert!(
            counts == [EXACT[0], 0] || counts == [0, EXACT[1]],
            "{counts:?}"
        );
        assert!(self.guest.lost("over-quota"));
        self.set("");
        assert_eq!(self.count("instructions:u,branches:u"), EXACT);
    }

    fn samples(&mut self) {
        const RATE: f64 = 20.0;
        self.set(&format!("samples_per_second={RATE}"));
        let (start, before) = (Instant::now(), self.broker.usage("acme", "samples"));
        self.guest
            .sh(&format!("{RECORD} -e instructions:u -c 1 split 5"));
        wait_for("the drops", || self.broker.usage("acme", "drops") > 0.0);
        let samples = self.broker.usage("acme", "samples") - before;
        let most = RATE * (start.elapsed().as_secs_f64() + 0.2);
        println!("{samples} samples of at most {most:.0}");
        assert!((1.0..=most).contains(&samples) && self.guest.lost("rate-capped"));
    }

    fn branch_traces(&mut self, model: &str) {
        let records = |tenant: &mut Self| {
            let trace = match model {
                "intel" => format!(
                    "{RECORD} --per-thread -e intel_bts//u branches; perf script -i /tmp/perf.data --itrace=b -F ip 2>/dev/null | wc -l"
                ),
                _ => {
                    "session trace /tmp/trace branches; echo $(($(wc -c < /tmp/trace) / 16))".into()
                }
            };
            tenant
                .guest
                .sh(&trace)
                .lines()
                .last()
                .unwrap()
                .parse::<u64>()
                .unwrap()
        };
        assert!(records(self) > 10_000);
        self.set("bts=false");
        assert!(records(self) < 100 && self.guest.lost("trace-denied"));
    }

    fn introspection(&mut self) {
        let name = self.guest.name().to_owned();
        for (depth, has_kernel) in [("kernel", true), ("none", false)] {
            self.set(&format!("introspect={depth}"));
            let mut recorder = Watcher::record(&format!("{name} -e cpu-clock --off-cpu"));
            self.guest.sh("tower k 20000");
            let stacks: Stacks = recorder.stacks();
            assert!(stacks.with(";guest-kernel;").total() > 0);
            assert_eq!(
                stacks.with("entry_SYSCALL").with(";guest-kernel;").total() > 0,
                has_kernel
            );
            assert_eq!(
                stacks.with("tower").total() + stacks.with(";main;a").total(),
                0
            );
            let waits = format!("tallyvm report {} --off-cpu", recorder.file().display());
            let (status, said) = host::try_sh(&waits);
            assert!(
                status == 1 && said.contains("its waits are hidden"),
                "{said}"
            );
            assert_eq!(self.own_file(), None);
            let (status, said) = host::try_sh(&format!("tallyvm trace {name}"));
            assert!(
                status == 1 && said.contains(&format!("introspect = {depth}")),
                "{said}"
            );
        }
        self.set("introspect=full");
        host::sh(&format!(
            "tallyvm trace {name} --branches 5; tallyvm stat {name} -I 0.1 --duration 0.5"
        ));
        let _recorder = Watcher::record(&format!("{name} -e cpu-clock"));
        assert_eq!(self.own_file().unwrap(), b"secret\n");
        wait_for("the audit log", || self.broker.audit("profiled").len() == 4);
        assert!(self.broker.audit("traced")[0].starts_with("traced by user 0"));
    }

    /// What the VMM gives a profiler of a file that only the guest has.
    fn own_file(&mut self) -> Option<Vec<u8>> {
        self.guest.sh("echo secret > /dev/shm/file");
        let vms = control::running().unwrap();
        let vm = vms
            .iter()
            .find(|vm| vm.name().to_string() == self.guest.name())
            .unwrap();
        let (socket, _) = vm.connect().unwrap();
        control::exchange(&socket, &ExtraRequest::Files, Duration::from_secs(60)).unwrap();
        let file = files::File::Path("/dev/shm/file".into());
        files::send(
            &socket,
            &files::Query {
                file,
                offset: 0,
                length: 9,
            },
        )
        .unwrap();
        files::receive::<files::Reply>(&socket)
            .unwrap()
            .map(|part| part.bytes)
    }

    fn budget(&mut self) {
        let used =
            self.broker.quota("usage")["tenants"]["acme"]["today"]["counter_seconds"].as_f64();
        self.broker.quota(&format!(
            "set acme counter_hours_per_day={}",
            (used.unwrap() + 2.0) / 3600.0
        ));
        wait_for("the budget to run out", || {
            self.guest
                .sh("perf stat -a -e instructions,branches sleep 1");
            self.guest
                .stderr()
                .contains("used up its counter_hours_per_day")
        });
        assert_eq!(self.count("instructions:u"), [0]);
    }
}
