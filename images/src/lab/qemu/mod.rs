//! The AMD lab: QEMU's command line.

pub(super) mod build;

use std::io;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;

use super::Flavour;
use super::cpu::{Quirks, SKID_VAR};
use super::emulator::{KERNEL_ARGS, Machine, Sockets};
use crate::session::PORT_NAME;
use crate::{sys, tool};

const PROGRAM: &str = "qemu-system-x86_64";
/// Where a QEMU that we built finds the distribution's firmware.
const FIRMWARE: [&str; 2] = ["/usr/share/qemu", "/usr/share/seabios"];
const TCG: &str = "tcg,thread=multi";
const PERFMON_V2: &str = ",x-perfmon-v2=on,xlevel=0x80000022";

/// QEMU emulates no XSAVEC, without which KVM gives its guests wrong XSAVE sizes. So the CPU has
/// no XSAVE, and nothing that depends on it, nor its leaf of CPUID, which rr would believe.
/// `check=off` silently drops what else is not emulated.
const CPU: &str = "EPYC,check=off,level=11,+svm,+npt,+vgif,-xsave,-xsaveopt,-xsavec,-xgetbv1,-avx,-avx2,-fma,-f16c";

const FASTER_ALLOCATIONS: &str = "init_on_alloc=0";

/// QEMU 7.2's CMPXCHG16B can leave garbage in EFLAGS, which an interrupt then makes real. Our own
/// build mends that. Here the slab allocator, its one busy user, does without it at both levels.
const PLAIN_KERNEL_ARGS: &str = "clearcpuid=cx16";

/// Why the emulator did not start.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error("the lab needs {PROGRAM}; install it with `sudo apt install qemu-system-x86`")]
    NotInstalled,
    #[error("cannot start {0}")]
    Spawn(PathBuf, #[source] io::Error),
    #[error("{SKID_VAR} must be a number of instructions, not {0:?}")]
    Skid(String),
    #[error(transparent)]
    Share(#[from] tallyvm_share::Error),
}

/// The distribution's QEMU.
pub(super) fn installed() -> Result<PathBuf, Error> {
    tool::find(PROGRAM).ok_or(Error::NotInstalled)
}

/// The command that runs `machine`.
pub(super) fn command(machine: &Machine, sockets: Sockets) -> Command {
    let mut command = machine.without_devices();
    let port = format!("virtserialport,name={PORT_NAME}");
    command.args(["-device", "virtio-serial-pci,max_ports=2"]);
    add_device(&mut command, &port, sockets.port);
    for (tag, socket) in sockets.shares {
        let device = format!("vhost-user-fs-pci,tag={tag},queue-size=1024");
        add_device(&mut command, &device, socket);
    }
    command
}

impl Machine<'_> {
    fn without_devices(&self) -> Command {
        let config = self.config;
        let memory = format!("{}M", config.memory >> 20);
        let (accelerator, arguments) = match config.flavour {
            // The arguments that our own guests have.
            _ if config.is_peer => (
                "kvm",
                vec![Flavour::current().map_or("", Flavour::guest_kernel_args)],
            ),
            Flavour::Plain => (
                TCG,
                vec![KERNEL_ARGS, FASTER_ALLOCATIONS, PLAIN_KERNEL_ARGS],
            ),
            Flavour::Pmu if config.is_steady => ("tcg", vec![KERNEL_ARGS, FASTER_ALLOCATIONS]),
            Flavour::Pmu => (TCG, vec![KERNEL_ARGS, FASTER_ALLOCATIONS]),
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
            .args(["-cpu", &self.cpu(), "-smp", &config.cpus.to_string()])
            // The file servers map the lab's memory.
            .args(["-m", &memory, "-object"])
            .arg(format!(
                "memory-backend-memfd,id=ram,size={memory},share=on"
            ))
            .args(["-kernel".as_ref(), self.kernel])
            .args(["-initrd".as_ref(), self.initramfs])
            .args(["-append", &self.kernel_args(&arguments)]);
        if config.flavour == Flavour::Pmu {
            command.args(FIRMWARE.iter().flat_map(|folder| ["-L", folder]));
        }
        if config.is_steady {
            command.args(["-icount", "shift=0"]);
        }
        command
    }

    fn cpu(&self) -> String {
        if self.config.is_peer {
            let has_v2 = std::arch::x86_64::__cpuid(0x8000_0022).eax & 1 != 0;
            let needs_telling = has_v2 && Flavour::current().is_some();
            return format!("host,-svm{}", if needs_telling { PERFMON_V2 } else { "" });
        }
        if self.config.flavour == Flavour::Plain {
            return CPU.into();
        }
        let Quirks {
            skid,
            fault,
            signature,
        } = self.quirks;
        let mut cpu = format!("{CPU},+perfctr-core,x-pmu-skid={skid},x-pmu-fault={fault}");
        if let Some(signature) = signature {
            let (family, model) = (signature.family(), signature.model());
            cpu += &format!(",family={family},model={model}");
            // The microcode is later than any that Linux has a workaround for.
            cpu += &format!(",stepping={},ucode-rev=0x0fffffff", signature.stepping());
        }
        if self.config.perfmon_v2 {
            cpu += PERFMON_V2;
        }
        cpu
    }
}

/// Adds a device whose back end is at the other end of `socket`.
fn add_device(command: &mut Command, device: &str, socket: UnixStream) {
    let fd = sys::pass_fd(command, socket.into());
    command.args(["-chardev", &format!("socket,id=fd{fd},fd={fd}")]);
    command.args(["-device", &format!("{device},chardev=fd{fd}")]);
}
