//! A small root file system.

use std::path::PathBuf;

use tempfile::TempDir;

use crate::{Guest, Vm, assert_clean, host};

/// Busybox and a few workloads, whose init is a shell on the console.
pub struct Root(TempDir);

impl Root {
    /// Makes the folder `tree`, and of that `root.img`.
    #[expect(clippy::new_without_default, reason = "it runs a command")]
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        host::sh(&format!(
            r#"set -e; cd {}; PATH=$PATH:/sbin:/usr/sbin
            mkdir -p tree/bin tree/sbin tree/tmp tree/proc tree/lib
            cp /bin/busybox $WORKLOADS/span $WORKLOADS/static-tower tree/bin
            ln -s busybox tree/bin/sh
            printf '#!/bin/sh\n/bin/busybox mount -t proc proc /proc; echo; echo booted; exec sh' > tree/sbin/init
            chmod +x tree/sbin/init
            mkfs.ext4 -q -d tree root.img 16M"#,
            folder.path().display()
        ));
        Self(folder)
    }

    /// A path beside the image.
    pub fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// The options that make it a guest's disk.
    pub fn option(&self) -> String {
        format!("--memory 256M --disk {}", self.file("root.img").display())
    }

    /// Returns once its shell runs.
    pub fn boot(&self, options: &str) -> Guest {
        let mut vm = Vm::start(&format!("{} {options}", self.option()));
        vm.read_to("booted");
        Guest::on_console(vm)
    }
}

/// Starts the `span` workload in a guest on a [`Root`], and returns once it counts.
pub fn start_counting(guest: &mut Guest) {
    guest.sh("span > /tmp/result & until [ -e /tmp/counting ]; do sleep 0.1; done");
}

/// Ends it, and asserts that it has missed no instruction.
pub fn assert_exact(guest: &mut Guest) {
    let result =
        guest.sh("touch /tmp/go; until [ -s /tmp/result ]; do sleep 0.1; done; cat /tmp/result");
    let own: u32 = result.lines().next().unwrap()["own ".len()..]
        .parse()
        .expect(&result);
    assert!(own < 100 && result.ends_with("miscounted 0"), "{result}");
    // Busybox's dmesg has no levels, but shows them.
    assert_clean(&guest.sh("dmesg -r | grep '^<[0-4]>'; true"));
}
