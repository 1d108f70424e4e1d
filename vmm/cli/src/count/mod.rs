//! `tallyvm count`: exact counts of a command, with no PMU and nothing in the guest.
//!
//! The VM is a `tallyvm run` of its own, which hands back a tally of addresses. Only this process,
//! which is outside that one's jail and any lab, reads the programs' files.

mod baseline;
mod event;
mod profile;
mod report;
mod symbols;

use std::fs::{self, File};
use std::io::{self, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{self, Command, ExitCode};
use std::thread;

use anyhow::{Context, anyhow, ensure};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;
use tallyvm_machine::Tally;

use crate::process::fatal_signals;
use crate::text::{self, inert};
use crate::{OWN_FAILURE, run};
use event::Event;
use profile::Profile;
use report::Report;
use symbols::Symbols;

#[derive(clap::Args)]
#[command(mut_arg("cpus", |cpus| cpus.default_value("1")))]
#[command(mut_arg("command", |command| command.required(true).help("The command to count")))]
#[command(mut_arg("event", |event| event.short(None).hide(true)))]
#[command(mut_arg("restore", |restore| restore.hide(true)))]
#[command(mut_arg("detach", |detach| detach.short(None).hide(true)))]
#[command(mut_arg("kernel_from_disk", |option| option.hide(true)))]
#[command(mut_arg("initrd", |initrd| initrd.hide(true)))]
pub(crate) struct Args {
    /// What to count, in user mode
    #[arg(
        long,
        short,
        value_name = "EVENTS",
        value_delimiter = ',',
        ignore_case = true
    )]
    #[arg(default_value = "instructions")]
    events: Vec<Event>,

    /// Write the report to this file, or with `-` to standard output [default: standard error]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,

    /// The report's format
    #[arg(long, value_enum, ignore_case = true, default_value_t = Format::Text)]
    format: Format,

    /// The program or library that a branch profile is of [default: the program that ran the most]
    #[arg(long, value_name = "FILE")]
    object: Option<String>,

    /// Compare with this earlier report, in JSON
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,

    /// Exit with 1 if a total is more than this above the baseline's
    #[arg(long, value_name = "PERCENT", requires = "baseline", value_parser = parse_percent)]
    threshold: Option<f64>,

    #[command(flatten, next_help_heading = "Options of `tallyvm run`")]
    pub(crate) run: run::Args,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
    /// For callgrind_annotate and KCachegrind
    Callgrind,
    /// A branch profile for `perf2bolt -pa`
    Bolt,
    /// A branch profile for `llvm-profgen --unsymbolized-profile`
    Llvm,
}

impl Format {
    fn is_profile(self) -> bool {
        matches!(self, Self::Bolt | Self::Llvm)
    }
}

fn parse_percent(text: &str) -> Result<f64, &'static str> {
    let percent = text.trim().trim_end_matches('%').parse().ok();
    (percent.filter(|percent: &f64| percent.is_finite() && *percent >= 0.0))
        .ok_or("give a percentage, such as 1 or 0.5")
}

pub(crate) fn run(args: &Args) -> anyhow::Result<ExitCode> {
    ensure!(
        args.object.is_none() || args.format.is_profile(),
        "--object is for branch profiles; add --format bolt or llvm"
    );
    ensure!(
        !args.run.detach,
        "count waits for its command; leave --detach out"
    );
    let baseline = (args.baseline.as_deref())
        .map(|path| baseline::read(path, &args.events))
        .transpose()?;
    let path = (args.output.as_deref()).filter(|&path| path != "-");
    let output = path.map(Output::open).transpose()?;

    let (status, tally) = run_vm(args)?;
    let Some(tally) = tally else {
        log::error!("the command did not run to its end, so there are no counts");
        return Ok(if status == 0 { OWN_FAILURE } else { status }.into());
    };
    let shares = args.run.share.iter().map(|share| share.host.clone());
    let mut symbols = Symbols::new(&tally.objects, shares.chain(["/".into()]).collect())?;
    let command = args
        .run
        .command
        .iter()
        .map(|word| word.to_string_lossy().into());
    let report = Report::new(
        &tally,
        &mut symbols,
        &args.events,
        command.collect(),
        status,
    );
    let text = match args.format {
        Format::Text => report.text(),
        Format::Json => text::json(&report)?,
        Format::Callgrind => report.callgrind(),
        Format::Bolt => profile(args, &tally, &mut symbols)?.bolt(&mut symbols)?,
        Format::Llvm => profile(args, &tally, &mut symbols)?.llvm(),
    };
    match output {
        Some(output) => output.write(&text)?,
        None if args.output.is_some() => io::stdout().write_all(text.as_bytes())?,
        None => io::stderr().write_all(text.as_bytes())?,
    }
    if status != 0 {
        log::warn!("the counts are of a command that ended with status {status}");
    }
    if !tally.missing_features.is_empty() {
        log::warn!(
            "the guest had no {}, since its host has none: libraries chose other code than on most \
             hosts, and a program that needs them is killed by SIGILL",
            tally.missing_features.join(", ")
        );
    }

    let Some(baseline) = baseline else {
        return Ok(status.into());
    };
    let comparison = baseline::compare(&baseline, &report, args.threshold);
    io::stderr().write_all(comparison.text.as_bytes())?;
    for doubt in baseline::doubts(&baseline, &report) {
        log::warn!("{doubt}");
    }
    for event in &comparison.regressions {
        log::error!(
            "{event} have grown by more than {}%",
            args.threshold.unwrap_or_default()
        );
    }
    Ok(match status {
        0 => u8::from(!comparison.regressions.is_empty()).into(),
        status => status.into(),
    })
}

fn profile<'a>(
    args: &Args,
    tally: &'a Tally,
    symbols: &mut Symbols,
) -> anyhow::Result<Profile<'a>> {
    let profile = Profile::new(tally, symbols, args.object.as_deref())?;
    log::info!("the profile is of {}", inert(&profile.object.mapping.path));
    if tally.lacks_paths {
        log::warn!(
            "it lacks the paths that the command took after its first two million different ones"
        );
    }
    Ok(profile)
}

/// Gives the VM's exit status, and the tally if the command has ended by itself.
fn run_vm(args: &Args) -> anyhow::Result<(u8, Option<Tally>)> {
    let file = File::from(memfd_create("tally", MFdFlags::MFD_CLOEXEC)?);
    let mut command = Command::new(
        std::env::current_exe().context("cannot find the running tallyvm; mount /proc")?,
    );
    command
        .args(["run", "--append=norandmaps"])
        .arg(format!(
            "--count-into=/proc/{}/fd/{}",
            process::id(),
            file.as_raw_fd()
        ))
        .args(args.format.is_profile().then_some("--count-paths"))
        .arg(format!("--cpus={}", args.run.cpus))
        .args(args.run.as_typed(&["cpus"]))
        .arg("--")
        .args(&args.run.command);
    #[allow(unsafe_code)]
    // SAFETY: it makes one system call, and allocates nothing.
    unsafe {
        command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?));
    }

    let mut signals = SignalsInfo::<WithRawSiginfo>::new(fatal_signals())?;
    let mut vm = command.spawn().context("cannot start the VM's process")?;
    let (pid, forwarding) = (Pid::from_raw(vm.id().cast_signed()), signals.handle());
    thread::spawn(move || {
        // The terminal sends its own signals to both of us.
        for signal in (&mut signals)
            .into_iter()
            .filter(|signal| signal.si_code != libc::SI_KERNEL)
        {
            let _ = kill(pid, Signal::try_from(signal.si_signo).ok());
        }
    });
    let status = vm.wait()?;
    forwarding.close();
    let status = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok((
        status.map_or(OWN_FAILURE, |status| status as u8),
        serde_json::from_reader(BufReader::new(file)).ok(),
    ))
}

/// The report's file. It is opened first, so that a bad path costs no run, but keeps its contents
/// until there are new ones: it may be the baseline.
struct Output<'a> {
    path: &'a Path,
    file: File,
    is_new: bool,
}

impl<'a> Output<'a> {
    fn open(path: &'a Path) -> anyhow::Result<Self> {
        let is_new = path.symlink_metadata().is_err();
        let file = File::options().append(true).create(true).open(path);
        let file = file.map_err(|error| {
            anyhow!(
                "cannot write {}: {error}; give -o another path",
                path.display()
            )
        })?;
        Ok(Self { path, file, is_new })
    }

    fn write(mut self, text: &str) -> anyhow::Result<()> {
        // It may be a pipe, or standard output, which the command has written to.
        let ours = self.file.metadata()?;
        let is_standard = |fd| {
            fs::metadata(format!("/proc/self/fd/{fd}"))
                .is_ok_and(|its| (its.dev(), its.ino()) == (ours.dev(), ours.ino()))
        };
        let is_stream = !ours.is_file() || is_standard(1) || is_standard(2);
        let emptied = if is_stream {
            Ok(())
        } else {
            self.file.set_len(0)
        };
        (emptied.and_then(|()| self.file.write_all(text.as_bytes())))
            .with_context(|| format!("cannot write {}", self.path.display()))?;
        self.is_new = false;
        Ok(())
    }
}

impl Drop for Output<'_> {
    fn drop(&mut self) {
        if self.is_new {
            let _ = fs::remove_file(self.path);
        }
    }
}
