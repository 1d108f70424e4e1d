//! `tallyvm record`: samples VMs into a file.

mod file;
mod session;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use tallyvm_machine::control::Sampling;
use vpmu_capture::{Event, Rate};

pub(crate) use file::Destination;
pub(crate) use session::Session;

use crate::units::parse_time;
use crate::until::Until;
use crate::vms::Selection;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    vms: Selection,

    /// What to sample on [default: cycles, or cpu-clock on a host without counters]
    #[arg(long, short)]
    event: Option<Event>,

    /// About this many samples for each second on a CPU [default: 997, or 199 in a lab]
    #[arg(long, short = 'F', value_name = "HZ")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=Rate::HIGHEST_FREQUENCY))]
    frequency: Option<u64>,

    /// One sample in this many events
    #[arg(long, short = 'c', conflicts_with = "frequency")]
    #[arg(value_parser = clap::value_parser!(u64).range(Rate::SHORTEST_PERIOD..1 << 47))]
    period: Option<u64>,

    /// Stop after this long [default: at Ctrl-C, or when the named VMs have ended]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    duration: Option<Duration>,

    /// A folder with the guest's programs or their debug files, if it does not run shared ones
    #[arg(long, value_name = "DIR")]
    symbols: Option<PathBuf>,

    /// The recording, or - for standard output. One that is there already is kept as FILE.old
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let sampling = Sampling {
        event: args.event.map(|event| event.to_string()),
        frequency: args.frequency,
        period: args.period,
        symbols: args
            .symbols
            .as_deref()
            .map(std::path::absolute)
            .transpose()?,
        host: args.vms.all,
    };
    let mut until = Until::signalled()?;
    let named = args.vms.named(|| until.is_reached())?;
    let (mut destination, file) = match args.output.as_os_str() == "-" {
        true => Destination::standard_output("-o")?,
        false => Destination::create(&args.output, "-o")?,
    };
    let mut session = Session::new(sampling, file, warn)?;
    if args.vms.all {
        session.attach_all()?;
    }
    for vm in &named {
        (session.attach(vm)).with_context(|| format!("cannot record {}", vm.name()))?;
    }
    destination.keep();

    match args.duration {
        Some(_) => log::info!("recording"),
        None => log::info!("recording until Ctrl-C"),
    }
    until.or_after(args.duration);
    let is_whole = destination.announce(session.run(|| until.is_reached()));
    Ok(if is_whole {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

/// Shows a recording's caveat as soon as it is known.
pub(crate) fn warn(note: &str) {
    log::warn!("{note}");
}
