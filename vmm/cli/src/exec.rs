//! `tallyvm exec`: runs a further command in a VM that has tallyvm's init.

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, bail, ensure};
use nix::unistd::geteuid;
use tallyvm_images::Layout;
use tallyvm_images::session::{self, Outcome, Plan, Session, User};
use tallyvm_machine::control::{ExtraRequest, Name, Vm};

use crate::condition::{self, Condition, Surroundings};
use crate::vms;

const BETWEEN_LOOKS: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The VM, as `tallyvm ps` names it
    name: Name,

    /// Run it as USER[:GROUP], by name or number [default: whoever runs the VM's own command]
    #[arg(long, value_parser = crate::run::parse_user)]
    user: Option<User>,

    /// The command to run in the guest [default: your shell]
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (vm, name) = (vms::find(&args.name)?, args.name.clone());
    let outcome = execute(&vm, args).with_context(|| format!("cannot run a command in {name}"))?;
    match &outcome {
        Outcome::CannotRun { message, .. } => log::error!("{message}"),
        Outcome::SetupFailed(why) => bail!("in {name}: {why}"),
        Outcome::Vanished => bail!("{name} ended before the command did"),
        _ => {}
    }
    Ok(outcome.exit_code().into())
}

/// Whatever else is wrong with it, the request itself finds out.
fn is_starting(vm: &Vm) -> anyhow::Result<bool> {
    ensure!(vm.is_alive(), "it has ended");
    if !vms::has_started(vm)? {
        return Ok(true);
    }
    let condition = condition::ask(&vm.connect()?.0, &ExtraRequest::Condition, vms::TIMEOUT);
    Ok(condition.is_ok_and(|it: Condition| !it.is_ready))
}

fn execute(vm: &Vm, Args { user, command, .. }: Args) -> anyhow::Result<Outcome> {
    while is_starting(vm)? {
        thread::sleep(BETWEEN_LOOKS);
    }
    let (port, _) = vm.connect()?;
    let version = session::VERSION;
    let guest: Surroundings = condition::ask(&port, &ExtraRequest::Exec { version }, vms::TIMEOUT)?;
    ensure!(
        !guest.is_on_disk || user.is_none(),
        "it runs on a disk, where commands run as root; leave --user out"
    );
    // Another user's guest, or one on a disk, must not learn the caller's environment.
    let mut plan = if !guest.is_on_disk && vm.owner() == geteuid() {
        let here = Layout {
            exports: Vec::new(),
            mounts: Vec::new(),
            cwd: env::current_dir().unwrap_or_default(),
        };
        Plan::new(command, &here)
    } else {
        let command = Some(command).filter(|words| !words.is_empty());
        Plan::on_disk(command.unwrap_or(vec!["/bin/sh".into()]), Vec::new())
    };
    plan.user = user.unwrap_or(guest.user);
    Ok(Session::new(port)?.run(plan, || true)?)
}
