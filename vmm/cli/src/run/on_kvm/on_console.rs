//! Runs a guest that has no command, through its reboots to its end.

use std::io::{self, IsTerminal};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Once};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Context;
use tallyvm_images::session::Outcome;
use tallyvm_machine::control::{Answer, AnyRequest, Client};
use tallyvm_machine::{Config, Exit, Handle};

use super::{End, Event, Run, duplicate};
use crate::process::ECHO;
use crate::run::TIME_TO_SHUT_DOWN;
use crate::run::guest::Kind;
use crate::run::operating::{Operated, Workload};
use crate::run::profiling::OwnRecording;
use crate::run::summary::Ending;
use crate::run::supervisor::{Observed, Running};
use crate::terminal::{self, Keyboard};

/// How long a Linux without a disk has to obey its power button.
const BRIEF_GRACE: Duration = Duration::from_secs(2);
/// A guest that is still booting misses the button.
const BETWEEN_PRESSES: Duration = Duration::from_secs(5);

impl Run<'_> {
    /// Runs a guest whose serial console is all that we have of it.
    pub(super) fn on_console(
        &self,
        mut config: Config,
        recording: Option<OwnRecording>,
    ) -> anyhow::Result<Ending> {
        let wants_keys = !matches!(self.guest.kind, Kind::BareMetal) && terminal::is_foreground();
        if wants_keys || !io::stdin().is_terminal() {
            config.console_input = Some(duplicate(io::stdin())?);
        }
        if self.guest.is_lasting() {
            let events = self.events.clone();
            config.on_reset = Some(Box::new(move || _ = events.send(Event::Reset)));
        }
        let (machine, profiled) = self.build(config)?;
        let handle = machine.handle();
        let has_started = Arc::<AtomicBool>::default();
        self.supervisor.attach(OnConsole {
            vm: self.operated(profiled, Workload::Other(has_started.clone())),
            events: self.events.clone(),
        });
        let _keyboard = wants_keys.then(Keyboard::grab);

        handle.pause();
        self.launch(machine, || ())?;
        let _recording = self.record(recording).inspect_err(|_| handle.stop())?;
        handle.resume();
        has_started.store(true, Ordering::SeqCst);
        self.await_end(&handle)
    }

    /// Sees the guest through its reboots and its shutdown.
    fn await_end(&self, machine: &Handle) -> anyhow::Result<Ending> {
        let mut deadline =
            (self.guest.args.timeout).and_then(|timeout| Instant::now().checked_add(timeout));
        // Who has pressed the power button.
        let mut asked_by = None;
        let mut asked_at = Instant::now();
        let notice = Once::new();
        let outcome = loop {
            let left = deadline.map_or(Duration::MAX, |at| {
                at.saturating_duration_since(Instant::now())
            });
            let wait = asked_by
                .as_ref()
                .map_or(left, |_| left.min(BETWEEN_PRESSES));
            match self.inbox.recv_timeout(wait) {
                Ok(Event::Ended(end)) => return self.judge(end),
                Ok(Event::Reset) => self.reboot(machine.clone(), asked_by.is_none()),
                Ok(Event::NotRebooted(exit)) => {
                    let end = self
                        .wind_down(machine)
                        .context("the machine does not stop")?;
                    return self.judge(End { exit, ..end });
                }
                Ok(Event::Interrupt(outcome)) => match self.grace_for(&outcome) {
                    Some(grace) if asked_by.is_none() && machine.press_power_button().is_ok() => {
                        machine.resume();
                        deadline = Some(Instant::now() + grace.min(left));
                        (asked_by, asked_at) = (Some(outcome), Instant::now());
                    }
                    // `stop --now` asks twice on purpose.
                    Some(_)
                        if asked_by.is_some()
                            && asked_at.elapsed() < ECHO
                            && outcome != Outcome::Cancelled => {}
                    _ => break outcome,
                },
                Err(_) if wait < left => {
                    let seconds = (left - wait).as_secs();
                    notice.call_once(|| {
                        log::info!("the guest has {seconds} more seconds to shut down")
                    });
                    let _ = machine.press_power_button();
                }
                Err(_) => {
                    if asked_by.is_some() && self.guest.is_lasting() {
                        log::warn!(
                            "the guest ignored its power button; give it acpid, or systemd with dbus"
                        );
                    }
                    break asked_by.unwrap_or(Outcome::TimedOut);
                }
            }
        };
        self.wind_down(machine);
        Ok(Ending::announce(&outcome))
    }

    /// On a thread, since the console or a disk can hold it up, and signals must still be heard.
    fn reboot(&self, machine: Handle, is_wanted: bool) {
        let (console, events) = (self.console.clone(), self.events.clone());
        thread::spawn(move || {
            let exit = match (console.drain().has_just_panicked(), is_wanted) {
                (true, _) => Some(Ok(Exit::Reset)),
                (false, false) => Some(Ok(Exit::PowerOff)),
                (false, true) => machine.reboot().err().map(Err),
            };
            if let Some(exit) = exit {
                let _ = events.send(Event::NotRebooted(exit));
            }
        });
    }

    /// How long the guest has to shut down, if it is asked to.
    fn grace_for(&self, outcome: &Outcome) -> Option<Duration> {
        match (outcome, self.guest.is_lasting(), &self.guest.kind) {
            (Outcome::Interrupted(libc::SIGTERM) | Outcome::Cancelled, true, _) => {
                Some(TIME_TO_SHUT_DOWN)
            }
            (Outcome::Interrupted(libc::SIGTERM), false, Kind::OwnInitrd) => Some(BRIEF_GRACE),
            _ => None,
        }
    }
}

struct OnConsole {
    vm: Operated,
    events: Sender<Event>,
}

impl Running for OnConsole {
    fn observe(&self) -> Observed {
        self.vm.profiled.observe()
    }

    fn is_ready(&self) -> bool {
        self.vm.is_ready()
    }

    fn answer(&self, request: AnyRequest, client: Client) -> anyhow::Result<Answer> {
        self.vm.answer(request, client)
    }

    fn stop(&self) {
        let _ = self.events.send(Event::Interrupt(Outcome::Cancelled));
    }

    fn signal(&self, number: i32) {
        let _ = self
            .events
            .send(Event::Interrupt(Outcome::Interrupted(number)));
    }
}
