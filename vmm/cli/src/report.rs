//! `tallyvm report`: turns a recording into tables, a flame graph, or a file for another tool.

use std::fs::{File, Metadata, Permissions};
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use vpmu_profile::symbols::Store;
use vpmu_profile::{Filter, Format, Profile, State};

/// A report tells as much of a guest as the recording does.
const OWNER_ONLY: u32 = 0o600;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A recording made by `tallyvm record` or `tallyvm run --record`
    file: PathBuf,
    /// text, folded, svg, pprof or perf [default: by OUT's extension, else text]
    #[arg(long)]
    format: Option<Format>,
    /// Only this VM's samples
    #[arg(long, value_name = "NAME")]
    vm: Option<String>,
    /// Only samples in this state: guest-user, guest-kernel, hypervisor or host
    #[arg(long)]
    state: Option<State>,
    /// Only samples of processes with this name
    #[arg(long, value_name = "NAME")]
    comm: Option<String>,
    /// Name further functions from the programs, debug files and vmlinux in this folder
    #[arg(long, value_name = "DIR")]
    symbols: Option<PathBuf>,
    /// Write to this file instead of standard output
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let output = args.output.as_deref().filter(|&path| path != "-");
    let format = (args.format.or_else(|| Format::of_file(output?))).unwrap_or(Format::Text);
    let mut store = Store::new(args.symbols.as_deref())?;

    let unreadable = || format!("cannot read {}", args.file.display());
    let recording = File::open(&args.file).with_context(unreadable)?;
    let mut profile = Profile::read(&recording).with_context(unreadable)?;
    let kept = profile.retain(&Filter {
        vm: args.vm.clone(),
        state: args.state,
        comm: args.comm.clone(),
    });
    // The text report has them at its head. They may also be why a filter finds nothing.
    if format != Format::Text || kept.is_err() {
        for caveat in profile.caveats() {
            log::warn!("{caveat}");
        }
    }
    kept?;
    if args.symbols.is_some() {
        profile.symbolize(&mut store);
    }

    write(&profile, format, output, &recording.metadata()?).with_context(|| match output {
        Some(path) => format!("cannot write {}", path.display()),
        None => "cannot write to standard output".into(),
    })?;
    if let Some(path) = output.filter(|_| args.format.is_none() && format == Format::Text)
        && path.extension().is_some_and(|extension| extension != "txt")
    {
        log::warn!(
            "{} holds text, since its extension names no format; use .svg for a flame graph, \
             .folded, .pb.gz or .data, or give --format",
            path.display()
        );
    }
    let mismatches = store.mismatches();
    for mismatch in &mismatches {
        log::error!("{mismatch}");
    }
    Ok(if mismatches.is_empty() {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

fn write(
    profile: &Profile,
    format: Format,
    path: Option<&Path>,
    recording: &Metadata,
) -> anyhow::Result<()> {
    let out = match path {
        // Emptied only once it is known not to be the recording.
        Some(path) => File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .mode(OWNER_ONLY)
            .open(path)?,
        None => io::stdout().as_fd().try_clone_to_owned()?.into(),
    };
    let metadata = out.metadata()?;
    ensure!(
        (metadata.dev(), metadata.ino()) != (recording.dev(), recording.ino()),
        "it is the recording itself; name another file with -o"
    );
    ensure!(
        !(format.is_binary() && out.is_terminal()),
        "it is a terminal, and this format is binary; name a file with -o"
    );
    if path.is_some() && metadata.is_file() {
        if metadata.mode() & 0o077 != 0
            && out
                .set_permissions(Permissions::from_mode(OWNER_ONLY))
                .is_err()
        {
            log::warn!("the report's file cannot be made private, so others may read it");
        }
        out.set_len(0)?;
    }
    match profile.export(format, out) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => Ok(result?),
    }
}
