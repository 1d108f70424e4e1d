//! `tallyvm top`: what `stat` shows, live, with the hottest functions beneath.

use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::time::{Duration, Instant};

use anyhow::Context;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tallyvm_machine::control::{Name, Sampling};
use vpmu_profile::{Hot, Live};

use crate::table::table;
use crate::terminal::Keyboard;
use crate::units::parse_time;
use crate::until::Until;
use crate::vms::Selection;
use crate::{record, stat};

/// How many functions are shown where there is no screen to fill.
const FUNCTIONS: usize = 20;
const NOTES_SHOWN: usize = 3;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The VMs, as `tallyvm ps` names them [default: all]
    #[arg(value_name = "NAME")]
    names: Vec<Name>,

    #[arg(long, short = 'F', value_name = "HZ")]
    #[arg(help = record::FREQUENCY_HELP, value_parser = record::frequencies())]
    frequency: Option<u64>,

    /// How often to redraw
    #[arg(long, short = 'I', value_name = "TIME", default_value = "2s", value_parser = stat::parse_interval)]
    interval: Duration,

    /// Stop after this long [default: at q or Ctrl-C, or when the named VMs have ended]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    duration: Option<Duration>,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let mut until = Until::signalled()?;
    let samples = Samples::default();
    let (tell, told) = mpsc::channel();
    let on_note = move |note: &str| _ = tell.send(note.to_owned());
    let sampling = Sampling {
        frequency: args.frequency,
        ..Sampling::default()
    };
    let mut recording = record::Session::new(sampling.into(), samples.clone(), on_note)?;
    let mut counting = if args.names.is_empty() {
        recording.attach_all()?;
        stat::Session::of_all(&[], false)?
    } else {
        let selection = Selection {
            names: args.names.clone(),
            all: false,
        };
        let vms = selection.named(|| until.is_reached())?;
        for vm in &vms {
            (recording.attach(vm)).with_context(|| format!("cannot sample {}", vm.name()))?;
        }
        stat::Session::of_named(vms, &[])?
    };

    let screen = Screen::open();
    let mut notes = Vec::new();
    until.or_after(args.duration);
    loop {
        let due = Instant::now() + args.interval;
        while Instant::now() < due && !until.is_reached() && recording.round() {
            counting.poll()?;
            if screen.as_ref().is_some_and(Screen::was_told_to_quit) {
                return Ok(ExitCode::SUCCESS);
            }
        }
        let interval = counting.take()?;
        notes.extend(told.try_iter().chain(counting.take_notes()));
        notes.drain(..notes.len().saturating_sub(NOTES_SHOWN));

        let mut page = match interval.is_empty() {
            true => "No VM is running.\n".into(),
            false => interval.tables(),
        };
        page.extend(notes.iter().map(|note| format!("{note}\n")));
        let size = screen.as_ref().map(|_| Screen::size());
        let room = size.map_or(FUNCTIONS, |(lines, _)| {
            lines.saturating_sub(page.lines().count() + 3)
        });
        if !interval.is_empty() {
            page = page + "\n" + &hottest(&samples.take_hottest(), room);
        }
        let page = size.map_or_else(|| format!("{page}\n"), |size| Screen::frame(&page, size));
        let shown = io::stdout()
            .write_all(page.as_bytes())
            .and_then(|()| io::stdout().flush());
        if shown.is_err() || until.is_reached() || !recording.round() {
            return Ok(ExitCode::SUCCESS);
        }
    }
}

fn hottest(functions: &[(Hot, f64)], room: usize) -> String {
    let row = |(hot, share): &(Hot, f64)| {
        [
            format!("{:.1}%", 100.0 * share),
            hot.vm.clone(),
            hot.state.to_string(),
            hot.comm.clone(),
            hot.function.clone(),
        ]
    };
    let headings = [">SAMPLES", "VM", "STATE", "PROCESS", "FUNCTION"];
    table(headings, functions.iter().take(room).map(row))
}

/// Takes a recording as it is written, and keeps only its latest sums.
#[derive(Clone, Default)]
struct Samples(Arc<Mutex<Live>>);

impl Samples {
    fn take_hottest(&self) -> Vec<(Hot, f64)> {
        (self.0.lock().unwrap_or_else(PoisonError::into_inner)).take_shares()
    }
}

impl Write for Samples {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut live = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        live.feed(bytes).map_err(io::Error::other)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The terminal's alternate screen, without a cursor.
struct Screen {
    keyboard: Option<Keyboard>,
}

impl Screen {
    fn open() -> Option<Self> {
        let is_dumb = std::env::var_os("TERM").is_some_and(|name| name == "dumb");
        (io::stdout().is_terminal() && !is_dumb).then(|| {
            Self::control("\x1b[?1049h\x1b[?25l\x1b[HSampling... Press q to quit.");
            Self {
                keyboard: Keyboard::grab(),
            }
        })
    }

    /// Lines and columns.
    fn size() -> (usize, usize) {
        let size = terminal_size::terminal_size();
        size.map_or((24, 80), |(width, height)| {
            (height.0.into(), width.0.into())
        })
    }

    /// Draws over the last page, which does not flicker as clearing would.
    fn frame(page: &str, (lines, columns): (usize, usize)) -> String {
        let cut = |line: &str| format!("\x1b[K{line:.columns$}");
        let shown: Vec<_> = page.lines().take(lines).map(cut).collect();
        format!("\x1b[H{}\x1b[J", shown.join("\r\n"))
    }

    fn was_told_to_quit(&self) -> bool {
        let stdin = io::stdin();
        let mut input = [PollFd::new(stdin.as_fd(), PollFlags::POLLIN)];
        let mut keys = [0; 64];
        self.keyboard.is_some()
            && poll(&mut input, PollTimeout::ZERO) == Ok(1)
            && (stdin.lock().read(&mut keys))
                .map_or(true, |count| count == 0 || keys.contains(&b'q'))
    }

    fn control(sequence: &str) {
        let _ = (io::stdout().write_all(sequence.as_bytes())).and_then(|()| io::stdout().flush());
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        Self::control("\x1b[?25h\x1b[?1049l");
    }
}
