//! `tallyvm stop`: ends a VM and waits until it is gone.

use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use tallyvm_machine::control::{self, Name, Request, Response, Vm};

use crate::text::inert;
use crate::vms::find;

const TIME_TO_ANSWER: Duration = Duration::from_secs(10);
const TIME_TO_END: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The VM, as `tallyvm ps` names it
    name: Name,
}

pub(crate) fn run(Args { name }: &Args) -> anyhow::Result<ExitCode> {
    stop(&find(name)?).with_context(|| format!("cannot stop {name}"))?;
    Ok(ExitCode::SUCCESS)
}

fn stop(vm: &Vm) -> anyhow::Result<()> {
    match vm.ask(&Request::Stop, TIME_TO_ANSWER) {
        Ok(Response::Refused { reason }) => bail!("{}", inert(&reason)),
        // It may be ending already, or have ended too fast to answer.
        Ok(_) | Err(control::Error::Io(_)) => {}
        Err(error) => bail!("{}", inert(&error.to_string())),
    }
    let deadline = Instant::now() + TIME_TO_END;
    while vm.is_alive() {
        if Instant::now() > deadline {
            let pid = vm.pid().map_or("PID".into(), |pid| pid.to_string());
            bail!("it is still there after {TIME_TO_END:?}; `kill -KILL {pid}` ends it");
        }
        thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}
