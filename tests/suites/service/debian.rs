//! A Debian image as a provider would get it.

use tallyvm_tests::broker::Broker;
use tallyvm_tests::{Guest, Test, Vm, host, perf};

const IMAGE: &str = "debian.qcow2";

pub(crate) fn unless_missing(test: Test) -> Test {
    match host::tools().join(IMAGE).exists() {
        true => test,
        false => test.ignored("needs the image that `scripts/setup.sh hosts` makes on Debian 12"),
    }
}

pub(crate) fn boots_its_own_kernel_under_a_quota() {
    let broker = Broker::start(
        "[tenants.acme]\ncounters = 2\nevents = ['instructions']",
        "",
    );
    let (folder, base) = (tempfile::tempdir().unwrap(), host::tools().join(IMAGE));
    let (top, base) = (folder.path().join("top"), base.display());
    let top = top.display();
    let sum = || host::sh(&format!("cksum {base}"));
    let before = sum();
    let start = |disk: &str| {
        let quota = broker.option();
        Vm::start(&format!(
            "--cpus 1 --memory 512M --vpmu --tenant acme {quota} --net user --kernel-from-disk --disk {disk},format=qcow2"
        ))
    };
    let log_in = |mut vm: Vm| {
        vm.read_to("permitted by applicable law");
        Guest::on_console(vm)
    };

    let ephemeral = format!("{base},ephemeral");
    let mut guests = [(); 3].map(|()| log_in(start(&ephemeral)));
    for guest in &mut guests {
        assert_eq!(guest.sh("echo mine >> /note; sync; cat /note"), "mine");
    }
    drop(guests);

    host::sh(&format!(
        "qemu-img create -q -f qcow2 -b {base} -F qcow2 {top}"
    ));
    let mut guest = log_in(start(&format!("{top},backing=anywhere")));
    assert!(guest.sh("uname -r").starts_with("6.1."));
    assert_eq!(guest.sh("systemctl is-system-running --wait"), "running");
    guest.sh("until networkctl status | grep -q 10.0.2.15; do sleep 1; done");
    assert_eq!(guest.ps()["lease"]["counters"], 2);
    assert!(perf::stat(&mut guest, "instructions:u", "true")[0] > 0);
    assert_eq!(perf::stat(&mut guest, "cycles:u", "true"), [0]);
    assert!(guest.lost("denied"));

    let data = guest.sh("head -c 30000000 /dev/urandom > /data; sync; md5sum < /data");
    guest.sh("cp -r /usr /more > /dev/null 2>&1 & sleep 5");
    drop(guest);
    let found = host::sh(&format!(
        "set -e; PATH=$PATH:/sbin:/usr/sbin; qemu-img check -q {top} || [ $? = 3 ]
         qemu-img convert -O raw {top} {top}.raw; dd if={top}.raw of={top}.root bs=1M skip=1 conv=sparse status=none
         e2fsck -p {top}.root > /dev/null; debugfs -R 'cat /data' {top}.root 2> /dev/null | md5sum"
    ));
    assert_eq!((found.trim(), sum()), (&*data, before));
}
