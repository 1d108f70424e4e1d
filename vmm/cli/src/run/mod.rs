//! `tallyvm run`: one VM, from its options to its exit status.
//!
//! | Module | Job |
//! |---|---|
//! | `guest` | checks what is to be booted, and finds or builds its files |
//! | `disk_kernel`, `passt` | read a disk's own kernel; start the user-mode network |
//! | `on_kvm`, `in_lab` | run it here, or hand it to another tallyvm in a lab |
//! | `supervisor` | answers signals and the control socket meanwhile |
//! | `operating` | answers `pause`, `exec`, `console` and the API |
//! | `detach` | goes into the background, and says when it runs |
//! | `profiling` | answers the profiler, and records for `--record` |
//! | `counting` | counts the command, for `tallyvm count` |
//! | `tenancy` | finds its broker, and gets its lease |
//! | `summary` | says how it ended |

mod args;
mod console;
mod counting;
mod detach;
mod devices;
mod disk_kernel;
mod guest;
mod in_lab;
mod on_kvm;
mod operating;
mod passt;
mod profiling;
mod summary;
mod supervisor;
mod tenancy;

use std::fs::{File, OpenOptions};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{anyhow, bail, ensure};
use tallyvm_images::lab::Flavour;
use tallyvm_machine::SourceKind;
use tallyvm_machine::control::{self, Claim};
use tallyvm_machine::host::{self, Kvm};
use tallyvm_machine::snapshot::Snapshot;

use args::When;
pub(crate) use args::{Args, parse_user};
use detach::Side;
use guest::Guest;
use profiling::OwnRecording;
use summary::{Ending, Reason};
use supervisor::Supervisor;
use tenancy::Broker;

use crate::keeper::Keeper;

/// How long a guest with a disk has to obey its power button. Systemd gives a service as long.
pub(crate) const TIME_TO_SHUT_DOWN: Duration = Duration::from_secs(90);

/// Where the VM runs.
enum Place {
    Here,
    Lab { because: String },
}

/// The files that are written while the VM runs.
struct Outputs {
    console: Option<File>,
    tally: Option<File>,
    recording: Option<OwnRecording>,
}

pub(crate) fn run(mut args: Args) -> anyhow::Result<ExitCode> {
    if args.verbose {
        log::set_max_level(log::LevelFilter::Debug);
    }
    let starter = match args.detach.then(detach::split).transpose()? {
        Some(Side::Starter(status)) => return Ok(status),
        Some(Side::Vm(starter)) => Some(Arc::new(starter)),
        None => None,
    };
    // Whatever can be refused is refused before anything slow starts. The name goes before the
    // files, which may be those of the VM that has it.
    let snapshot = adopt_snapshot(&mut args)?;
    let args = &args;
    let mut guest = Guest::check(args, snapshot)?;
    let place = choose_place(args)?;
    match &place {
        Place::Here => guest.look_for_a_kernel()?,
        Place::Lab { because } => ensure!(
            guest.nets.iter().all(|net| net.is_user()),
            "{because}: a lab cannot reach this machine's taps; use --net user, or make the tap \
             and run this inside `tallyvm lab`"
        ),
    }
    let claim = Claim::new(args.name.clone())?;
    let needs_a_keeper = args.detach || args.api.is_some();
    let keeper =
        (needs_a_keeper.then(|| Keeper::spawn(claim.name(), args.api.as_deref()))).transpose()?;
    let broker = Broker::find(&guest)?;
    let lease = (broker
        .as_ref()
        .map(|broker| broker.join(&guest, claim.name())))
    .transpose()?;
    let summary_file = create(args.summary.as_deref(), "summary")?;
    let outputs = Outputs {
        console: create(args.console.as_deref(), "console")?,
        tally: create(args.count_into.as_deref(), "count-into")?,
        recording: OwnRecording::create(args)?,
    };

    let emulated = matches!(place, Place::Lab { .. }) || Flavour::current().is_some();
    let supervisor = Supervisor::start(args, claim.name().clone(), emulated, summary_file)?;
    let control = control::Server::start(claim, supervisor.clone())?;
    detach::announce_when_running(&supervisor, starter.clone());

    let end_lease = || lease.iter().for_each(|lease| lease.end());
    let result = match place {
        Place::Here => on_kvm::run(&guest, &supervisor, outputs, lease.clone()),
        Place::Lab { because } => {
            // The tallyvm inside gets its own.
            end_lease();
            in_lab::run(
                &guest,
                &supervisor,
                outputs,
                broker.as_ref(),
                control.claim(),
                &because,
            )
        }
    };
    end_lease();
    let summary = result.unwrap_or_else(|error| {
        log::error!("{}", crate::remedy::describe(&error));
        supervisor.summarise(Ending::failure(Reason::Error))
    });
    supervisor.publish(&summary)?;
    // It may have come and gone between two looks.
    starter
        .filter(|_| summary.exit.has_run())
        .inspect(|it| it.tell(&supervisor));
    drop(keeper);
    // `tallyvm stop` returns when the name is free, so that comes last.
    drop(control);
    Ok(summary.exit.status.into())
}

/// Has `args` describe the machine of `--restore`, but for its vPMU, which they may only adjust.
fn adopt_snapshot(args: &mut Args) -> anyhow::Result<Option<Arc<Snapshot>>> {
    let Some(folder) = &args.restore else {
        return Ok(None);
    };
    let snapshot = Snapshot::open(folder)?;
    (args.cpus, args.memory) = (snapshot.cpus(), snapshot.memory());
    (args.kernel, args.initrd) = (Some(snapshot.kernel()), snapshot.initrd());
    Ok(Some(snapshot.into()))
}

fn choose_place(args: &Args) -> anyhow::Result<Place> {
    let in_a_lab = Flavour::current().is_some();
    let because = match args.lab {
        When::Always if in_a_lab => bail!("this is a lab already; leave --lab always out"),
        When::Always => "--lab always".to_owned(),
        when => match host::kvm() {
            Kvm::Usable => return Ok(Place::Here),
            Kvm::Denied(error) => return Err(error.into()),
            Kvm::Absent(why) if in_a_lab => {
                bail!("no usable KVM ({why}), and labs do not nest; run this outside the lab")
            }
            Kvm::Absent(why) if when == When::Never => {
                bail!("no usable KVM ({why}); leave --lab never out to run on an emulated host")
            }
            Kvm::Absent(why) => format!("no usable KVM ({why})"),
        },
    };
    if args
        .vpmu()
        .is_some_and(|vpmu| matches!(vpmu.source, Some(SourceKind::Hardware)))
    {
        bail!(
            "{because}: the CPU would be emulated, so source=hardware is refused; leave it out, \
             or count on the lab's modelled PMU with `tallyvm lab --pmu -- tallyvm run ...`"
        );
    }
    Ok(Place::Lab { because })
}

/// Opens an output file now, so that a bad path costs no run.
fn create(path: Option<&Path>, option: &str) -> anyhow::Result<Option<File>> {
    let Some(path) = path else { return Ok(None) };
    let file = OpenOptions::new()
        .write(true)
        .create(true)
        .truncate(true)
        // It may be /dev/stdout, and so have another writer.
        .custom_flags(libc::O_APPEND)
        .open(path);
    let path = path.display();
    file.map(Some)
        .map_err(|error| anyhow!("cannot write {path}: {error}; give --{option} another path"))
}
