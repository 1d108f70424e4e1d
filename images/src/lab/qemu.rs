//! The emulated machine: QEMU's command line, its process and its file servers.

use std::io;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use nix::sys::signal::Signal;
use tallyvm_share::Server;

use super::console::Console;
use super::cpu::{Quirks, SKID_VAR};
use super::{Config, Flavour};
use crate::layout::Export;
use crate::session::PORT_NAME;
use crate::{init, sys, tool};

pub(super) const PROGRAM: &str = "qemu-system-x86_64";
/// Where a QEMU that we built finds the distribution's firmware.
pub(super) const FIRMWARE: [&str; 2] = ["/usr/share/qemu", "/usr/share/seabios"];
const TCG: &str = "tcg,thread=multi";
const PERFMON_V2: &str = ",x-perfmon-v2=on,xlevel=0x80000022";

/// QEMU emulates no XSAVEC, without which KVM gives its guests wrong XSAVE sizes. So the CPU has
/// no XSAVE, and nothing that depends on it, nor its leaf of CPUID, which rr would believe.
/// `check=off` silently drops what else is not emulated.
const CPU: &str = "EPYC,check=off,level=11,+svm,+npt,+vgif,-xsave,-xsaveopt,-xsavec,-xgetbv1,-avx,-avx2,-fma,-f16c";

/// An emulated CPU does not speculate, and the watchdog would hold one of the counters.
const KERNEL_ARGS: &str = "console=ttyS0 mitigations=off nmi_watchdog=0 init_on_alloc=0";

/// QEMU 7.2's CMPXCHG16B can leave garbage in EFLAGS, which an interrupt then makes real. Our own
/// build mends that. Here the slab allocator, its one busy user, does without it at both levels.
const PLAIN_KERNEL_ARGS: &str = "clearcpuid=cx16";

/// Why QEMU did not start.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error("the lab needs {PROGRAM}; install it with `sudo apt install qemu-system-x86`")]
    NotInstalled,
    #[error("cannot start {0}")]
    Spawn(PathBuf, #[source] io::Error),
    #[error("{SKID_VAR} must be a number of instructions, not {0:?}")]
    Skid(String),
    #[error("cannot use the lab's settings")]
    Setting(#[source] io::Error),
    #[error(transparent)]
    Share(#[from] tallyvm_share::Error),
}

/// The distribution's QEMU.
pub(super) fn installed() -> Result<PathBuf, Error> {
    tool::find(PROGRAM).ok_or(Error::NotInstalled)
}

pub(super) struct Machine<'a> {
    pub(super) program: &'a Path,
    pub(super) config: &'a Config,
    pub(super) kernel: &'a Path,
    pub(super) initramfs: &'a Path,
    pub(super) exports: &'a [Export],
}

impl Machine<'_> {
    /// The command line for all but the virtio devices.
    fn command(&self) -> Result<Command, Error> {
        let config = self.config;
        let memory = format!("{}M", config.memory >> 20);
        let quiet = if config.verbose { "" } else { " quiet" };
        let (accelerator, arguments) = match config.flavour {
            // The arguments that our own guests have.
            _ if config.is_peer => (
                "kvm",
                [
                    "console=ttyS0",
                    Flavour::current().map_or("", Flavour::guest_kernel_args),
                ],
            ),
            Flavour::Plain => (TCG, [KERNEL_ARGS, PLAIN_KERNEL_ARGS]),
            Flavour::Pmu if config.is_steady => ("tcg", [KERNEL_ARGS, ""]),
            Flavour::Pmu => (TCG, [KERNEL_ARGS, ""]),
        };
        let mut command = Command::new(self.program);
        command
            .args(["-nodefaults", "-no-user-config", "-no-reboot"])
            .args(["-display", "none", "-nic", "none"])
            .args(["-serial", "file:/dev/stdout"])
            .args(["-accel", accelerator])
            .args([
                "-machine",
                "q35,memory-backend=ram,sata=off,smbus=off,i8042=off",
            ])
            .args(["-cpu", &self.cpu()?, "-smp", &config.cpus.to_string()])
            // The file servers map the lab's memory.
            .args(["-m", &memory, "-object"])
            .arg(format!(
                "memory-backend-memfd,id=ram,size={memory},share=on"
            ))
            .args(["-kernel".as_ref(), self.kernel])
            .args(["-initrd".as_ref(), self.initramfs])
            .arg("-append")
            .arg(format!(
                "{} {} {}{quiet}",
                init::KERNEL_ARGS,
                init::OFFLINE_ARGS,
                arguments.join(" ")
            ));
        if config.flavour == Flavour::Pmu {
            command.args(FIRMWARE.iter().flat_map(|folder| ["-L", folder]));
        }
        if config.is_steady {
            command.args(["-icount", "shift=0"]);
        }
        Ok(command)
    }

    fn cpu(&self) -> Result<String, Error> {
        if self.config.is_peer {
            let has_v2 = std::arch::x86_64::__cpuid(0x8000_0022).eax & 1 != 0;
            let needs_telling = has_v2 && Flavour::current().is_some();
            return Ok(format!(
                "host,-svm{}",
                if needs_telling { PERFMON_V2 } else { "" }
            ));
        }
        if self.config.flavour == Flavour::Plain {
            return Ok(CPU.into());
        }
        let Quirks {
            skid,
            fault,
            signature,
        } = Quirks::from_env()?;
        let mut cpu = format!("{CPU},+perfctr-core,x-pmu-skid={skid},x-pmu-fault={fault}");
        if let Some(signature) = signature {
            let (family, model) = (signature.family(), signature.model());
            cpu += &format!(",family={family},model={model}");
            cpu += &format!(",stepping={}", signature.stepping());
        }
        if self.config.perfmon_v2 {
            cpu += PERFMON_V2;
        }
        Ok(cpu)
    }
}

pub(super) struct Qemu {
    process: Process,
    console: Console,
    _servers: Vec<Server>,
}

impl Qemu {
    /// Starts the machine, and returns the host's end of the session's port too.
    pub(super) fn spawn(machine: &Machine) -> Result<(Self, UnixStream), Error> {
        let broken = |error| Error::Spawn(machine.program.into(), error);
        let mut command = machine.command()?;

        let (port, guests_end) = UnixStream::pair().map_err(broken)?;
        let serial_port = format!("virtserialport,name={PORT_NAME}");
        command.args(["-device", "virtio-serial-pci,max_ports=2"]);
        add_device(&mut command, &serial_port, guests_end);

        let mut servers = Vec::new();
        for export in machine.exports {
            let (server, socket) = Server::spawn(&tallyvm_share::Export {
                path: export.path.clone(),
                writable: export.writable,
                is_jailed: true,
            })?;
            let device = format!("vhost-user-fs-pci,tag={},queue-size=1024", export.tag);
            add_device(&mut command, &device, socket);
            servers.push(server);
        }

        let (output, writer) = io::pipe().map_err(broken)?;
        command.stdin(Stdio::null());
        command
            .stdout(writer.try_clone().map_err(broken)?)
            .stderr(writer);
        // Out of the foreground group: Ctrl-C is for the command.
        command.process_group(0);
        sys::die_with_thread(&mut command, Signal::SIGKILL);
        log::debug!("running {command:?}");
        let qemu = Self {
            process: Process(command.spawn().map_err(broken)?),
            console: Console::watch(output, machine.config.verbose),
            _servers: servers,
        };
        Ok((qemu, port))
    }

    /// The end of a sentence about a lab that has stopped: what its console last said.
    pub(super) fn post_mortem(mut self) -> String {
        let failed =
            |status: &ExitStatus| !status.success() && status.signal() != Some(libc::SIGKILL);
        let status = self.process.end().ok().filter(failed);
        let status = status.map_or_else(String::new, |status| format!(" (QEMU: {status})"));
        match &self.console.last_lines()[..] {
            [] => status,
            lines => format!("{status}; its console ends:\n  {}", lines.join("\n  ")),
        }
    }
}

/// Adds a device whose back end is at the other end of `socket`.
fn add_device(command: &mut Command, device: &str, socket: UnixStream) {
    let fd = sys::pass_fd(command, socket.into());
    command.args(["-chardev", &format!("socket,id=fd{fd},fd={fd}")]);
    command.args(["-device", &format!("{device},chardev=fd{fd}")]);
}

struct Process(Child);

impl Process {
    fn end(&mut self) -> io::Result<ExitStatus> {
        self.0.kill()?;
        self.0.wait()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.end();
    }
}
