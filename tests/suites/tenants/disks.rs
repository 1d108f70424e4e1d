//! Disks, and the other devices of a guest that runs a command on one.

use std::fs;

use nix::sys::signal::Signal;
use tallyvm_tests::host::{self, assert_refused};
use tallyvm_tests::{Guest, Vm};

use crate::root::Root;

pub(crate) fn mistakes_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().display();
    host::sh(&format!(
        "cd {path}; : > empty; printf 'QFI\\373' > qcow; truncate -s 1M qcow raw"
    ));
    let _user = {
        let mut vm = Vm::bare(&format!("--cpus 1 --append spin --disk {path}/raw,ro"));
        vm.read_to("counters");
        vm
    };
    for (options, words) in [
        ("--disk missing", ["missing", "raw image"]),
        ("--disk .", ["neither a file", "raw image"]),
        ("--disk empty", ["is empty", "truncate"]),
        ("--disk qcow", ["qcow2", "qemu-img"]),
        ("--disk raw", ["in use", ",ro"]),
        ("--disk empty --disk ./empty,ro", ["twice", "leave one"]),
        ("--disk raw,readonly", ["raw,readonly", "only `,ro`"]),
        ("--net tap=nonesuch", ["no such interface", "ip tuntap add"]),
        ("--restore .", ["state", "tallyvm snapshot"]),
    ] {
        assert_refused(&format!("cd {path}; tallyvm run {options}"), &words);
    }
}

pub(crate) fn what_was_synced_outlives_sigkill() {
    let root = Root::new();
    let (image, second) = (root.file("root.img"), root.file("second"));
    fs::write(&second, [b'x'; 4096]).unwrap();
    let mut guest = Guest::boot(&format!("{} --disk {},ro", root.option(), second.display()));
    assert_eq!(
        guest.sh("cat /sys/block/vda/queue/write_cache /sys/block/vdb/ro; wc -c < /dev/vdb"),
        "write back\n1\n4096"
    );
    assert_ne!(guest.try_sh("echo y > /dev/vdb").0, 0);
    assert_eq!(
        guest.sh("echo $TALLYVM$WORKLOADS; ls /usr /home 2>/dev/null; true"),
        ""
    );
    assert_eq!(
        guest.sh("cat /sys/class/misc/hw_random/rng_current; head -c 99 /dev/hwrng | wc -c"),
        "virtio_rng.0\n99"
    );
    guest.sh("ls /lib/modules/$(uname -r)/kernel/drivers && grep -q virtio_net /lib/modules/*/modules.dep");

    let mut sum = String::new();
    let vmm = [guest.pid()];
    let write = || sum = guest.sh("head -c 3000000 /dev/urandom > /data; sync; md5sum < /data");
    let flushes =
        tallyvm_tests::perf::host_stat_around("syscalls:sys_enter_fdatasync", &vmm, write);
    assert!(flushes[0] > 0);
    guest.signal(Signal::SIGKILL);
    guest.finish();
    let image = image.display();
    let found = format!(
        "e2fsck -p {image} > /dev/null; debugfs -R 'cat /data' {image} 2> /dev/null | md5sum"
    );
    assert_eq!(host::sh(&found).trim(), sum);
    assert_eq!(fs::read(second).unwrap(), [b'x'; 4096]);
}
