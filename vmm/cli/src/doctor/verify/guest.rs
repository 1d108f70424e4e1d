//! A `tallyvm run` whose guest answers probes.

use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};

use anyhow::{Context, anyhow, bail};
use tallyvm_machine::VpmuStatus;
use tallyvm_machine::control::{Name, Request, Response, receive, send};

use super::probes::{Answer, Probe};
use crate::vms;

/// Only a hang takes this long, even under emulation.
const TIMEOUT: &str = "10m";

/// It ends when this is dropped.
pub(super) struct Guest {
    process: Child,
    pipes: Option<(ChildStdin, ChildStdout)>,
    pub(super) name: Name,
}

impl Guest {
    /// Returns once the guest answers. What `run` has to say goes to our stderr.
    pub(super) fn boot(options: &[&str]) -> anyhow::Result<Self> {
        let tallyvm = std::env::current_exe().context("cannot find the running tallyvm")?;
        let name = format!("verify-{}", std::process::id());
        let mut process = Command::new(&tallyvm)
            .args(["run", "--name", &name, "--cpus", "1", "--timeout", TIMEOUT])
            .args(options)
            .arg("--")
            .arg(&tallyvm)
            .args(["doctor", "--in-guest"])
            // From here, the guest can write to nothing of the host's.
            .current_dir("/")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot start `tallyvm run`")?;
        let mut guest = Self {
            pipes: process.stdin.take().zip(process.stdout.take()),
            process,
            name: name.parse()?,
        };
        let [] = guest.ask(Probe::Ping)?;
        Ok(guest)
    }

    pub(super) fn ask<const N: usize>(&mut self, probe: Probe) -> anyhow::Result<[i64; N]> {
        let answer = self.pipes.as_mut().and_then(|(input, output)| {
            send(input, &probe).ok()?;
            receive::<Answer>(output).ok()
        });
        let Some(answer) = answer else {
            self.pipes = None;
            bail!("the guest has ended ({})", self.process.wait()?);
        };
        let numbers = answer.map_err(anyhow::Error::msg)?;
        (numbers.try_into()).map_err(|_| anyhow!("the guest's answer makes no sense"))
    }

    pub(super) fn vpmu(&self) -> anyhow::Result<VpmuStatus> {
        match vms::call(&vms::find(&self.name)?, &Request::Status)?.0 {
            Response::Status(status) => status.vpmu,
            _ => None,
        }
        .context("the guest was given no PMU")
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        self.pipes = None;
        let _ = self.process.wait();
    }
}
