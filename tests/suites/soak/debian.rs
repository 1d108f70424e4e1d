//! A Debian of its own, under systemd, with a VMM that has no privileges.

use nix::sys::signal::Signal;
use tallyvm_tests::broker::Broker;
use tallyvm_tests::host::{self, Setting, Tap};
use tallyvm_tests::profile::Watcher;
use tallyvm_tests::{Guest, Vm, perf};

/// `scripts/setup.sh` makes it, and its image.
const ROOT: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/../tools/debian");
const KVM_GROUP: u32 = 4321;

pub(crate) fn serves_a_tenant() {
    let (_tap, _strict) = (
        Tap::add("nobody"),
        Setting::sysctl("perf_event_paranoid", 3),
    );
    let broker = Broker::start(
        "[tenants.acme]\nusers = ['nobody']\ncounters = 2\nevents = ['instructions', 'branches']",
        "",
    );
    let folder = tempfile::tempdir().unwrap();
    let home = folder.path().display();
    let cache = host::LentCache::new();
    let cache = cache.variable();
    host::sh(&format!(
        r#"set -e; cd {home}
        cp --sparse=always {ROOT}.img root.img; cp $TALLYVM $WORKLOADS/loop .
        debugfs -w -R 'write loop loop' root.img
        chown -R nobody .; chgrp {KVM_GROUP} /dev/kvm; chmod 660 /dev/kvm"#
    ));
    let nobody = format!(
        "env PATH={home}:/usr/bin {cache} \
         sh -c 'chown nobody ..; exec setpriv --reuid nobody --regid nogroup --groups {KVM_GROUP} env \"$@\"' -"
    );
    let options =
        format!("--disk {home}/root.img --net tap=tap0,mac=02:00:00:00:00:07 --vpmu --tenant acme");
    let mut vm = Vm::start_under(&nobody, &format!("{options} {}", broker.option()));
    vm.read_to("permitted by applicable law");
    let mut guest = Guest::on_console(vm);
    assert_eq!(guest.sh("systemctl is-system-running --wait"), "running");
    guest.sh("modprobe loop");

    host::wait_for("an answer", || {
        host::try_sh("busybox ping -c 1 -s 9000 192.0.2.2").0 == 0
    });
    assert!(host::sh("ip neighbour").contains("02:00:00:00:00:07"));
    assert_eq!(
        perf::stat(&mut guest, "instructions:u,branches:u", "/loop"),
        [2_000_004, 1_000_000]
    );
    assert_eq!(perf::stat(&mut guest, "cycles:u", "/loop"), [0]);
    assert!(guest.lost("denied"));
    assert_eq!(guest.ps()["source"], "hardware");

    guest.sh("perl -e '1 while 1' > /dev/null 2>&1 &");
    let mut recorder = Watcher::record(&format!("{} --symbols {ROOT}", guest.name()));
    recorder.wait_for(|hot| hot.comm == "perl" && hot.state.name() == "guest-user");
    recorder
        .stacks()
        .with("guest-user;perl")
        .assert_most_have("perl_run;Perl_runops_standard", 80.0);

    guest.signal(Signal::SIGTERM);
    let ended = guest.finish();
    assert_eq!(
        (ended.status, &ended.summary["exit"]["reason"]),
        (Some(0), &"power-off".into()),
        "{}",
        ended.stderr
    );
    host::sh("chmod 666 /dev/kvm");
    assert!(!host::sh(&format!("dumpe2fs -h {home}/root.img")).contains("needs_recovery"));
}
