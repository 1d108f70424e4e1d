//! A VM's side of `pause`, `resume`, `exec`, `console` and the API.

use std::io::Read;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, ensure};
use tallyvm_images::session::{self, splice};
use tallyvm_machine::Handle;
use tallyvm_machine::control::{self, Answer, AnyRequest, Client, ExtraRequest, Response};

use super::console::Console;
use super::profiling::Profiled;
use crate::condition::{Condition, Surroundings, Totals, answer_with};

/// What runs in the guest.
pub(super) enum Workload {
    Command(session::Handle, Surroundings),
    /// With whether it has been let run.
    Other(Arc<AtomicBool>),
}

pub(super) const NOT_STARTED: &str =
    "it has not started yet; try again when `tallyvm ps` shows it running";

/// A machine on this host, as its operator sees it.
pub(super) struct Operated {
    pub(super) profiled: Profiled,
    pub(super) console: Console,
    pub(super) workload: Workload,
}

impl Operated {
    pub(super) fn machine(&self) -> &Handle {
        &self.profiled.machine
    }

    pub(super) fn is_ready(&self) -> bool {
        match &self.workload {
            Workload::Command(session, _) => session.has_started(),
            Workload::Other(has_started) => has_started.load(Ordering::SeqCst),
        }
    }

    pub(super) fn answer(&self, request: AnyRequest, client: Client) -> anyhow::Result<Answer> {
        let machine = self.machine();
        let AnyRequest::Extra(extra) = &request else {
            return self.profiled.answer(request, client);
        };
        Ok(match *extra {
            ExtraRequest::Pause => {
                ensure!(self.is_ready(), NOT_STARTED);
                machine.pause_and_wait()?;
                Response::Done.into()
            }
            ExtraRequest::Resume => {
                ensure!(self.is_ready(), NOT_STARTED);
                machine.resume();
                Response::Done.into()
            }
            ExtraRequest::Condition => answer_with(Condition {
                is_ready: self.is_ready(),
                is_paused: self.is_ready() && machine.is_paused(),
                present_losses: self.present_losses(),
            }),
            ExtraRequest::Totals => answer_with(Totals {
                vcpus: machine.vcpu_stats()?,
                vpmus: machine.vpmu_usage()?,
                disks: machine.disk_traffic(),
                networks: machine.network_traffic(),
            }),
            ExtraRequest::Console => {
                let (console, machine) = (self.console.clone(), machine.clone());
                Answer::with_stream(Response::Done, move |it| attach(it, &console, &machine))
            }
            ExtraRequest::Exec { version } => self.exec(version)?,
            _ => self.profiled.answer(request, client)?,
        })
    }

    fn present_losses(&self) -> Option<Vec<String>> {
        // The vCPUs are not stopped for nothing.
        if self.machine().vpmu()?.losses.is_empty() {
            return Some(Vec::new());
        }
        let vcpus = self
            .machine()
            .vpmu_usage()
            .ok()
            .filter(|it| !it.is_empty())?;
        Some(vcpus.into_iter().flat_map(|it| it.present_losses).collect())
    }

    fn exec(&self, version: u32) -> anyhow::Result<Answer> {
        let Workload::Command(session, surroundings) = &self.workload else {
            anyhow::bail!(
                "its guest has an init of its own, not tallyvm's; use `tallyvm console`, or start it with a command"
            );
        };
        ensure!(
            version == session::VERSION,
            "use the tallyvm that started it"
        );
        ensure!(
            !self.machine().is_paused(),
            "it is paused; run `tallyvm resume` on it first"
        );
        let guest = session.open_session().context("its init does not answer")?;
        let surroundings = surroundings.clone();
        Ok(Answer::with_stream(Response::Done, move |mut client| {
            if control::send(&mut client, &surroundings).is_ok() {
                splice(&client, &guest);
            }
        }))
    }
}

fn attach(mut client: UnixStream, console: &Console, machine: &Handle) {
    if let Ok(screen) = client.try_clone() {
        console.add_watcher(screen);
        let mut keys = [0; 4096];
        while let Ok(count @ 1..) = client.read(&mut keys) {
            // As on a real line, what the guest does not take is lost.
            machine.type_on_console(&keys[..count]);
        }
    }
    let _ = client.shutdown(Shutdown::Both);
}
