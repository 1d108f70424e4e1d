//! `tallyvm snapshot`, and the VM's side of it.

use std::io::{BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use tallyvm_machine::Handle;
use tallyvm_machine::control::{Answer, Name, Request, Response, Vm};
use tallyvm_machine::snapshot::{self, Destination};

use crate::{stop, vms};

/// How long a guest stands still for a writer that has stopped, and the other way round.
const TIMEOUT: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The VM, as `tallyvm ps` names it
    name: Name,

    /// A new or empty folder
    #[arg(value_name = "DIR")]
    folder: PathBuf,

    /// End the VM once the snapshot is safe, so that its disks need no copies
    #[arg(long)]
    stop: bool,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let vm = vms::find(&args.name)?;
    take(&vm, &args.folder, args.stop)?;
    if args.stop {
        stop::await_end(&vm, stop::TIME_TO_END).with_context(|| not_ended(&vm))?;
    }
    Ok(ExitCode::SUCCESS)
}

/// With `then_stop`, the VM is ending when this returns.
pub(crate) fn take(vm: &Vm, folder: &Path, then_stop: bool) -> anyhow::Result<()> {
    let destination = Destination::new(folder)?;
    let receive = || {
        let copies_disks = !then_stop;
        let (_, stream, _) = vms::call(vm, &Request::Snapshot { copies_disks })?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        snapshot::receive(&mut BufReader::new(&stream), destination)?;
        anyhow::Ok(stream)
    };
    let mut stream = receive().with_context(|| format!("cannot snapshot {}", vm.name()))?;
    if then_stop {
        stream.write_all(&[0]).with_context(|| not_ended(vm))?;
    }
    Ok(())
}

fn not_ended(vm: &Vm) -> String {
    format!("the snapshot is written, but {} has not ended", vm.name())
}

pub(crate) fn serve(machine: Handle, copies_disks: bool) -> anyhow::Result<Answer> {
    machine.may_snapshot()?;
    Ok(Answer::with_stream(Response::Done, move |mut client| {
        let _ = client.set_write_timeout(Some(TIMEOUT));
        // The client may have much to sync.
        let _ = client.set_read_timeout(Some(5 * TIMEOUT));
        let stop_if_told = |client: &mut UnixStream| {
            if client.read_exact(&mut [0]).is_ok() {
                machine.stop();
            }
        };
        if let Err(error) = machine.snapshot(&mut client, copies_disks, stop_if_told) {
            log::warn!(
                "a snapshot failed, and the guest goes on: {:#}",
                anyhow::Error::from(error)
            );
        }
    }))
}
