//! A small root file system.

use std::path::PathBuf;

use tallyvm_tests::{Guest, Vm, host};
use tempfile::TempDir;

/// Busybox and a few workloads, whose init is a shell on the console.
pub(crate) struct Root(TempDir);

impl Root {
    pub(crate) fn new() -> Self {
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
    pub(crate) fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn option(&self) -> String {
        format!("--memory 256M --disk {}", self.file("root.img").display())
    }

    pub(crate) fn boot(&self, options: &str) -> Guest {
        let mut vm = Vm::start(&format!("{} {options}", self.option()));
        vm.read_to("booted");
        Guest::on_console(vm)
    }
}
