//! Finds the VMs that a command is about, and gets in touch with them.

use std::ffi::OsString;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use nix::unistd::{Pid, geteuid};
use serde::Serialize;
use tallyvm_images::lab::Flavour;
use tallyvm_machine::control::{self, Name, Request, Response, Vm};
use tallyvm_machine::host::{self, Kvm};

use crate::ps::user_name;
use crate::text::inert;

/// An emulated VM takes seconds to learn its guest's kernel.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(60);
const TIME_FOR_STATUS: Duration = Duration::from_secs(5);
const BETWEEN_LOOKS: Duration = Duration::from_millis(500);

/// Names are unique per user only. Root gets its own VM, or else the only one so named.
pub(crate) fn find(name: &Name) -> anyhow::Result<Vm> {
    let mut vms = control::running()?;
    vms.retain(|vm| vm.name() == name);
    if let Some(own) = vms.iter().position(|vm| vm.owner() == geteuid()) {
        return Ok(vms.swap_remove(own));
    }
    if vms.len() > 1 {
        let owners: Vec<_> = vms.iter().map(|vm| user_name(vm.owner())).collect();
        bail!(
            "several users have a VM named {name} ({}); run this under `sudo -u USER`",
            owners.join(", ")
        );
    }
    vms.pop()
        .with_context(|| format!("no VM named {name} is running; `tallyvm ps` lists them"))
}

/// Makes a request, and keeps the connection for its stream. A refusal is an error.
pub(crate) fn call(
    vm: &Vm,
    request: &impl Serialize,
) -> anyhow::Result<(Response, UnixStream, Pid)> {
    let (stream, vmm) = vm.connect()?;
    match control::exchange(&stream, request, TIMEOUT) {
        Ok(Response::Refused { reason }) => bail!("{}", inert(&reason)),
        Ok(response) => Ok((response, stream, vmm)),
        Err(error) => bail!("{}", inert(&format!("{:#}", anyhow!(error)))),
    }
}

/// Where there is no KVM, each VM's host is its lab, and this machine only emulates those.
pub(crate) fn labs_are_the_hosts() -> bool {
    Flavour::current().is_none() && matches!(host::kvm(), Kvm::Absent(_))
}

pub(crate) fn has_started(vm: &Vm) -> Result<bool, control::Error> {
    let response = vm.ask(&Request::Status, TIME_FOR_STATUS)?;
    Ok(matches!(response, Response::Status(status) if status.started))
}

/// What to tell someone who has given `record` or `stat` a command after `--`, as perf takes one.
pub(crate) fn advice_on_a_command(
    mut words: impl Iterator<Item = OsString>,
) -> Option<&'static str> {
    let advice = match words.nth(1)?.to_str()? {
        "record" => {
            "record takes the names of running VMs, not a command; to profile a command, use \
             `tallyvm run --record FILE -- COMMAND`"
        }
        "stat" => {
            "stat takes the names of running VMs, not a command; to count a command's events, use \
             `tallyvm run --vpmu -- perf stat COMMAND`"
        }
        _ => return None,
    };
    let first = words.skip_while(|word| word != "--").nth(1)?;
    let name = first.to_str().and_then(|word| word.parse().ok());
    name.is_none_or(|name| find(&name).is_err())
        .then_some(advice)
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub(crate) struct Selection {
    /// The VMs, as `tallyvm ps` names them
    #[arg(value_name = "NAME")]
    pub(crate) names: Vec<Name>,

    /// Every VM, those that start meanwhile too, and the rest of the host
    #[arg(long, short)]
    pub(crate) all: bool,
}

impl Selection {
    /// The named VMs, once they have started.
    pub(crate) fn named(&self, give_up: impl Fn() -> bool) -> anyhow::Result<Vec<Vm>> {
        let mut names = self.names.clone();
        names.sort();
        names.dedup();
        let vms = names.iter().map(find).collect::<anyhow::Result<Vec<_>>>()?;
        for vm in &vms {
            let name = vm.name();
            let mut is_told = false;
            while !has_started(vm).with_context(|| format!("cannot reach {name}"))? {
                if give_up() {
                    bail!("interrupted before {name} had started");
                }
                if !std::mem::replace(&mut is_told, true) {
                    log::info!("waiting for {name} to start");
                }
                thread::sleep(BETWEEN_LOOKS);
            }
        }
        Ok(vms)
    }
}

/// A VM, and what came of greeting it.
pub(crate) type Greeted<T> = (Arc<Vm>, anyhow::Result<T>);

/// Greets every VM once it has started, on a thread of its own, since a VM can be slow to answer.
/// Those that are running now have been greeted when this returns.
pub(crate) fn greet_all<T: Send + 'static>(
    greet: impl Fn(&Vm) -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<Receiver<Greeted<T>>> {
    let (sender, greeted) = mpsc::channel();
    let mut known: Vec<Arc<Vm>> = Vec::new();
    let mut look = move || -> Result<bool, control::Error> {
        known.retain(|vm| vm.is_alive());
        for vm in control::running()? {
            let is_same = |old: &Arc<Vm>| old.name() == vm.name() && old.owner() == vm.owner();
            if known.iter().any(is_same) {
                continue;
            }
            let outcome = match has_started(&vm) {
                Ok(true) => greet(&vm),
                Err(error @ control::Error::Timeout) => Err(error.into()),
                // It is on its way in or out.
                Ok(false) | Err(_) => continue,
            };
            let vm = Arc::new(vm);
            known.push(vm.clone());
            if vm.is_alive() && sender.send((vm, outcome)).is_err() {
                return Ok(false);
            }
        }
        Ok(true)
    };
    look()?;
    thread::spawn(move || {
        thread::sleep(BETWEEN_LOOKS);
        while look().unwrap_or(true) {
            thread::sleep(BETWEEN_LOOKS);
        }
    });
    Ok(greeted)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_in_place_of_a_name_is_sent_to_run() {
        let advice = |line: &str| advice_on_a_command(line.split(' ').map(Into::into));
        assert!(
            advice("tallyvm record -o z -- ./prog 1").is_some_and(|it| it.contains("run --record"))
        );
        assert!(advice("tallyvm stat -- ./prog").is_some_and(|it| it.contains("perf stat")));
        assert_eq!(
            advice("tallyvm stat web").or(advice("tallyvm run -- ./prog")),
            None
        );
    }
}
