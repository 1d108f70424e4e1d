//! `tallyvm stat`: counts events by VM and state, and shows where each vCPU's time went.

mod interval;
mod session;
mod switches;
mod watch;

use std::io::{self, Write};
use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::ensure;
use vpmu_capture::Event;

pub(crate) use session::Session;
pub(crate) use watch::serve;

use crate::text;
use crate::units::parse_time;
use crate::until::Until;
use crate::vms::Selection;

/// Each takes three counters on a vCPU.
const MOST_EVENTS: usize = 16;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    vms: Selection,

    /// What to count [default: cycles,instructions, or cpu-clock on a host without counters]
    #[arg(long, short, value_delimiter = ',')]
    events: Vec<Event>,

    /// Print the counts of each such interval
    #[arg(long, short = 'I', value_name = "TIME", value_parser = parse_interval)]
    interval: Option<Duration>,

    /// Stop after this long [default: at Ctrl-C, or when the named VMs have ended]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    duration: Option<Duration>,

    /// Print JSON; with -I, a line for each interval
    #[arg(long)]
    json: bool,
}

pub(crate) fn parse_interval(text: &str) -> Result<Duration, &'static str> {
    let interval = Some(parse_time(text)?).filter(|&interval| interval >= SHORTEST_INTERVAL);
    interval.ok_or("an interval must be at least 100ms")
}

pub(crate) fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let mut events = Vec::new();
    for event in &args.events {
        events.extend((!events.contains(event)).then_some(*event));
    }
    ensure!(
        events.len() <= MOST_EVENTS,
        "at most {MOST_EVENTS} events can be counted at once"
    );
    let mut until = Until::signalled()?;
    let mut session = match args.vms.all {
        true => Session::of_all(&events, true)?,
        false => Session::of_named(args.vms.named(|| until.is_reached())?, &events)?,
    };
    if args.duration.is_none() && args.interval.is_none() {
        log::info!("counting until Ctrl-C");
    }

    until.or_after(args.duration);
    let mut due = args.interval.map(|interval| Instant::now() + interval);
    loop {
        thread::sleep(watch::BETWEEN_POLLS);
        let is_last = until.is_reached() || !session.is_busy();
        if is_last || due.is_some_and(|due| due <= Instant::now()) {
            due = due
                .zip(args.interval)
                .map(|(due, interval)| (due + interval).max(Instant::now()));
            let interval = session.take()?;
            let text = match (args.json, args.interval) {
                (true, Some(_)) => text::json_line(&interval)?,
                (true, None) => text::json(&interval)?,
                (false, _) if interval.is_empty() => "No VM is running.\n".into(),
                (false, _) => interval.tables() + if is_last { "" } else { "\n" },
            };
            match io::stdout().write_all(text.as_bytes()) {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                    return Ok(ExitCode::SUCCESS);
                }
                written => written?,
            }
        }
        session
            .take_notes()
            .iter()
            .for_each(|note| log::warn!("{note}"));
        if is_last {
            return Ok(ExitCode::SUCCESS);
        }
        session.poll()?;
    }
}
