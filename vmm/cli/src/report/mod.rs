//! `tallyvm report`: turns a recording into tables, a flame graph, or a file for another tool.

mod output;

use std::fs::{File, Metadata};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use vpmu_profile::symbols::Store;
use vpmu_profile::{Filter, Format, Profile, Selection, State, View};

use crate::debuginfod;
use crate::units::parse_time;
use output::Form;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A recording made by `tallyvm record` or `tallyvm run --record`
    file: PathBuf,
    /// text, folded, svg, html, firefox, pprof or perf [default: by OUT's extension, else text]
    #[arg(long)]
    format: Option<Form>,
    /// Write to this file instead of standard output
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
    /// Tell the source lines of a function apart
    #[arg(long)]
    lines: bool,
    /// Charge inlined functions to the functions that they are in
    #[arg(long)]
    no_inline: bool,
    /// Tell the threads of a process apart
    #[arg(long)]
    threads: bool,
    /// Show where threads waited, in a recording that was made with --off-cpu
    #[arg(long, conflicts_with = "state")]
    off_cpu: bool,
    /// List the functions that have changed since this recording
    #[arg(long, value_name = "OLDER", conflicts_with_all = ["pid", "tid"])]
    diff: Option<PathBuf>,
    /// Take further names and lines from the programs, debug files and vmlinux in this folder
    #[arg(long, value_name = "DIR")]
    symbols: Option<PathBuf>,

    /// Only this VM's samples
    #[arg(long, value_name = "NAME", help_heading = FILTERS)]
    vm: Option<String>,
    /// Only samples in this state: guest-user, guest-kernel, hypervisor or host
    #[arg(long, help_heading = FILTERS)]
    state: Option<State>,
    /// Only samples of processes with this name
    #[arg(long, value_name = "NAME", help_heading = FILTERS)]
    comm: Option<String>,
    /// Only samples of this process
    #[arg(long, help_heading = FILTERS)]
    pid: Option<u32>,
    /// Only samples of this thread
    #[arg(long, help_heading = FILTERS)]
    tid: Option<u32>,
    /// Only samples of threads with this name
    #[arg(long, value_name = "NAME", help_heading = FILTERS)]
    thread: Option<String>,
    /// Only this stretch, in seconds from the first sample or wait; either end may be left out
    #[arg(long, value_name = "START,END", value_parser = parse_stretch, help_heading = FILTERS)]
    time: Option<Range<Duration>>,
}

const FILTERS: &str = "Filters";

fn parse_stretch(text: &str) -> Result<Range<Duration>, &'static str> {
    let (start, end) = text
        .split_once(',')
        .ok_or("give a start and an end, as in 1.5,4 or 500ms,")?;
    let parse = |text: &str, default| match text.trim() {
        "" => Ok(default),
        zero if zero.trim_end_matches(['m', 's']).parse() == Ok(0.0) => Ok(Duration::ZERO),
        text => parse_time(text),
    };
    let stretch = parse(start, Duration::ZERO)?..parse(end, Duration::MAX)?;
    (!stretch.is_empty())
        .then_some(stretch)
        .ok_or("the start must come before the end")
}

pub(crate) fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let output = args.output.as_deref().filter(|&path| path != "-");
    let form = (args.format.or_else(|| Form::of_file(output?))).unwrap_or(Form::TEXT);
    ensure!(
        args.diff.is_none() || form == Form::TEXT,
        "--diff writes only text; for a graph of the difference, export both recordings to pprof \
         and give it -diff_base"
    );
    let mut store = Store::new(args.symbols.as_deref())?;
    if let Some(mut client) = debuginfod::Client::from_environment() {
        store.set_server(move |id| client.fetch(id));
    }

    let mut recordings = Vec::new();
    let mut load = |path| load(path, args, form, &mut store, &mut recordings);
    let mut profile = load(&args.file)?;
    let older = args.diff.as_deref().map(load).transpose()?;
    if form == Form::Plain(Format::Perf) {
        profile.locate_files(&store);
    }
    let write = || {
        let out = output::open(output, form, &recordings)?;
        let written = match (&older, form) {
            (Some(older), _) => profile.export_difference(older, out),
            (None, Form::Plain(format)) => profile.export(format, out),
            (None, Form::For(viewer)) => profile.export_for(viewer, out),
        };
        match written {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            result => anyhow::Ok(result?),
        }
    };
    write().with_context(|| match output {
        Some(path) => format!("cannot write {}", path.display()),
        None => "cannot write to standard output".into(),
    })?;
    if let Some(path) = output.filter(|_| args.format.is_none() && form == Form::TEXT)
        && path.extension().is_some_and(|extension| extension != "txt")
    {
        log::warn!(
            "{} holds text, since its extension names no format; use .html or .svg for a flame \
             graph, .folded, .json, .pb.gz or .data, or give --format",
            path.display()
        );
    }
    let mismatches = store.mismatches();
    for mismatch in &mismatches {
        log::error!("{mismatch}");
    }
    Ok(u8::from(!mismatches.is_empty()).into())
}

/// Reads a recording as the options ask, and adds its file to `recordings`.
fn load(
    path: &Path,
    args: &Args,
    form: Form,
    store: &mut Store,
    recordings: &mut Vec<Metadata>,
) -> anyhow::Result<Profile> {
    let unreadable = || format!("cannot read {}", path.display());
    let file = File::open(path).with_context(unreadable)?;
    recordings.push(file.metadata()?);
    let read = if args.off_cpu {
        Profile::read_waits
    } else {
        Profile::read
    };
    let mut profile = read(&file).with_context(unreadable)?;
    let lacks_waits = args.off_cpu && profile.samples() == 0;

    let filter = Filter {
        vm: args.vm.clone(),
        state: args.state,
        comm: args.comm.clone(),
    };
    let mut selection = Selection::default();
    (selection.pid, selection.tid) = (args.pid, args.tid);
    (selection.thread, selection.time) = (args.thread.clone(), args.time.clone());
    let kept = profile
        .retain(&filter)
        .and_then(|()| profile.select(&selection));
    if kept.is_ok() {
        profile.symbolize(store);
    }
    // The text report has them at its head. They may also be why a filter finds nothing.
    if form != Form::TEXT || kept.is_err() || lacks_waits {
        for caveat in profile.caveats() {
            log::warn!("{caveat}");
        }
    }
    if lacks_waits {
        bail!("{} has no waits; record with --off-cpu", path.display());
    }
    match args.diff {
        Some(_) => kept.with_context(|| format!("in {}", path.display()))?,
        None => kept?,
    }
    if args.lines && !profile.has_lines() {
        log::warn!(
            "no frame of {} has a source line; build with -g, or give the debug files with \
             --symbols or DEBUGINFOD_URLS",
            path.display()
        );
    }
    if args.no_inline {
        profile.hide_inlined();
    }
    let mut view = View::default();
    (view.lines, view.threads) = (args.lines, args.threads);
    profile.set_view(view);
    Ok(profile)
}
