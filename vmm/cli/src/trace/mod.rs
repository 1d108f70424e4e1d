//! `tallyvm trace`: prints the branches that a guest takes.

mod lines;
mod serve;

use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, bail};
use tallyvm_machine::control::{Name, Request};

pub(crate) use lines::last_branches;
pub(crate) use serve::serve;

use crate::units::parse_time;
use crate::until::Until;
use crate::vms::{self, Selection};

/// A VM's last line, without which the trace is not whole.
const END: &str = "end";
/// The VM gets no further ahead than this while it sends a line.
const LONGEST_LINE: u64 = 16 << 10;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The VM, as `tallyvm ps` names it
    name: Name,

    /// Only this process of the guest, in user mode [default: everything, the kernel too]
    #[arg(long, short)]
    pid: Option<u32>,

    /// Stop after this many branches
    #[arg(long, short = 'n', value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    branches: Option<u64>,

    /// Stop after this long, since a traced guest is slow
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = parse_time)]
    duration: Duration,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let Args {
        name,
        pid,
        branches,
        duration,
    } = args;
    let until = Until::signalled()?;
    let selection = Selection {
        names: vec![name.clone()],
        all: false,
    };
    let vm = &selection.named(|| until.is_reached())?[0];
    let (_, stream, _) = vms::call(
        vm,
        &Request::Trace {
            pid: *pid,
            branches: *branches,
            duration: *duration,
        },
    )
    .with_context(|| format!("cannot trace {name}"))?;
    log::info!("tracing for {duration:?}, or until Ctrl-C");

    stream.set_read_timeout(Some(Duration::from_millis(100)))?;

    let (mut from, mut to) = (BufReader::new(&stream), BufWriter::new(io::stdout().lock()));
    let (mut line, mut count, mut is_ending) = (Vec::new(), 0u64, false);
    loop {
        if !is_ending && until.is_reached() {
            is_ending = stream.shutdown(Shutdown::Write).is_ok();
        }
        let written = match from
            .by_ref()
            .take(LONGEST_LINE)
            .read_until(b'\n', &mut line)
        {
            Err(error) if error.kind() == ErrorKind::WouldBlock => to.flush(),
            Ok(0) | Err(_) => bail!(
                "the trace is cut short: {name} was killed, or waited too long for this output to be read"
            ),
            Ok(_) if line.trim_ascii_end() == END.as_bytes() => break,
            Ok(_) => {
                count += 1;
                // It is as trustworthy as the VM's owner.
                line.retain(|byte| (b' '..=b'~').contains(byte));
                line.push(b'\n');
                to.write_all(&std::mem::take(&mut line))
            }
        };
        match written {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(ExitCode::SUCCESS),
            written => written.context("cannot write the trace")?,
        }
    }
    to.flush()
        .or_else(|error| {
            if error.kind() == ErrorKind::BrokenPipe {
                Ok(())
            } else {
                Err(error)
            }
        })
        .context("cannot write the trace")?;
    match (count, pid) {
        (0, Some(pid)) => {
            log::warn!("no process {pid} ran in user mode; --pid takes a process ID of the guest's")
        }
        _ => log::info!("{count} branches"),
    }
    Ok(ExitCode::SUCCESS)
}
