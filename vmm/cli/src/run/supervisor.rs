//! Stands for the VM towards signals and the control socket, from before it exists until it ends.

use std::fs::File;
use std::io::Write;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;
use std::{process, thread};

use anyhow::Context;
use signal_hook::iterator::Signals;
use tallyvm_images::session::Outcome;
use tallyvm_machine::control::{
    Answer, AnyRequest, Client, ExtraRequest, Name, Request, Response, Service, Status,
};
use tallyvm_machine::{LeaseStatus, VpmuStatus};

use super::Args;
use super::operating::NOT_STARTED;
use super::summary::{Ending, Summary};
use crate::process::fatal_signals;

/// The part of a VM's status that changes.
#[derive(Default)]
pub(super) struct Observed {
    /// Whether the guest has begun to boot.
    pub(super) started: bool,
    pub(super) vpmu: Option<VpmuStatus>,
    pub(super) lease: Option<LeaseStatus>,
}

/// A VM that has been created, wherever it is.
pub(super) trait Running: Send + Sync {
    fn observe(&self) -> Observed;

    /// Whether its command has started, or without one, its guest.
    fn is_ready(&self) -> bool;

    /// Ends it, on behalf of `tallyvm stop`.
    fn stop(&self);

    /// Answers any other request.
    fn answer(&self, request: AnyRequest, client: Client) -> anyhow::Result<Answer>;

    /// tallyvm has caught a signal. A session catches its own, to pass them to the command.
    fn signal(&self, _number: i32) {}
}

pub(super) struct Supervisor {
    name: Name,
    cpus: u8,
    memory: u64,
    emulated: bool,
    since: Instant,
    vm: Mutex<Option<Arc<dyn Running>>>,
    /// As last seen. A lab that has died cannot be asked.
    vpmu: Mutex<Option<VpmuStatus>>,
    summary_file: Mutex<Option<File>>,
}

impl Supervisor {
    /// From here on the process catches the signals that would end it.
    pub(super) fn start(
        args: &Args,
        name: Name,
        emulated: bool,
        summary_file: Option<File>,
    ) -> anyhow::Result<Arc<Self>> {
        let supervisor = Arc::new(Self {
            name,
            cpus: args.cpus,
            memory: args.memory,
            emulated,
            since: Instant::now(),
            vm: Mutex::default(),
            vpmu: Mutex::default(),
            summary_file: Mutex::new(summary_file),
        });
        let mut signals = Signals::new(fatal_signals()).context("cannot catch signals")?;
        let this = Arc::clone(&supervisor);
        thread::spawn(move || {
            for number in &mut signals {
                this.vm_or_exit(&Outcome::Interrupted(number))
                    .signal(number);
            }
        });
        Ok(supervisor)
    }

    pub(super) fn name(&self) -> &Name {
        &self.name
    }

    pub(super) fn is_emulated(&self) -> bool {
        self.emulated
    }

    /// Leaves it to `vm` to end the run. The terminal must not be changed before this.
    pub(super) fn attach(&self, vm: impl Running + 'static) {
        *lock(&self.vm) = Some(Arc::new(vm));
    }

    pub(super) fn summarise(&self, exit: Ending) -> Summary {
        let is_current = self.observe().vpmu.is_some();
        let vpmu = lock(&self.vpmu);
        let mut summary = Summary::new(self.name.to_string(), self.emulated, vpmu.as_ref(), exit);
        summary.partial = vpmu.is_some() && !is_current;
        summary
    }

    /// Writes the summary file, if one was asked for and has not been written.
    pub(super) fn publish(&self, summary: &Summary) -> anyhow::Result<()> {
        let mut slot = lock(&self.summary_file);
        let Some(mut file) = slot.take() else {
            return Ok(());
        };
        let json = crate::text::json(summary)?;
        file.write_all(json.as_bytes())
            .context("cannot write the summary")
    }

    pub(super) fn observe(&self) -> Observed {
        let vm = lock(&self.vm).clone();
        let observed = vm.map(|vm| vm.observe()).unwrap_or_default();
        if observed.vpmu.is_some() {
            lock(&self.vpmu).clone_from(&observed.vpmu);
        }
        observed
    }

    pub(super) fn is_ready(&self) -> bool {
        let vm = lock(&self.vm).clone();
        vm.is_some_and(|vm| vm.is_ready())
    }

    fn pass_on(&self, request: AnyRequest, client: Client) -> Answer {
        let vm = lock(&self.vm).clone().context(NOT_STARTED);
        vm.and_then(|vm| vm.answer(request, client))
            .unwrap_or_else(|error| {
                let reason = crate::remedy::describe(&error);
                Response::Refused { reason }.into()
            })
    }

    /// Until there is a VM the main thread may be deep in a download, and there is nothing to
    /// undo, so the way to end the run is to exit.
    fn vm_or_exit(&self, outcome: &Outcome) -> Arc<dyn Running> {
        // The lock is held to the end, so that no VM starts meanwhile.
        let vm = lock(&self.vm);
        if let Some(vm) = &*vm {
            return Arc::clone(vm);
        }
        let exit = Ending::announce(outcome);
        let summary = Summary::new(self.name.to_string(), self.emulated, None, exit);
        if let Err(error) = self.publish(&summary) {
            log::error!("{error:#}");
        }
        process::exit(exit.status.into())
    }
}

impl Service for Supervisor {
    fn handle(&self, request: Request, client: Client) -> Answer {
        match request {
            Request::Status => {
                let Observed {
                    started,
                    vpmu,
                    lease,
                } = self.observe();
                Response::Status(Status {
                    cpus: self.cpus,
                    memory: self.memory,
                    uptime: self.since.elapsed().as_secs(),
                    started,
                    emulated: self.emulated,
                    vpmu,
                    lease,
                })
                .into()
            }
            Request::Stop => {
                self.vm_or_exit(&Outcome::Cancelled).stop();
                Response::Done.into()
            }
            request => self.pass_on(AnyRequest::Basic(request), client),
        }
    }

    fn handle_extra(&self, request: ExtraRequest, client: Client) -> Answer {
        self.pass_on(AnyRequest::Extra(request), client)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
