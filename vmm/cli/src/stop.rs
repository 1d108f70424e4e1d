//! `tallyvm stop`: ends a VM and waits until it is gone.

use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use tallyvm_machine::control::{self, Name, Request, Response, Vm};

use crate::run::TIME_TO_SHUT_DOWN;
use crate::text::inert;
use crate::vms::find;

const TIME_TO_ANSWER: Duration = Duration::from_secs(10);
pub(crate) const TIME_TO_END: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The VM, as `tallyvm ps` names it
    name: Name,

    /// Do not ask a guest with a disk to shut down first
    #[arg(long)]
    now: bool,
}

pub(crate) fn run(Args { name, now }: &Args) -> anyhow::Result<ExitCode> {
    stop(&find(name)?, *now).with_context(|| format!("cannot stop {name}"))?;
    Ok(ExitCode::SUCCESS)
}

fn stop(vm: &Vm, at_once: bool) -> anyhow::Result<()> {
    begin(vm, at_once)?;
    await_end(vm, TIME_TO_SHUT_DOWN + TIME_TO_END)
}

pub(crate) fn begin(vm: &Vm, at_once: bool) -> anyhow::Result<()> {
    ask(vm)?;
    if at_once {
        // It may be gone by now.
        let _ = ask(vm);
    }
    Ok(())
}

fn ask(vm: &Vm) -> anyhow::Result<()> {
    match vm.ask(&Request::Stop, TIME_TO_ANSWER) {
        Ok(Response::Refused { reason }) => bail!("{}", inert(&reason)),
        // It may be ending already, or have ended too fast to answer.
        Ok(_) | Err(control::Error::Io(_)) => Ok(()),
        Err(error) => bail!("{}", inert(&error.to_string())),
    }
}

pub(crate) fn await_end(vm: &Vm, timeout: Duration) -> anyhow::Result<()> {
    let deadline = Instant::now() + timeout;
    while vm.is_alive() {
        if Instant::now() > deadline {
            let pid = vm.pid().map_or("PID".into(), |pid| pid.to_string());
            bail!("it is still there after {timeout:?}; `kill -KILL {pid}` ends it");
        }
        thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}
