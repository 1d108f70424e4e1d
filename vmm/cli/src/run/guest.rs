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
use tallyvm_images::session::{Plan, Setup};
use tallyvm_images::{Cache, Kernel, init, modules_disk, modules_index};
use tallyvm_machine::snapshot::{Snapshot, check_not_saved};
use tallyvm_machine::{Disk, DiskAccess, KernelKind};
use vpmu_kvm::Options as VpmuOptions;

use super::Args;
use super::devices::{DiskOption, NetOption};
use super::disk_kernel::{self, DiskKernel};
use crate::units::{MIB, format_size};

/// Below this, Linux dies before it can say why.
const LINUX_MIN_MEMORY: u64 = 128 * MIB;
/// A panic or a reboot ends the VM, through the keyboard controller's reset line.
const LINUX_ARGS: &str = "console=ttyS0 reboot=k panic=-1";
/// Without a legacy BIOS to fall back on, Linux must be told to reboot through ACPI.
const DISK_ARGS: &str = "console=ttyS0 reboot=acpi panic=-1";

/// What keeps a detached guest without a command running.
const IDLE: [&str; 2] = ["sleep", "infinity"];

pub(super) enum Kind {
    /// Linux with our init, which runs a command.
    Session(Box<Plan>),
    /// Linux with our init, which hands over to a disk's.
    Disk,
    /// Linux with the user's initrd, a disk's or a snapshot's.
    OwnInitrd,
    BareMetal,
}

/// A guest whose options have been checked.
pub(super) struct Guest<'a> {
    pub(super) args: &'a Args,
    pub(super) kind: Kind,
    pub(super) exports: Vec<Export>,
    pub(super) disks: Vec<Disk>,
    pub(super) nets: Vec<NetOption>,
    /// Taken before the VMM raises any limit of its own.
    pub(super) setup: Setup,
    disk_kernel: Option<DiskKernel>,
    pub(super) snapshot: Option<Arc<Snapshot>>,
}

pub(super) struct BootFiles {
    pub(super) kernel: PathBuf,
    pub(super) initrd: Option<PathBuf>,
    /// The kernel's modules, for a root on a disk.
    pub(super) modules: Option<Disk>,
    /// The same for a guest on the host's files.
    pub(super) modules_folder: Option<PathBuf>,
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
            Some(snapshot) => snapshot.disks_with(&Vec::from_iter(
                args.disk
                    .iter()
                    .map(|disk| (disk.path.clone(), disk.options)),
            ))?,
            None => (args
                .disk
                .iter()
                .map(|it| Disk::open_with(&it.path, it.options)))
            .collect::<Result<_, _>>()?,
        };
        disks.iter().try_for_each(check_not_saved)?;
        if is_linux && has_disk && args.initrd.is_none() && !args.kernel_from_disk {
            init::check_root(&args.append.join(" "))?;
        }
        let (kind, exports) = match (is_linux, &args.initrd) {
            (false, _) => (Kind::BareMetal, Layout::shares_only(&args.share)?),
            (true, None) if snapshot.is_some() => (Kind::OwnInitrd, Vec::new()),
            (true, initrd) if initrd.is_some() || args.kernel_from_disk => {
                (Kind::OwnInitrd, Layout::shares_only(&args.share)?)
            }
            (true, _) if has_disk && args.command.is_empty() => {
                (Kind::Disk, Layout::shares_only(&args.share)?)
            }
            (true, _) if has_disk => {
                let layout = Layout::on_disk(&args.share)?;
                let plan = Plan::on_disk(args.command.clone(), layout.mounts);
                (Kind::Session(Box::new(plan)), layout.exports)
            }
            (true, _) => {
                let cwd = env::current_dir()
                    .context("cannot find the current folder; change to one that exists")?;
                let layout = Layout::new(&cwd, &args.share)?;
                let mut plan = Plan::new(args.command.clone(), &layout);
                // A shell would exit at once, having no input.
                if args.detach && args.command.is_empty() {
                    plan.command = IDLE.map(Into::into).into();
                }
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
            nets: networks(args, snapshot.as_deref())?,
            setup: Setup::current(),
            disk_kernel: None,
            snapshot,
        })
    }

    /// Reads the first disk's kernel if that is to boot, or else mentions it.
    pub(super) fn look_for_a_kernel(&mut self) -> anyhow::Result<()> {
        let (args, boots_the_disk) = (self.args, matches!(self.kind, Kind::Disk));
        match self.disks.first() {
            Some(disk) if args.kernel_from_disk => {
                self.disk_kernel = Some(DiskKernel::read(disk, args)?)
            }
            Some(disk) if boots_the_disk && args.kernel.is_none() => {
                disk_kernel::mention(disk, args)
            }
            _ => {}
        }
        Ok(())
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

    pub(super) fn user_net(&self) -> Option<&NetOption> {
        self.nets.iter().find(|net| net.is_user())
    }

    /// Fetches and builds whatever the cache lacks.
    pub(super) fn boot_files(&self, emulated: bool) -> anyhow::Result<BootFiles> {
        let Args {
            kernel: named,
            initrd,
            ..
        } = self.args;
        let needs_our_init = matches!(self.kind, Kind::Session(_) | Kind::Disk);
        let given = match &self.disk_kernel {
            Some(own) => Some((own.image(), own.initramfs())),
            None => named.clone().map(|kernel| (kernel, initrd.clone())),
        };
        if let Some((kernel, initrd)) = given.filter(|_| !needs_our_init) {
            return Ok(BootFiles {
                kernel,
                initrd,
                modules: None,
                modules_folder: None,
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
            network: !self.nets.is_empty(),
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
        let index = || {
            let without = |error: &_| log::warn!("modprobe will not work in the guest: {error}");
            modules_index::build(&cache, &linux)
                .inspect_err(without)
                .ok()?
        };
        Ok(BootFiles {
            kernel,
            initrd: Some(initrd),
            modules_folder: (needs_our_init && !needs.disk).then(index).flatten(),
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
            Kind::Session(_) if self.args.kernel.is_none() && self.nets.is_empty() => {
                vec![LINUX_ARGS, init::KERNEL_ARGS, init::OFFLINE_ARGS]
            }
            Kind::Session(_) => vec![LINUX_ARGS, init::KERNEL_ARGS],
            // An emulated CPU needs the short cuts.
            Kind::Disk if Flavour::current().is_some() => {
                vec![DISK_ARGS, init::BOOT_DISK, init::KERNEL_ARGS]
            }
            Kind::Disk => vec![DISK_ARGS, init::BOOT_DISK],
            Kind::OwnInitrd if let Some(own) = &self.disk_kernel => {
                let mode = if self.disks[0].is_writable() {
                    "rw"
                } else {
                    "ro"
                };
                let short_cuts = Flavour::current().map(|_| init::KERNEL_ARGS);
                let more = own.root.as_deref().into_iter().chain(short_cuts);
                [DISK_ARGS, mode].into_iter().chain(more).collect()
            }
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

/// The cards that the options ask for. A snapshot's guest has its own, which they may only move.
fn networks(args: &Args, snapshot: Option<&Snapshot>) -> anyhow::Result<Vec<NetOption>> {
    let mut nets = args.net.clone();
    ensure!(
        nets.iter().filter(|net| net.is_user()).count() <= 1,
        "a VM has one `--net user`; give it all the ports, as in user,publish=8080:80,publish=2222:22"
    );
    if let Some(snapshot) = snapshot {
        let moved = Vec::from_iter(nets.iter().map(|net| (net.tap.clone(), net.mac)));
        let cards = snapshot.cards(&moved)?;
        nets.resize_with(cards.len(), NetOption::default);
        for (net, (tap, mac)) in nets.iter_mut().zip(cards) {
            (net.tap, net.mac) = (tap, Some(mac));
        }
    }
    Ok(nets)
}

/// A disk's lock would otherwise blame another VM.
fn check_distinct(disks: &[DiskOption]) -> anyhow::Result<()> {
    let mut is_written = HashMap::new();
    for disk in disks {
        let path = disk.path.canonicalize().unwrap_or(disk.path.clone());
        let writes = disk.options.access == DiskAccess::Writable;
        let earlier = is_written.insert(path, writes);
        ensure!(
            !earlier.is_some_and(|earlier_writes| earlier_writes || writes),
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
