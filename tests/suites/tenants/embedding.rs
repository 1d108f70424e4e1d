//! Other VMMs than ours, with the vPMU in them.

use tallyvm_images::lab::Flavour;
use tallyvm_images::{Cache, Kernel, init};
use tallyvm_tests::host;
use tallyvm_tests::perf::{RECORD, assert_near};

pub(crate) fn a_bare_kvm_loop_counts() {
    assert_eq!(host::sh(env!("CARGO_BIN_EXE_embed")), "2002 instructions\n");
}

/// With the stock kernel, and an initramfs that has perf.
pub(crate) fn the_example_vmm_counts_and_samples() {
    const PERIOD: u64 = 2_000_003;
    const INSTRUCTIONS: u64 = 5 * 2 * 4 * 5_000_011;
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().display();
    let init = format!(
        "#!/bin/busybox sh
        export PATH=/bin:/usr/bin; busybox mount -t proc proc /proc; busybox mount -t sysfs sys /sys
        echo 0 > /proc/sys/kernel/perf_cpu_time_max_percent
        echo; echo result $(perf stat -x, -e instructions:u,branches:u loop 2>&1 | busybox cut -d, -f1)
        echo result $(rdpmc loop)
        {RECORD} --synth=no -e instructions:u -c {PERIOD} split 5
        echo result $(perf report --stats -i /tmp/perf.data | busybox awk '/SAMPLE/ {{ print $3; exit }}')
        busybox stty sane; busybox reboot -f"
    );
    std::fs::write(folder.path().join("init"), init).unwrap();
    host::sh(&format!(
        "set -e; cd {path}; mkdir -p root/bin root/proc root/sys root/tmp; install init root
        cp /bin/busybox $WORKLOADS/loop $WORKLOADS/rdpmc $WORKLOADS/split $(command -v perf) root/bin
        cp --parents $(ldd root/bin/perf | grep -o '/[^ ]*') root
        cd root; find . | busybox cpio -o -H newc > ../initramfs 2> /dev/null"
    ));

    let cache = Cache::open().unwrap();
    let kernel = Kernel::find_default(&cache).unwrap().elf(&cache).unwrap();
    let for_a_lab = Flavour::current().map_or("", Flavour::guest_kernel_args);
    for model in ["amd", "intel"] {
        let console = host::sh(&format!(
            "timeout 10m {} '{}' {path}/initramfs model={model},source=hardware 'quiet {} {for_a_lab}'",
            env!("CARGO_BIN_EXE_example-vmm"),
            kernel.display(),
            init::KERNEL_ARGS,
        ));
        let results = Vec::from_iter(
            console
                .lines()
                .filter_map(|line| line.strip_prefix("result ")),
        );
        let [counts, rdpmc, samples] = results[..] else {
            panic!("{model}: {console}");
        };
        assert_eq!((counts, rdpmc), ("2000004 1000000", "2000002"), "{console}");
        assert_near(samples.parse().expect(&console), INSTRUCTIONS / PERIOD, 2);
    }
}
