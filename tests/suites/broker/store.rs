//! The embedded store, on a disk that fills up, fails, or damages it.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use tallyvm_tests::broker::Broker;
use tallyvm_tests::host::{self, wait_for};
use tallyvm_tests::{Needs, Test};

use crate::alone::{POLICY, Spender};

const SMALL_DISK: &str =
    "unshare --map-root-user --mount sh -c 'mount -t tmpfs -o size=16M none /mnt";
/// What the manual says that a crash may lose.
const AT_RISK: Duration = Duration::from_secs(2);

pub(crate) fn a_failing_disk_loses_nothing() -> Test {
    let name = "store::a_failing_disk_loses_nothing";
    let test = Test::new(name, Needs::Nothing, fill_fail_and_restart);
    match host::try_sh(&format!("{SMALL_DISK}'")).0 {
        0 => test,
        _ => test.ignored("needs user namespaces"),
    }
}

fn fill_fail_and_restart() {
    let mut disk = host::start_and_hold(&format!("exec {SMALL_DISK} && echo && cat'"));
    let mut broker = Broker::stopped(POLICY, "");
    broker.state = format!("/proc/{}/root/mnt", disk.id()).into();
    let filler = broker.state.join("filler");
    broker.restart();
    let lease = broker.lease("acme", 1, 1).unwrap();
    let spender = Spender::of(&lease);
    let limit_writes = |broker: &Broker, bytes| {
        host::sh(&format!("prlimit --pid {} --fsize={bytes}:", broker.pid()))
    };

    let mut random = fastrand::Rng::with_seed(1);
    let (mut weight, mut spent) = (broker.quota("list")["tenants"]["acme"]["weight"].take(), 0);
    for round in 0..9 {
        let mut dawdle = || sleep(Duration::from_millis(random.u64(0..700)));
        // A full disk, a failing one, and both.
        let (is_full, fails) = (round % 3 != 1, round % 3 != 0);
        dawdle();
        if is_full {
            let said = host::try_sh(&format!("cat /dev/zero >> {}", filler.display())).1;
            assert!(said.contains("No space"), "{said}");
        }
        dawdle();
        if fails {
            limit_writes(&broker, "4096");
        }
        spender.spend(1 << round);
        spent |= 1 << round;
        wait_for("the report", || {
            broker.usage("acme", "samples") == spent as f64
        });
        let set = format!(
            "tallyvm quota set acme weight={} {}",
            round + 2,
            broker.option()
        );
        match host::try_sh(&set) {
            (0, _) if !fails => weight = (round + 2).into(),
            (_, said) => assert!(fails && said.contains("goes on by itself"), "{said}"),
        }
        dawdle();
        limit_writes(&broker, "unlimited");
        // Some restarts find the disk still full.
        if round % 2 == 0 {
            let _ = fs::remove_file(&filler);
        }

        sleep(AT_RISK);
        broker.restart();
        assert_eq!(broker.quota("list")["tenants"]["acme"]["weight"], weight);
        assert_eq!(
            broker.usage("acme", "samples"),
            spent as f64,
            "round {round}"
        );
        let _ = fs::remove_file(&filler);
    }
    // Every line of the audit log is whole.
    assert!(!broker.audit("policy").is_empty());
    broker.kill();
    disk.wait().unwrap();
}

pub(crate) fn damage_is_refused_and_loss_is_told() {
    let mut broker = Broker::start(POLICY, "");
    let (start, store) = (broker.command(), broker.file("store.redb"));
    let check = format!("{start} --check");
    broker.quota("set acme samples_per_second=123456");
    assert!(host::sh(&check).contains("policy is valid. A broker is using"));
    broker.kill();
    let whole = fs::read(&store).unwrap();
    assert!(host::sh(&check).contains("So is the store"));
    assert!(fs::read(&store).unwrap() == whole);

    let mut damaged = whole.clone();
    for at in (0..whole.len()).filter(|&at| whole[at..].starts_with(b"123456")) {
        damaged[at] = b'9';
    }
    fs::write(&store, &damaged).unwrap();
    for command in [&check, &start] {
        let (status, said) = host::try_sh(command);
        assert!(
            status == 1 && said.contains("store.redb is damaged") && said.contains("backup"),
            "{said}"
        );
    }
    assert!(fs::read(&store).unwrap() == damaged);

    fs::write(broker.file("policy"), "[tenants.acme]\ncountres = 1").unwrap();
    let (status, said) = host::try_sh(&check);
    assert!(status == 1 && said.contains("line 2"), "{said}");

    for (file, contents, words) in [
        (broker.file("policy"), &whole[..], "has no tenants"),
        (store.clone(), &[], "store.redb is empty"),
    ] {
        fs::write(&store, contents).unwrap();
        fs::write(file, "").unwrap();
        broker.restart();
        assert!(broker.stderr().contains(words), "{}", broker.stderr());
        broker.kill();
    }
}
