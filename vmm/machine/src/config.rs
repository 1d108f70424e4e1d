//! What a machine is made of.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;

use vpmu_lease::Lease;

use crate::devices::virtio::{Disk, Tap};
use crate::snapshot::Snapshot;
use crate::vpmu_options::VpmuOptions;

/// What a machine is made of.
pub struct Config {
    /// From 1 to [`MAX_CPUS`](crate::MAX_CPUS).
    pub cpus: u8,
    /// RAM in bytes, rounded up to a whole MiB.
    pub memory: u64,
    /// A bzImage, an ELF or a multiboot kernel.
    pub kernel: PathBuf,
    /// Linux's initial RAM disk, or a multiboot kernel's one module.
    pub initrd: Option<PathBuf>,
    /// The kernel's whole command line.
    pub cmdline: String,
    /// Where the first serial port's output goes.
    pub console: Box<dyn Write + Send>,
    /// Where its input comes from.
    pub console_input: Option<OwnedFd>,
    /// The host's end of the virtio console port `tallyvm.session`.
    pub session: Option<UnixStream>,
    /// The virtio-fs devices.
    pub shares: Vec<Share>,
    /// The virtio-blk devices.
    pub disks: Vec<Disk>,
    /// The virtio-net devices.
    pub taps: Vec<Tap>,
    /// Without this the guest has no PMU.
    pub vpmu: Option<VpmuOptions>,
    /// A lease that has taken nothing yet. Without one the built-in limits hold.
    pub lease: Option<Arc<Lease>>,
    /// Where the guest goes on from, instead of booting. All else must be as that describes it.
    pub snapshot: Option<Arc<Snapshot>>,
    /// Called when the guest resets the machine, which then waits for
    /// [`Handle::reboot`](crate::Handle::reboot). Without it a reset ends the machine.
    pub on_reset: Option<Box<dyn Fn() + Send + Sync>>,
    /// Whether [`Machine::run`](crate::Machine::run) puts the whole process under seccomp
    /// filters, for good.
    pub is_jailed: bool,
}

/// A virtio-fs device.
pub struct Share {
    /// The name by which the guest mounts it.
    pub tag: String,
    /// A vhost-user connection to its file server.
    pub backend: UnixStream,
}

/// Settings beyond a [`Config`], which programs build field by field, and which so cannot grow.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Extras {
    /// Takes the place of [`Config::vpmu`].
    pub vpmu: Option<vpmu_kvm::Options>,
    /// Whether the guest sees the same CPU on all of a vendor's hosts, so that programs choose the
    /// same code on each.
    pub has_fixed_cpu: bool,
}
