//! What is to be booted: the kernel, its command line, and the folders that the guest sees.

use std::collections::HashMap;
use std::env;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use tallyvm_images::initramfs::{self, Needs};
use tallyvm_images::lab::Flavour;
use tallyvm_images::layout::{Export, Layout};
use tallyvm_images::session::Plan;
use tallyvm_images::{Cache, Kernel, init, modules_disk};
use tallyvm_machine::snapshot::{Snapshot, check_not_saved};
use tallyvm_machine::{Disk, KernelKind, Tap};
use vpmu_kvm::Options as VpmuOptions;

use super::Args;
use super::devices::DiskOption;
use crate::units::{MIB, format_size};

/// Below this, Linux dies before it can say why.
const LINUX_MIN_MEMORY: u64 = 128 * MIB;
/// A panic or a reboot ends the VM, through the keyboard controller's reset line.
const LINUX_ARGS: &str = "console=ttyS0 reboot=k panic=-1";
/// Without a legacy BIOS to fall back on, Linux must be told to reboot through ACPI.
const DISK_ARGS: &str = "console=ttyS0 reboot=acpi panic=-1";

pub(super) enum Kind {
    /// Linux with our init, which runs a command.
    Session(Box<Plan>),
    /// Linux with our init, which hands over to a disk's.
    Disk,
    /// Linux with the user's initrd, or with a snapshot's.
    OwnInitrd,
    BareMetal,
}

/// A guest whose options have been checked.
pub(super) struct Guest<'a> {
    pub(super) args: &'a Args,
    pub(super) kind: Kind,
    pub(super) exports: Vec<Export>,
    pub(super) disks: Vec<Disk>,
    pub(super) snapshot: Option<Arc<Snapshot>>,
}

pub(super) struct BootFiles {
    pub(super) kernel: PathBuf,
    pub(super) initrd: Option<PathBuf>,
    pub(super) modules: Option<Disk>,
}

impl<'a> Guest<'a> {
    /// Finds the mistakes that can be found quickly.
    pub(super) fn check(args: &'a Args, snapshot: Option<Arc<Snapshot>>) -> anyhow::Result<Self> {
        let is_linux = match &args.kernel {
            Some(kernel) => KernelKind::probe(kernel)?.is_linux(),
            None => true,
        };
        ensure!(
            is_linux || (args.command.is_empty() && args.user.is_none()),
            "only Linux can run a command, and this kernel is a bare-metal one; \
             leave the command and --user out, or pass arguments with --append"
        );
        ensure!(
            !is_linux || args.memory >= LINUX_MIN_MEMORY,
            "Linux does not boot in {}; give --memory {} or more",
            format_size(args.memory),
            format_size(LINUX_MIN_MEMORY)
        );
        if let Some(initrd) = &args.initrd {
            check_initrd(initrd)?;
        }

        check_distinct(&args.disk)?;
        let has_disk = !args.disk.is_empty();
        let disks: Vec<_> = match &snapshot {
            Some(snapshot) => snapshot.disks(&Vec::from_iter(
                args.disk
                    .iter()
                    .map(|disk| (disk.path.clone(), disk.is_writable)),
            ))?,
            None => (args.disk.iter().map(DiskOption::open)).collect::<Result<_, _>>()?,
        };
        disks.iter().try_for_each(check_not_saved)?;
        if is_linux && has_disk && args.initrd.is_none() {
            init::check_root(&args.append.join(" "))?;
        }
        let (kind, exports) = match (is_linux, &args.initrd) {
            (false, _) => (Kind::BareMetal, Layout::shares_only(&args.share)?),
            (true, None) if snapshot.is_some() => (Kind::OwnInitrd, Vec::new()),
            (true, Some(_)) => (Kind::OwnInitrd, Layout::shares_only(&args.share)?),
            (true, None) if has_disk && args.command.is_empty() => {
                (Kind::Disk, Layout::shares_only(&args.share)?)
            }
            (true, None) if has_disk => {
                let layout = Layout::on_disk(&args.share)?;
                let plan = Plan::on_disk(args.command.clone(), layout.mounts);
                (Kind::Session(Box::new(plan)), layout.exports)
            }
            (true, None) => {
                let cwd = env::current_dir()
                    .context("cannot find the current folder; change to one that exists")?;
                let layout = Layout::new(&cwd, &args.share)?;
                let mut plan = Plan::new(args.command.clone(), &layout);
                if let Some(user) = &args.user {
                    plan.user = user.clone();
                }
                (Kind::Session(Box::new(plan)), layout.exports)
            }
        };
        Ok(Self {
            args,
            kind,
            exports,
            disks,
            snapshot,
        })
    }

    /// Whether it is a machine that lasts: one that reboots, and is asked to shut down.
    pub(super) fn is_lasting(&self) -> bool {
        match &self.snapshot {
            Some(snapshot) => snapshot.reboots(),
            None => !self.disks.is_empty() && matches!(self.kind, Kind::Disk | Kind::OwnInitrd),
        }
    }

    pub(super) fn vpmu(&self) -> anyhow::Result<Option<VpmuOptions>> {
        Ok(match &self.snapshot {
            Some(snapshot) => snapshot.vpmu_options(self.args.vpmu())?,
            None => self.args.vpmu().cloned(),
        })
    }

    pub(super) fn has_network(&self) -> bool {
        !self.args.net.is_empty() || self.snapshot.as_ref().is_some_and(|it| it.has_taps())
    }

    pub(super) fn taps(&self) -> Result<Vec<Tap>, tallyvm_machine::Error> {
        let nets = self.args.net.iter();
        match &self.snapshot {
            Some(snapshot) => {
                snapshot.taps(&Vec::from_iter(nets.map(|net| (net.tap.clone(), net.mac))))
            }
            None => nets.map(|net| Tap::open(&net.tap, net.mac)).collect(),
        }
    }

    /// Fetches and builds whatever the cache lacks.
    pub(super) fn boot_files(&self, emulated: bool) -> anyhow::Result<BootFiles> {
        let Args {
            kernel: named,
            initrd,
            ..
        } = self.args;
        let needs_our_init = matches!(self.kind, Kind::Session(_) | Kind::Disk);
        if let Some(kernel) = named
            && !needs_our_init
        {
            return Ok(BootFiles {
                kernel: kernel.clone(),
                initrd: initrd.clone(),
                modules: None,
            });
        }

        let cache = Cache::open()?;
        let linux = match named {
            Some(path) => Kernel::from_file(&cache, path)?,
            None => Kernel::find_default(&cache)?,
        };
        let kernel = match named {
            Some(path) => path.clone(),
            // An emulated CPU takes seconds to decompress a bzImage.
            None if emulated => linux.elf(&cache)?,
            None => linux.image().to_owned(),
        };
        let needs = Needs {
            paravirt: self.args.is_paravirt(),
            disk: needs_our_init && !self.disks.is_empty(),
            network: self.has_network(),
        };
        let initrd = match initrd {
            Some(path) => path.clone(),
            None => initramfs::build_for(&cache, &linux, needs)?,
        };
        let modules = needs
            .disk
            .then(|| modules_disk::build(&cache, &linux))
            .transpose()?
            .flatten();
        Ok(BootFiles {
            kernel,
            initrd: Some(initrd),
            modules: modules
                .map(|path| Disk::built_in(&path, modules_disk::SERIAL))
                .transpose()?,
        })
    }

    /// The kernel's command line. The user's words come last, so that they win.
    pub(super) fn cmdline(&self) -> String {
        if let Some(snapshot) = &self.snapshot {
            return snapshot.cmdline().into();
        }
        let mut words = match self.kind {
            Kind::Session(_) if self.args.kernel.is_none() && !self.has_network() => {
                vec![LINUX_ARGS, init::KERNEL_ARGS, init::OFFLINE_ARGS]
            }
            Kind::Session(_) => vec![LINUX_ARGS, init::KERNEL_ARGS],
            // An emulated CPU needs the short cuts.
            Kind::Disk if Flavour::current().is_some() => {
                vec![DISK_ARGS, init::BOOT_DISK, init::KERNEL_ARGS]
            }
            Kind::Disk => vec![DISK_ARGS, init::BOOT_DISK],
            Kind::OwnInitrd => vec![LINUX_ARGS],
            Kind::BareMetal => vec![],
        };
        // Each byte on the console costs VM exits. A panic makes the kernel talk regardless.
        let has_reader = self.args.verbose || self.args.console.is_some();
        if !has_reader && !matches!(self.kind, Kind::BareMetal) {
            words.push("quiet");
        }
        if !matches!(self.kind, Kind::BareMetal) {
            words.extend(Flavour::current().map(Flavour::guest_kernel_args));
        }
        words.extend(self.args.append.iter().map(String::as_str));
        words.join(" ")
    }
}

/// A disk's lock would otherwise blame another VM.
fn check_distinct(disks: &[DiskOption]) -> anyhow::Result<()> {
    let mut is_written = HashMap::new();
    for disk in disks {
        let path = disk.path.canonicalize().unwrap_or(disk.path.clone());
        let earlier = is_written.insert(path, disk.is_writable);
        ensure!(
            !earlier.is_some_and(|is_writable| is_writable || disk.is_writable),
            "the disk {} is given twice; leave one out",
            disk.path.display()
        );
    }
    Ok(())
}

fn check_initrd(path: &Path) -> anyhow::Result<()> {
    let unreadable = || format!("cannot read the initrd {}", path.display());
    // Opening a FIFO would block.
    ensure!(
        path.metadata().with_context(unreadable)?.is_file(),
        "the initrd {} is not a regular file; give --initrd a cpio archive",
        path.display()
    );
    File::open(path).map(drop).with_context(unreadable)
}
