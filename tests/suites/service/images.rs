//! qcow2 images, ephemeral disks, and the kernel on a disk.

use nix::sys::signal::Signal;
use tallyvm_tests::host::{self, assert_refused};
use tallyvm_tests::root::Root;
use tallyvm_tests::{Guest, Vm};

fn beside(root: &Root, script: &str) -> String {
    format!(
        "set -e; cd {}; PATH=$PATH:/sbin:/usr/sbin; {script}",
        root.file("").display()
    )
}

pub(crate) fn mistakes_are_refused() {
    let root = Root::new();
    host::sh(&beside(
        &root,
        "qemu-img convert -O qcow2 root.img whole; head -c 1000000 whole > cut
         mkdir below; qemu-img create -q -f qcow2 -b ../root.img -F raw below/top
         truncate -s 1M blank; cp root.img broken; debugfs -w -R 'clri <2>' broken
         mkdir tree/boot; echo text > tree/boot/vmlinuz-1; mkfs.ext4 -q -d tree false 16M",
    ));
    for (options, words) in [
        ("cut,format=qcow2", ["truncated", "copy it again"]),
        ("root.img,format=qcow2", ["not a qcow2", "qemu-img info"]),
        ("below/top,format=qcow2", ["outside", "backing=anywhere"]),
        ("whole,format=vmdk", ["format=vmdk", "`,format=qcow2`"]),
        (
            "blank --kernel-from-disk",
            ["no ext4", "without --kernel-from-disk"],
        ),
        ("broken --kernel-from-disk", ["cannot be read", "e2fsck"]),
        (
            "whole,format=qcow2 --kernel-from-disk",
            ["no /boot/vmlinuz", "whole"],
        ),
        (
            "false --kernel-from-disk",
            ["vmlinuz-1", "not a whole Linux"],
        ),
    ] {
        assert_refused(
            &beside(&root, &format!("tallyvm run --disk {options}")),
            &words,
        );
    }
}

pub(crate) fn qcow2_outlives_sigkill() {
    let root = Root::new();
    let base = host::sh(&beside(
        &root,
        "qemu-img convert -c -O qcow2 root.img base; qemu-img create -q -f qcow2 -b base -F qcow2 top
         md5sum base",
    ));
    let top = root.file("top");
    let mut guest = Guest::boot(&format!(
        "--cpus 1 --memory 256M --disk {},format=qcow2",
        top.display()
    ));
    let sum = guest.sh("head -c 3000000 /dev/urandom > /data; sync; md5sum < /data");
    // More is under way when it dies.
    guest.sh("while :; do head -c 999999 /dev/urandom > /more; sync; rm /more; done > /dev/null 2>&1 & sleep 1");
    guest.signal(Signal::SIGKILL);
    guest.finish();

    // Status 3 is for clusters that are only leaked.
    let found =
        "qemu-img check -q top || [ $? = 3 ]; md5sum base; qemu-img convert -O raw top after
        e2fsck -p after > /dev/null; debugfs -R 'cat /data' after 2> /dev/null | md5sum";
    assert_eq!(host::sh(&beside(&root, found)), format!("{base}{sum}\n"));
}

pub(crate) fn ephemeral_guests_share_an_image() {
    let root = Root::new();
    let sum = || host::sh(&beside(&root, "md5sum root.img"));
    let (before, disk) = (sum(), format!("--cpus 1 {},ephemeral", root.option()));
    let mut guests = [(); 3].map(|()| Vm::start(&disk)).map(|mut vm| {
        vm.read_to("booted");
        Guest::on_console(vm)
    });
    assert_refused(
        &format!("tallyvm run {}", root.option()),
        &["in use", "`,ephemeral`"],
    );
    for guest in &mut guests {
        guest.sh(&format!(
            "echo {} >> /note; sync; echo 3 > /proc/sys/vm/drop_caches",
            guest.name()
        ));
    }
    // A snapshot has the writes, and its guests are ephemeral too.
    let (saved, name) = (root.file("saved"), guests[0].name().to_owned());
    host::sh(&format!(
        "tallyvm snapshot --stop {name} {}",
        saved.display()
    ));
    for guest in &mut guests[1..] {
        assert_eq!(guest.sh("cat /note"), guest.name());
        host::sh(&format!("tallyvm stop --now {}", guest.name()));
        assert!(!guest.finish().stderr.contains("to shut down"));
    }
    for _ in 0..2 {
        let mut restored = Guest::restored(Vm::start(&format!("--restore {}", saved.display())));
        assert_eq!(restored.sh("cat /note; echo more >> /note; sync"), name);
    }
    assert_eq!(sum(), before);
}

/// Its /boot is a partition of its own, with an older kernel too.
pub(crate) fn the_disks_own_kernel_boots() {
    const UUID: &str = "01234567-89ab-4cde-8f01-23456789abcd";
    let (root, kernel) = (
        Root::new(),
        &tallyvm_tests::stock_kernels().last().unwrap().1,
    );
    let elf = kernel.elf(&tallyvm_images::Cache::open().unwrap()).unwrap();
    host::sh(&beside(
        &root,
        &format!(
            r#"mkdir -p boot early/proc; cp {} boot/vmlinuz-6.10.0; echo old > boot/vmlinuz-6.9.0
            cp /bin/busybox early
            printf '#!/busybox sh\n/busybox mount -t proc proc /proc; echo; echo booted $(/busybox cat /proc/cmdline); read end' > early/init
            chmod +x early/init; (cd early; find . | busybox cpio -o -H newc) > boot/initrd.img-6.10.0
            truncate -s 120M gpt; printf 'label: gpt\n,96M\n,16M' | sfdisk -q gpt
            mkfs.ext4 -qF -d boot -E offset=$((1 << 20)) gpt 96M
            mkfs.ext4 -qF -d tree -E offset=$((97 << 20)) -U {UUID} gpt 16M"#,
            elf.display()
        ),
    ));
    let options = format!(
        "--cpus 1 --memory 256M --disk {},ro",
        root.file("gpt").display()
    );
    let (_, cmdline) = Vm::start(&format!("{options} --kernel-from-disk")).read_to("booted");
    assert!(
        cmdline.contains(&format!(" ro root=UUID={UUID} ")),
        "{cmdline}"
    );
    let ours = Vm::start(&options);
    host::wait_for("the hint", || {
        ours.stderr().contains("own Linux 6.10.0 is ignored")
    });
}
