//! A VM's side of `tallyvm trace`: names its branches, and sends them as lines.

use std::collections::HashMap;
use std::io::{self, BufWriter, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::RecvTimeoutError;
use std::thread;
use std::time::{Duration, Instant};

use tallyvm_machine::control::{Answer, Response};
use tallyvm_machine::{Error, Handle, Stretch, Trace};
use vpmu_guest::Mapping;
use vpmu_profile::inert;

use super::END;
use super::lines::place;
use crate::process::has_hung_up;
use crate::profiler::RemoteNamer;
use crate::vms::TIMEOUT;

/// The guest waits for the reader, but not for ever.
const LONGEST_STALL: Duration = Duration::from_secs(10);
const BETWEEN_LOOKS: Duration = Duration::from_millis(50);
const MOST_PLACES: usize = 1 << 16;

/// Starts a trace once the guest has booted, and answers with the lines of at most `most` branches.
pub(crate) fn serve(
    machine: &Handle,
    namer: RemoteNamer,
    pid: Option<u32>,
    most: Option<u64>,
    duration: Duration,
) -> anyhow::Result<Answer> {
    let deadline = Instant::now() + TIMEOUT * 3 / 4;
    let trace = loop {
        match machine.trace(pid) {
            Err(Error::Booting) if Instant::now() < deadline => thread::sleep(10 * BETWEEN_LOOKS),
            trace => break trace?,
        }
    };
    let printer = Printer {
        left: most.unwrap_or(u64::MAX),
        ends: Instant::now().checked_add(duration),
        places: HashMap::new(),
        mappings: None,
        machine: machine.clone(),
        trace,
        namer,
    };
    // The client says what it means that the last line is missing.
    Ok(Answer::with_stream(Response::Done, move |client| {
        _ = printer.print(&client)
    }))
}

struct Printer {
    machine: Handle,
    trace: Trace,
    namer: RemoteNamer,
    left: u64,
    ends: Option<Instant>,
    /// The text of recent addresses, under these mappings.
    places: HashMap<u64, String>,
    mappings: Option<Arc<[Mapping]>>,
}

impl Printer {
    fn print(mut self, client: &UnixStream) -> io::Result<()> {
        client.set_write_timeout(Some(LONGEST_STALL))?;
        let mut out = BufWriter::new(client);
        while self.left > 0 {
            self.mind_the_time();
            self.machine.may_trace().map_err(io::Error::other)?;
            if has_hung_up(client) {
                self.trace.stop();
            }
            match self.trace.receive(BETWEEN_LOOKS) {
                Ok(stretch) => self.print_stretch(&stretch, &mut out)?,
                Err(RecvTimeoutError::Timeout) => out.flush()?,
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        drop(self.trace);
        writeln!(out, "{END}")?;
        out.flush()
    }

    /// A client that is held up by its own reader cannot tell us.
    fn mind_the_time(&mut self) {
        if self.ends.take_if(|ends| *ends <= Instant::now()).is_some() {
            self.trace.stop();
        }
    }

    fn print_stretch(&mut self, stretch: &Stretch, out: &mut impl Write) -> io::Result<()> {
        if stretch.mappings.is_some() && stretch.mappings != self.mappings
            || self.places.len() > MOST_PLACES
        {
            self.mappings = stretch.mappings.clone();
            self.places.clear();
        }
        let who = match &stretch.task {
            Some(task) => format!(
                "vcpu{} {}/{}",
                stretch.vcpu,
                inert(&task.name).replace(' ', "_"),
                task.tid
            ),
            None => format!("vcpu{} -", stretch.vcpu),
        };
        for branch in stretch.branches.iter().take(self.left as usize) {
            for address in [branch.from, branch.to] {
                self.places.entry(address).or_insert_with(|| {
                    let mappings = stretch.mappings.as_deref().unwrap_or_default();
                    let in_kernel = self.trace.kernel_function(stretch, address);
                    place(
                        address,
                        in_kernel
                            .or_else(|| self.namer.function(mappings, address))
                            .as_deref(),
                    )
                });
            }
            writeln!(
                out,
                "{who} {} => {}",
                self.places[&branch.from], self.places[&branch.to]
            )?;
            self.left -= 1;
            self.mind_the_time();
        }
        Ok(())
    }
}
