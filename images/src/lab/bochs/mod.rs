//! The Intel lab: Bochs emulates the CPUs, and we give it its RAM, its kernel and its devices.

mod acpi;
mod boot;
pub(super) mod build;
mod bus;
mod mmio;

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::Command;

use super::Flavour;
use super::emulator::{KERNEL_ARGS, Machine, Sockets};
use crate::{apt, cache, sys, tool};
use boot::Ram;
use build::OVERRIDE_VAR;
use bus::Bus;

/// Bochs sees code change only when a CPU writes it, and a file server is no CPU. Zeroing each new
/// page makes it forget the code that the page held.
const OWN_KERNEL_ARGS: &str = "init_on_alloc=1 pci=off idle=halt reboot=t";

/// Instructions in a second of the lab's time. Bochs runs about a third as many in a real one.
const TICK_RATE: u64 = 250_000_000;
const STEADY_TICK_RATE: u64 = 1_000_000_000;

/// The lines of a `bochsrc` that never change.
const OPTIONS: [&str; 9] = [
    "clock: sync=none, time0=utc",
    "com1: enabled=1, mode=file, dev=/dev/stdout",
    "plugin_ctrl: biosdev=0, speaker=0, parallel=0",
    "ata0: enabled=0",
    "ata1: enabled=0",
    // Unused devices should seldom wake an idle lab.
    "keyboard: serial_delay=1000000",
    "vga: extension=none, update_freq=1, realtime=0",
    "info: action=ignore",
    "error: action=ignore",
];

/// Why the Intel lab did not start.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
#[non_exhaustive]
pub enum Error {
    #[error("{OVERRIDE_VAR} names {0}, which is not a file; correct or unset it")]
    Override(PathBuf),
    #[error("the Intel lab is built from Debian's source of Bochs; build it on Debian")]
    NoApt,
    #[error("building the Intel lab needs more packages; run `sudo apt install {0}`")]
    MissingPackages(String),
    #[error("cannot download the source of Bochs; check that `apt-get update` works")]
    Download(#[from] apt::Error),
    #[error("cannot build the Intel lab's Bochs")]
    Compile(#[from] tool::Error),
    #[error(
        "the Intel lab enters its kernel through PVH, which {0} lacks; build it with CONFIG_PVH"
    )]
    NoPvh(PathBuf),
    #[error("cannot load {0} into the lab; check the file, or raise --memory")]
    Load(PathBuf, #[source] io::Error),
    #[error("cannot set up the lab's memory and devices")]
    Board(#[source] io::Error),
    #[error(transparent)]
    Cache(#[from] cache::Error),
}

/// The CPU of an Intel lab.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum IntelModel {
    /// Version 4 of the PMU, with 4 general and 3 fixed counters. It has Meltdown.
    Skylake,
    /// Version 5, with 8 general and 4 fixed counters.
    TigerLake,
    /// The same, with 5-level paging.
    SapphireRapids,
    /// A hybrid: even CPUs are performance cores, and odd ones efficiency cores.
    ArrowLake,
}

impl IntelModel {
    /// Every model, the oldest first.
    pub const ALL: &[Self] = &[
        Self::Skylake,
        Self::TigerLake,
        Self::SapphireRapids,
        Self::ArrowLake,
    ];

    /// Its name on the command line, such as `tiger-lake`.
    pub fn name(self) -> &'static str {
        self.names().0
    }

    /// Ours, and that in Bochs.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Skylake => ("skylake", "corei7_skylake_x"),
            Self::TigerLake => ("tiger-lake", "tigerlake"),
            Self::SapphireRapids => ("sapphire-rapids", "sapphire_rapids"),
            Self::ArrowLake => ("arrow-lake", "arrow_lake"),
        }
    }
}

/// The command that runs `machine`, whose devices are served until that process ends.
pub(super) fn command(
    machine: &Machine,
    model: IntelModel,
    sockets: Sockets,
) -> Result<Command, Error> {
    let (config, quirks) = (machine.config, machine.quirks);
    let ram = Ram::new(config.memory).map_err(Error::Board)?;
    let bus = Bus::new(sockets, &ram.memory).map_err(Error::Board)?;
    let tables = acpi::tables(config.cpus as u8, bus.slots());
    let arguments = machine.kernel_args(&[KERNEL_ARGS, OWN_KERNEL_ARGS]);
    let entry = ram.load(machine.kernel, machine.initramfs, &arguments, &tables)?;
    let wires = bus.serve().map_err(Error::Board)?;

    let rate = match config.is_steady {
        true => STEADY_TICK_RATE,
        false => TICK_RATE,
    };
    let mut command = Command::new(machine.program);
    command.args(["-qf", "/dev/null"]).args(OPTIONS);
    command.arg(format!("memory: guest={}, host=1", ram.end() >> 20));
    command.arg(format!(
        "cpu: model={}, count={}, ips={rate}, reset_on_triple_fault=0, ignore_bad_msrs=1",
        model.names().1,
        config.cpus,
    ));

    // What images/bochs reads with lab_setting().
    for (name, value) in [
        ("BUS_START", bus::WINDOW.start),
        ("BUS_END", bus::WINDOW.end),
        ("FIRST_IRQ", bus::FIRST_IRQ.into()),
        ("IRQS", wires.irqs.len() as u64),
        ("TICK_RATE", rate),
        ("ENTRY", entry),
        ("START_INFO", boot::START_INFO),
        ("PMU", (config.flavour == Flavour::Pmu).into()),
        ("SIGNATURE", quirks.signature.map_or(0, |it| it.0.into())),
        ("SKID", quirks.skid.into()),
        ("FAULT", quirks.fault as u64),
    ] {
        command.env(format!("LAB_{name}"), value.to_string());
    }
    let mut pass = |name: &str, fd: OwnedFd| {
        let number = sys::pass_fd(&mut command, fd);
        command.env(format!("LAB_{name}_FD"), number.to_string());
    };
    pass("RAM", ram.file.try_clone().map_err(Error::Board)?.into());
    pass("BUS", wires.accesses.into());
    for (index, irq) in wires.irqs.into_iter().enumerate() {
        pass(&format!("IRQ{index}"), irq);
    }
    Ok(command)
}
