//! `tallyvm pause` and `tallyvm resume`.

use std::process::ExitCode;

use anyhow::Context;
use tallyvm_machine::control::{ExtraRequest, Name};

use crate::vms;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The VM, as `tallyvm ps` names it
    name: Name,
}

pub(crate) fn pause(Args { name }: &Args) -> anyhow::Result<ExitCode> {
    ask(name, &ExtraRequest::Pause, "pause")
}

pub(crate) fn resume(Args { name }: &Args) -> anyhow::Result<ExitCode> {
    ask(name, &ExtraRequest::Resume, "resume")
}

fn ask(name: &Name, request: &ExtraRequest, verb: &str) -> anyhow::Result<ExitCode> {
    vms::call(&vms::find(name)?, request).with_context(|| format!("cannot {verb} {name}"))?;
    Ok(ExitCode::SUCCESS)
}
