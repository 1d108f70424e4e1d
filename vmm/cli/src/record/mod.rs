//! `tallyvm record`: samples VMs into a file.

mod file;
mod session;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use clap::builder::RangedU64ValueParser;
use tallyvm_machine::control::Sampling;
use vpmu_capture::{Event, Rate};

pub(crate) use file::Destination;
pub(crate) use session::{Session, Wishes};

use crate::units::parse_time;
use crate::until::Until;
use crate::vms::Selection;

/// How to sample, for `record` and `run --record`.
#[derive(clap::Args)]
pub(crate) struct SamplingArgs {
    /// What to sample on [default: cycles, or cpu-clock on a host without counters]
    #[arg(long, short)]
    event: Option<Event>,

    #[arg(long, short = 'F', value_name = "HZ", help = FREQUENCY_HELP, value_parser = frequencies())]
    frequency: Option<u64>,

    /// One sample in this many events
    #[arg(long, short = 'c', conflicts_with = "frequency")]
    #[arg(value_parser = clap::value_parser!(u64).range(Rate::SHORTEST_PERIOD..1 << 47))]
    period: Option<u64>,

    /// Also record where the guest's threads wait, for `report --off-cpu`
    #[arg(long)]
    off_cpu: bool,
}

pub(crate) const FREQUENCY_HELP: &str = "About this many samples for each second on a CPU \
    [default: up to 997, or 199 in a lab, as far as the samples cost the VM under 5%]";

pub(crate) fn frequencies() -> RangedU64ValueParser {
    clap::value_parser!(u64).range(1..=Rate::HIGHEST_FREQUENCY)
}

impl SamplingArgs {
    pub(crate) fn wishes(&self) -> Wishes {
        let sampling = Sampling {
            event: self.event.map(|event| event.to_string()),
            frequency: self.frequency,
            period: self.period,
            ..Sampling::default()
        };
        let off_cpu = self.off_cpu;
        Wishes { sampling, off_cpu }
    }
}

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    vms: Selection,

    #[command(flatten)]
    sampling: SamplingArgs,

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
    let mut wishes = args.sampling.wishes();
    wishes.sampling.symbols = (args.symbols.as_deref().map(std::path::absolute)).transpose()?;
    wishes.sampling.host = args.vms.all;
    let mut until = Until::signalled()?;
    let named = args.vms.named(|| until.is_reached())?;
    let (mut destination, file) = match args.output.as_os_str() == "-" {
        true => Destination::standard_output("-o")?,
        false => Destination::create(&args.output, "-o")?,
    };
    let mut session = Session::new(wishes, file, warn)?;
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
