//! The emulator's process, and the file servers that live as long.

use std::io;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Stdio};

use nix::sys::signal::Signal;
use tallyvm_share::Server;

use super::console::Console;
use super::cpu::Quirks;
use super::{Config, Error, IntelModel, QemuError, bochs, qemu};
use crate::layout::Export;
use crate::{init, sys};

/// An emulated CPU does not speculate, and the watchdog would hold one of the counters.
pub(super) const KERNEL_ARGS: &str = "mitigations=off nmi_watchdog=0";

pub(super) struct Machine<'a> {
    pub(super) program: &'a Path,
    pub(super) config: &'a Config,
    pub(super) intel: Option<IntelModel>,
    pub(super) quirks: Quirks,
    pub(super) kernel: &'a Path,
    pub(super) initramfs: &'a Path,
    pub(super) exports: &'a [Export],
}

impl Machine<'_> {
    /// The kernel's command line, with the emulator's `own` arguments.
    pub(super) fn kernel_args(&self, own: &[&str]) -> String {
        let quiet = if self.config.verbose { "" } else { " quiet" };
        let usual = [
            init::KERNEL_ARGS,
            init::OFFLINE_ARGS,
            "console=ttyS0,115200",
        ];
        [&usual, own].concat().join(" ") + quiet
    }
}

/// The far ends of the lab's devices.
pub(super) struct Sockets {
    pub(super) port: UnixStream,
    /// File servers, by their tags.
    pub(super) shares: Vec<(String, UnixStream)>,
}

pub(super) struct Emulator {
    process: Process,
    console: Console,
    _servers: Vec<Server>,
}

impl Emulator {
    /// Starts the machine, and returns the host's end of the session's port too.
    pub(super) fn spawn(machine: &Machine) -> Result<(Self, UnixStream), Error> {
        let broken = |error| QemuError::Spawn(machine.program.into(), error);
        let (hosts_end, port) = UnixStream::pair().map_err(broken)?;
        let (mut servers, mut shares) = (Vec::new(), Vec::new());
        for export in machine.exports {
            let (server, socket) = Server::spawn(&tallyvm_share::Export {
                path: export.path.clone(),
                writable: export.writable,
                is_jailed: true,
            })
            .map_err(QemuError::from)?;
            servers.push(server);
            shares.push((export.tag.clone(), socket));
        }
        let sockets = Sockets { port, shares };
        let mut command = match machine.intel {
            Some(model) => bochs::command(machine, model, sockets)?,
            None => qemu::command(machine, sockets),
        };

        let (output, writer) = io::pipe().map_err(broken)?;
        command.stdin(Stdio::null());
        command
            .stdout(writer.try_clone().map_err(broken)?)
            .stderr(writer);
        // Out of the foreground group: Ctrl-C is for the command.
        command.process_group(0);
        sys::die_with_thread(&mut command, Signal::SIGKILL);
        log::debug!("running {command:?}");
        let emulator = Self {
            process: Process(command.spawn().map_err(broken)?),
            console: Console::watch(output, machine.config.verbose),
            _servers: servers,
        };
        Ok((emulator, hosts_end))
    }

    /// The end of a sentence about a lab that has stopped: what its console last said.
    pub(super) fn post_mortem(mut self) -> String {
        // Its sockets close just before it can be waited for.
        std::thread::sleep(std::time::Duration::from_millis(100));
        let status = self.process.0.try_wait().ok().flatten();
        let status = status.filter(|status| !status.success());
        self.process.end();
        let status = status.map_or_else(String::new, |status| format!(" (emulator: {status})"));
        match &self.console.last_lines()[..] {
            [] => status,
            lines => format!("{status}; its console ends:\n  {}", lines.join("\n  ")),
        }
    }
}

struct Process(Child);

impl Process {
    fn end(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.end();
    }
}
