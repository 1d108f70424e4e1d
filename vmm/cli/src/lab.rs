//! `tallyvm lab`: runs a command on an emulated KVM host.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::bail;
use clap::builder::{OsStringValueParser, PossibleValuesParser, TypedValueParser};
use tallyvm_images::lab::{Config, Flavour, IntelModel, Lab};
use tallyvm_images::session::Outcome;
use tallyvm_images::{Cache, Kernel, Share, kmod, modules_disk, modules_index};

use crate::units::{parse_size, parse_time};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Emulate an Intel CPU with VMX; the first use builds Bochs, which takes some minutes
    #[arg(long, value_name = "MODEL", num_args = 0..=1, require_equals = true, ignore_case = true)]
    #[arg(default_missing_value = "skylake", value_parser = intel_models())]
    #[arg(conflicts_with_all = ["perfmon_v2", "peer"])]
    intel: Option<IntelModel>,

    /// Give the lab a PMU; without --intel the first use builds QEMU, which takes some minutes
    #[arg(long)]
    pmu: bool,

    /// Give that PMU the global control register of AMD's PerfMonV2
    #[arg(long, requires = "pmu")]
    perfmon_v2: bool,

    /// Have the lab's clock count instructions, one a nanosecond, on one CPU; for measurements
    #[arg(long, requires = "pmu", conflicts_with = "cpus")]
    steady: bool,

    /// For benchmarks: run the command under QEMU on this host's KVM, with KVM's own vPMU
    #[arg(long, hide = true, conflicts_with_all = ["pmu", "kernel", "host_kmod"])]
    peer: bool,

    /// Build the host's module, and load it
    #[arg(long)]
    host_kmod: bool,

    /// Number of CPUs [default: 2 with --pmu, else 1]
    #[arg(long, value_name = "N")]
    cpus: Option<u32>,

    /// Memory, such as 512M or 8G [default: 4G]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,

    /// End the lab after this long, such as 90s or 5m, and exit with 124
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    timeout: Option<Duration>,

    /// The lab's own kernel, as a bzImage or ELF file
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,

    /// Share another folder with the lab
    #[arg(long, value_name = "HOST[:GUEST][,ro]")]
    #[arg(value_parser = OsStringValueParser::new().try_map(|text| Share::parse(&text)))]
    share: Vec<Share>,

    /// Show the lab's console
    #[arg(long)]
    verbose: bool,

    /// What to run, as root [default: your shell]
    #[arg(last = true)]
    command: Vec<OsString>,
}

fn intel_models() -> impl TypedValueParser<Value = IntelModel> {
    let is_named = |model: &IntelModel, name: &str| model.name().eq_ignore_ascii_case(name);
    PossibleValuesParser::new(IntelModel::ALL.iter().map(|model| model.name())).map(move |name| {
        let model = IntelModel::ALL.iter().find(|model| is_named(model, &name));
        *model.expect("the parser passes only these names")
    })
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    if args.verbose {
        log::set_max_level(log::LevelFilter::Debug);
    }
    let defaults = Config::new(if args.pmu || args.peer {
        Flavour::Pmu
    } else {
        Flavour::Plain
    });
    let config = Config {
        cpus: args
            .cpus
            .unwrap_or(if args.steady { 1 } else { defaults.cpus }),
        is_steady: args.steady,
        memory: args.memory.unwrap_or(defaults.memory),
        kernel: args.kernel,
        host_kmod: args.host_kmod,
        perfmon_v2: args.perfmon_v2,
        is_peer: args.peer,
        shares: args.share,
        verbose: args.verbose,
        timeout: args.timeout,
        ..defaults
    };
    let cache = Cache::open()?;
    // The command may need these. In the lab it is too late to fetch headers, and slow to build.
    if !args.peer
        && let Ok(kernel) = Kernel::find_default(&cache)
    {
        if let Err(error) = kmod::GUEST.build(&cache, &kernel) {
            log::debug!("the lab will lack the guest's module: {error}");
        }
        if let Err(error) = modules_disk::build(&cache, &kernel) {
            log::debug!("the lab will lack the disk of modules: {error}");
        }
        if let Err(error) = modules_index::build(&cache, &kernel) {
            log::debug!("the lab will lack the index of modules: {error}");
        }
    }
    let lab = match args.intel {
        Some(model) => Lab::boot_intel(&cache, &config, model)?,
        None => Lab::boot(&cache, &config)?,
    };
    let plan = lab.plan(args.command);
    let outcome = lab.run(plan)?;
    match &outcome {
        Outcome::SetupFailed(reason) => bail!("in the lab: {reason}"),
        Outcome::CannotRun { message, .. } => log::error!("{message}"),
        Outcome::TimedOut => log::error!("the lab timed out"),
        _ => {}
    }
    Ok(outcome.exit_code().into())
}
