//! Disks, and the other devices of a guest that runs a command on one.

use std::fs;

use nix::sys::signal::Signal;
use tallyvm_tests::host::{self, assert_refused};
use tallyvm_tests::profile::Watcher;
use tallyvm_tests::root::Root;
use tallyvm_tests::{Guest, Vm, branches};

pub(crate) fn mistakes_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().display();
    host::sh(&format!(
        "cd {path}; : > empty; printf 'QFI\\373\\0\\0\\0\\3' > qcow; printf 'QFI\\373' > raw
         truncate -s 1M qcow raw"
    ));
    let _user = {
        let mut vm = Vm::bare(&format!(
            "--cpus 1 --append spin --disk {path}/raw,ro --disk {path}/qcow,ro,format=raw"
        ));
        vm.read_to("counters");
        vm
    };
    for (options, words) in [
        ("--disk missing", ["missing", "raw image"]),
        ("--disk .", ["neither a file", "raw image"]),
        ("--disk empty", ["is empty", "truncate"]),
        (
            "--disk qcow,ro",
            ["qcow2 image; add `,format=qcow2`", "`,format=raw`"],
        ),
        (
            "--disk raw,ro --append root=254:1",
            ["root=254:1", "PARTUUID="],
        ),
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

/// Each partition has a root, whose `/which` has its name. The first disk has a GPT.
pub(crate) fn the_named_root_boots() {
    const UUID: &str = "01234567-89AB-4CDE-8F01-23456789ABCD";
    let root = Root::new();
    let run = format!(
        "cd {}; tallyvm run --cpus 1 --memory 256M --disk gpt --disk mbr",
        root.file("").display()
    );
    host::sh(&format!(
        r#"set -e; cd {}; PATH=$PATH:/sbin:/usr/sbin; truncate -s 20M gpt mbr
        printf 'label: gpt\n,8M\nsize=8M, uuid={UUID}, name="slot é"' | sfdisk -q gpt
        printf 'label: dos\nlabel-id: 0xc0ffee\n,8M\n,8M' | sfdisk -q mbr
        make() {{ echo $1 > tree/which; mkfs.ext4 -qF -d tree -E offset=$(($3 << 20)) $4 $2 8M; }}
        make vda1 gpt 1 '-L twin'; make vda2 gpt 9 '-L twin'
        make vdb1 mbr 1 '-U {UUID}'; make vdb2 mbr 9 '-L Twin'"#,
        root.file("").display()
    ));
    let boot = |name: &str| format!("{run} --append 'root={name}' -- /bin/busybox cat /which");
    for (name, partition) in [
        (&*format!("PARTUUID={UUID}"), "vda2\n"),
        ("LABEL=Twin", "vdb2\n"),
        (&format!("UUID={UUID}"), "vdb1\n"),
        ("PARTLABEL=\"slot é\"", "vda2\n"),
        ("PARTUUID=00c0ffee-02", "vdb2\n"),
    ] {
        assert_eq!(host::sh(&boot(name)), partition, "{name}");
    }
    assert_refused(&boot("LABEL=twin"), &["root=LABEL=twin", "vda1", "vda2"]);
    assert_refused(&boot("LABEL=other"), &["root=LABEL=other", "\"Twin\""]);
}

pub(crate) fn a_trace_works_after_a_panic_and_a_reboot() {
    let root = Root::new();
    // A reset that comes sooner after a panic ends the VM.
    let mut guest = root.boot("--cpus 1 --append panic=15");
    let trace = format!("trace {} --duration 10m", guest.name());
    let mut tracer = Watcher::start(&trace);
    guest.write("echo c > /proc/sysrq-trigger\n");
    guest.read_to("booted");
    assert!(tracer.text().ends_with(" panic\n"));
    let later = host::sh(&format!("tallyvm {trace} --branches 100 2>/dev/null"));
    assert_eq!(branches::parse(&later, 2).len(), 100);
}

/// The guest has dropped the program's symbols from its memory.
pub(crate) fn a_program_on_the_disk_is_named() {
    let root = Root::new();
    let mut guest = root.boot("--cpus 1");
    // A new file system's journal cannot be read before its first commit.
    guest.sh("touch /new; sync; static-tower U 0 stored >/dev/null &
              until grep -qx stored /proc/$!/comm; do sleep 1; done; echo 1 > /proc/sys/vm/drop_caches");
    let mut recorder = Watcher::record(guest.name());
    recorder.wait_for(|hot| hot.comm == "stored" && hot.state.name() == "guest-user");
    (recorder.stacks().with(";guest-user;stored;")).assert_most_have(";main;a;b;", 95.0);
}
