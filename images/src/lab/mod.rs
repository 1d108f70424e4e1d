//! The lab: an emulated machine whose kernel offers real KVM and, in one flavour, a PMU.

mod bochs;
mod console;
mod cpu;
mod emulator;
mod qemu;

use std::ffi::OsString;
use std::marker::PhantomData;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fmt, io};

use crate::kernel::modules;
use crate::layout::{self, Layout, Share};
use crate::session::{self, Handle, Outcome, Plan, Session, Symlink, User};
use crate::{Cache, Kernel, initramfs, kernel};
pub use bochs::IntelModel;
use cpu::Quirks;
use emulator::{Emulator, Machine};
pub use qemu::Error as QemuError;
pub use qemu::build::Error as BuildError;

/// Where a host's configuration is. A lab is another host, so it does not see this one's.
pub const HOST_CONFIG_FOLDER: &str = "/etc/tallyvm";

const FLAVOUR_VAR: &str = "TALLYVM_LAB";
/// Holds the link that puts `tallyvm` on the lab's `PATH`.
const BIN: &str = "/run/lab/bin";

/// Why a lab did not start, or did not last.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error("the plain lab has one CPU, because its QEMU is unsafe with more; add --pmu")]
    PlainHasOneCpu,
    #[error("a lab has 1 to {MAX_CPUS} CPUs, not {0}")]
    Cpus(u32),
    #[error("a lab needs at least {} MiB of memory; raise --memory", MIN_MEMORY >> 20)]
    Memory,
    #[error("cannot find the current folder; change to one that exists")]
    CurrentFolder(#[source] io::Error),
    #[error("cannot find the running tallyvm binary; mount /proc")]
    OwnPath(#[source] io::Error),
    #[error("the lab stopped before the command ended{0}")]
    Vanished(String),
    #[error(transparent)]
    Build(#[from] BuildError),
    #[error(transparent)]
    Initramfs(#[from] initramfs::Error),
    #[error(transparent)]
    Kernel(#[from] kernel::Error),
    #[error(transparent)]
    Layout(#[from] layout::Error),
    #[error(transparent)]
    Qemu(#[from] QemuError),
    #[error(transparent)]
    Session(#[from] session::Error),
}

impl From<bochs::Error> for Error {
    fn from(error: bochs::Error) -> Self {
        QemuError::Spawn("Bochs".into(), io::Error::other(error)).into()
    }
}

const MAX_CPUS: u32 = 64;
const MIN_MEMORY: u64 = 256 << 20;

/// The kind of host that a lab stands for. It displays as `plain` or `pmu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flavour {
    /// KVM and no PMU. The AMD lab of this flavour runs on the distribution's QEMU.
    Plain,
    /// KVM and our model of a PMU.
    Pmu,
}

impl Flavour {
    /// The lab that this process runs in, if any.
    pub fn current() -> Option<Self> {
        let name = env::var(FLAVOUR_VAR).ok()?;
        [Self::Plain, Self::Pmu]
            .into_iter()
            .find(|flavour| flavour.to_string() == name)
    }

    /// What a Linux guest inside this lab should have on its command line.
    ///
    /// An emulated CPU has no return stack to overflow, nor the microcode whose absence Linux
    /// would warn of. The plain one runs SYSENTER wrongly, so 32-bit programs get no vDSO.
    pub fn guest_kernel_args(self) -> &'static str {
        match self {
            Self::Plain => "spec_rstack_overflow=off vdso32=0",
            Self::Pmu => "spec_rstack_overflow=off",
        }
    }

    /// Whether this flavour's QEMU is there, so that a lab boots with nothing to install or compile.
    pub fn is_built(self, cache: &Cache) -> bool {
        match self {
            Self::Plain => qemu::installed().is_ok(),
            Self::Pmu => qemu::build::find(cache).is_some(),
        }
    }
}

impl fmt::Display for Flavour {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Plain => "plain",
            Self::Pmu => "pmu",
        })
    }
}

/// The lab to boot.
#[derive(Clone, Debug)]
pub struct Config {
    /// With or without a PMU.
    pub flavour: Flavour,
    /// The number of CPUs. The plain AMD lab has only one.
    pub cpus: u32,
    /// Memory, in bytes.
    pub memory: u64,
    /// The lab's own kernel, if not the default one.
    pub kernel: Option<PathBuf>,
    /// Whether its PMU has PerfMonV2's global control.
    pub perfmon_v2: bool,
    /// Whether its clock counts instructions, at one a nanosecond. It then has one CPU.
    pub is_steady: bool,
    /// Makes it no lab, but a guest of this host's KVM with KVM's own vPMU: the peer in benchmarks.
    pub is_peer: bool,
    /// Whether to load the host's module.
    pub host_kmod: bool,
    /// Folders to share beside the current one.
    pub shares: Vec<Share>,
    /// Whether to copy the lab's console to stderr.
    pub verbose: bool,
    /// How long the lab may live, from the start of its boot.
    pub timeout: Option<Duration>,
}

impl Config {
    /// The defaults: 4 GiB, and two CPUs with a PMU or one without.
    pub fn new(flavour: Flavour) -> Self {
        Self {
            flavour,
            cpus: if flavour == Flavour::Pmu { 2 } else { 1 },
            memory: 4 << 30,
            kernel: None,
            perfmon_v2: false,
            is_steady: false,
            is_peer: false,
            host_kmod: false,
            shares: Vec::new(),
            verbose: false,
            timeout: None,
        }
    }

    fn check(&self, intel: Option<IntelModel>) -> Result<(), Error> {
        match self.cpus {
            2.. if self.flavour == Flavour::Plain && intel.is_none() => Err(Error::PlainHasOneCpu),
            cpus if !(1..=MAX_CPUS).contains(&cpus) => Err(Error::Cpus(cpus)),
            _ if self.memory < MIN_MEMORY => Err(Error::Memory),
            _ => Ok(()),
        }
    }
}

/// A booting lab. Its processes die when it is dropped, or when the thread that booted it ends.
pub struct Lab {
    session: Session,
    emulator: Emulator,
    flavour: Flavour,
    layout: Layout,
    tallyvm: PathBuf,
    /// The parent-death signal follows the spawning thread, so a lab must stay on it.
    _not_send: PhantomData<*const ()>,
}

impl Lab {
    /// Builds whatever is missing, also for a default `tallyvm run` inside, and starts the machine.
    pub fn boot(cache: &Cache, config: &Config) -> Result<Self, Error> {
        Self::start(cache, config, None)
    }

    /// The same with an Intel CPU, on which `perfmon_v2` and `is_peer` have no effect.
    pub fn boot_intel(cache: &Cache, config: &Config, model: IntelModel) -> Result<Self, Error> {
        let config = Config {
            is_peer: false,
            ..config.clone()
        };
        Self::start(cache, &config, Some(model))
    }

    fn start(cache: &Cache, config: &Config, intel: Option<IntelModel>) -> Result<Self, Error> {
        config.check(intel)?;
        // Before a build that takes minutes.
        let quirks = Quirks::from_env()?;
        if config.flavour == Flavour::Plain && (quirks.fault != 0 || quirks.signature.is_some()) {
            log::warn!("TALLYVM_LAB_FAULT and TALLYVM_LAB_SIGNATURE are for a lab with --pmu");
        }
        let tallyvm = crate::own_path().map_err(Error::OwnPath)?;
        let layout = layout(
            config,
            &[cache.path(), tallyvm.parent().unwrap_or(&tallyvm)],
        )?;
        let own_kernel = (config.kernel.as_deref())
            .map(|path| Kernel::from_file(cache, path))
            .transpose()?;
        let program = match config.flavour {
            _ if intel.is_some() => bochs::build::find_or_build(cache)?,
            // In a lab, the distribution's QEMU would hide PerfMonV2 from its guest.
            _ if config.is_peer && Flavour::current() != Some(Flavour::Pmu) => qemu::installed()?,
            Flavour::Plain => qemu::installed()?,
            Flavour::Pmu => qemu::build::find_or_build(cache)?,
        };

        // The lab has no network, and unpacks things slowly.
        let guest_kernel = Kernel::find_default(cache)?;
        guest_kernel.elf(cache)?;
        let guests_initramfs = initramfs::build(cache, &guest_kernel)?;

        let kernel = own_kernel.unwrap_or(guest_kernel);
        let drivers = match intel {
            Some(_) => &modules::INTEL_LAB[..],
            None => &modules::AMD_LAB,
        };
        let (emulator, port) = Emulator::spawn(&Machine {
            program: &program,
            config,
            intel,
            quirks,
            kernel: &kernel.for_emulator(cache)?,
            initramfs: &match config.is_peer {
                true => guests_initramfs,
                false => initramfs::build_for_lab(cache, &kernel, drivers, config.host_kmod)?,
            },
            exports: &layout.exports,
        })?;
        let mut session = Session::new(port)?;
        if let Some(timeout) = config.timeout {
            session.set_timeout(timeout);
        }
        Ok(Self {
            session,
            emulator,
            flavour: config.flavour,
            layout,
            tallyvm,
            _not_send: PhantomData,
        })
    }

    /// The plan that runs `command` as root, with this very binary on the `PATH` as `tallyvm`.
    ///
    /// `TALLYVM_LAB` names the flavour, and `XDG_RUNTIME_DIR` is an empty `/run/user/0`.
    pub fn plan(&self, command: Vec<OsString>) -> Plan {
        let mut plan = Plan::new(command, &self.layout);
        plan.user = User::default();
        plan.hostname = "lab".into();
        plan.hidden.push(HOST_CONFIG_FOLDER.into());
        plan.symlinks.push(Symlink {
            path: Path::new(BIN).join("tallyvm"),
            target: self.tallyvm.clone(),
        });
        let mut path = OsString::from(format!("{BIN}:"));
        path.push(plan.var("PATH").unwrap_or("/usr/bin:/bin".as_ref()));
        path.push(":/usr/sbin:/sbin");
        plan.set_var("PATH", path);
        plan.set_var("XDG_RUNTIME_DIR", "/run/user/0");
        plan.set_var(FLAVOUR_VAR, self.flavour.to_string());
        plan
    }

    /// A handle with which other threads reach sockets in the lab, or end it.
    pub fn handle(&self) -> Handle {
        self.session.handle()
    }

    /// Runs `plan`, then ends the lab. A lab that dies is an error, which shows its last words.
    pub fn run(self, plan: Plan) -> Result<Outcome, Error> {
        match self.session.run(plan, || true)? {
            Outcome::Vanished => Err(Error::Vanished(self.emulator.post_mortem())),
            outcome => Ok(outcome),
        }
    }
}

/// The lab's file systems, in which the `needed` folders are visible wherever the host keeps them.
fn layout(config: &Config, needed: &[&Path]) -> Result<Layout, Error> {
    let cwd = env::current_dir().map_err(Error::CurrentFolder)?;
    let mut shares = config.shares.clone();
    for &folder in needed {
        let covered = folder.starts_with("/run") || folder.starts_with("/dev");
        let shared = folder.starts_with(&cwd) && cwd.parent().is_some()
            || (shares.iter()).any(|share| share.guest.as_ref().unwrap_or(&share.host) == folder);
        if covered && !shared {
            shares.push(Share {
                host: folder.into(),
                guest: None,
                writable: false,
            });
        }
    }
    Ok(Layout::new(&cwd, &shares)?)
}
