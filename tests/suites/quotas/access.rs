//! Who gets what from the broker.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use tallyvm_tests::broker::{Broker, applicant, exactly};
use tallyvm_tests::host::{self, Nobody, Setting, assert_refused};
use vpmu_lease::Connection;
use vpmu_lease::protocol::{Request, encode};

const POLICY: &str = "[tenants.acme]\nusers = ['nobody']\ncounters = 2\nbts = false
events = ['instructions']\n[tenants.other]\n[tenants.none]\ncounters = 0";
const BARE: &str = "run --cpus 1 --memory 16M --kernel bare --append once";

pub(crate) fn named_values_past_the_quota_are_refused() {
    let broker = Broker::start(POLICY, "");
    let run = |words| format!("cd $WORKLOADS; tallyvm {BARE} {} {words}", broker.option());
    for (words, limit) in [
        ("--tenant acme --vpmu=counters=3", "counters = 2"),
        ("--tenant none --vpmu=model=amd", "counters = 0"),
        ("--tenant acne", "did you mean acme?"),
        ("--vpmu", "--tenant"),
    ] {
        assert_refused(&run(words), &[limit]);
    }
    assert_refused(&run("--tenant acme --vpmu=bts=on"), &["bts = false"]);
    assert!(host::sh(&run("--tenant acme --vpmu")).contains("counters 2\n"));
    let said = host::sh(&run("--tenant none --vpmu"));
    assert!(
        said.contains("gets no PMU") && said.contains("counters 0\n"),
        "{said}"
    );
}

struct HostConfig;

impl Drop for HostConfig {
    fn drop(&mut self) {
        fs::remove_file("/etc/tallyvm/config.toml").unwrap();
    }
}

pub(crate) fn a_required_broker_cannot_be_skipped() {
    let (mut broker, lax) = (
        Broker::start(POLICY, ""),
        Broker::start("[tenants.acme]\nusers = ['nobody']", ""),
    );
    let socket = broker.file("socket");
    host::sh(&format!(
        "mkdir -p /etc/tallyvm; echo \"broker = '{}'\" > /etc/tallyvm/config.toml",
        socket.display()
    ));
    let (_config, nobody) = (HostConfig, Nobody::new());
    let run = |words: &str| nobody.tallyvm(&format!("{BARE} --vpmu {words}"));
    assert!(host::sh(&run("")).contains("counters 2\n"));
    assert_refused(&run(&lax.option()), &["must use the broker"]);
    assert_refused(
        &run(&format!("{} --broker-relay", lax.option())),
        &["must use the broker"],
    );

    broker.kill();
    let said = host::sh(&run(""));
    assert!(
        said.contains("broker is down") && said.contains("counters 0\n"),
        "{said}"
    );
    host::sh("chown nobody /etc/tallyvm/config.toml");
    assert_refused(&run(""), &["give it to root"]);
}

pub(crate) fn users_keep_to_their_tenants() {
    let (broker, nobody) = (Broker::start(POLICY, ""), Nobody::new());
    let tallyvm = |words| nobody.tallyvm(&format!("{words} {}", broker.option()));
    assert_refused(
        &tallyvm(format!("{BARE} --tenant other")),
        &["nobody may not act for other"],
    );
    let (status, said) = host::try_sh(&tallyvm("quota set acme counters=6".into()));
    assert!(status == 1 && said.contains("only root"), "{said}");
    for words in ["quota list", "quota usage"] {
        let table = host::sh(&tallyvm(words.into()));
        assert!(
            table.contains("acme") && !table.contains("other"),
            "{table}"
        );
    }
    assert_eq!(broker.audit("denied").len(), 2);
    broker.quota("set other groups=nogroup");
    host::sh(&tallyvm(format!("{BARE} --tenant other")));
}

pub(crate) fn the_broker_lends_only_what_is_allowed() {
    let (broker, nobody) = (Broker::start(POLICY, ""), Nobody::new());
    let _debians = Setting::sysctl("perf_event_paranoid", 3);
    let _no_module = Setting::no_reservation();
    let words = BARE.replace(" --append once", "");
    let said = host::try_sh(&nobody.tallyvm(&format!(
        "{words} --vpmu=source=hardware,on-loss=fail {}",
        broker.option()
    )));
    assert!(
        said.0 == 42
            && said
                .1
                .contains("loop 2000002\nloop 2000002\nexact-sequences 1000\nunmasked 1\n"),
        "{said:?}"
    );

    let mut vm = Connection::new(Connection::dial(&broker.file("socket")).unwrap()).unwrap();
    vm.call(&Request::Join(applicant("acme", 1))).unwrap();
    vm.call(&Request::Take(exactly(1))).unwrap();
    let mut lends = |thread: u32, event: &str| {
        let (thread, event) = (thread as i32, event.into());
        vm.call(&Request::Open { thread, event }).is_ok()
    };
    let own = std::process::id();
    assert!(lends(own, "instructions:u") && lends(own, "rc0"));
    assert!(
        !lends(own, "branches") && !lends(own, "r10000c0") && !lends(broker.pid(), "instructions")
    );
}

pub(crate) fn bad_clients_hurt_no_other() {
    let broker = Broker::start(POLICY, "");
    let good = broker.lease("acme", 1, 2).unwrap();
    let connect = || UnixStream::connect(broker.file("socket")).unwrap();
    let (list, header) = (encode(&Request::List), |size: u32| {
        [1, size].map(u32::to_le_bytes).concat()
    });
    let body = |text: &[u8]| [&header(text.len() as u32), text].concat();
    let mut clients = [
        (header(u32::MAX), "the limit is"),
        (b"GET / HTTP/1.0\r\n\r\n"[..8].into(), "protocol version"),
        (body(&[b'['; 9000]), "not understood"),
        (
            body(b"{\"request\":\"join\",\"vm\":\"\",\"vcpus\":0}"),
            "has vCPUs",
        ),
        (body(b"{\"request\":\"probe\"}"), "no lease"),
        (list[..list.len() - 1].into(), ""),
        (Vec::new(), ""),
    ]
    .map(|(bytes, complaint)| {
        let mut stream = connect();
        stream.write_all(&bytes).unwrap();
        (stream, complaint)
    });
    std::thread::scope(|scope| {
        // This one asks for ever, and reads nothing.
        scope.spawn(|| {
            let mut flood = connect();
            while flood.write_all(&list).is_ok() {}
        });
        broker.lease("other", 1, 1).unwrap();
        broker.quota("set acme counters=1");
        host::wait_for("the new terms", || good.terms().counters == 1);
    });
    for (stream, complaint) in &mut clients {
        let mut said = Vec::new();
        stream.read_to_end(&mut said).unwrap();
        assert!(
            String::from_utf8_lossy(&said).contains(*complaint),
            "{complaint}"
        );
    }
    assert!(good.is_connected());
}
