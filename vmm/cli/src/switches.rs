//! Both ends of a request for a VM's switch totals, which its host's module makes possible.

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread;
use std::time::Duration;

use tallyvm_machine::Handle;
use tallyvm_machine::control::{self, Answer, Name, Request, Response, Vm};
use vpmu_capture::OWN_THREADS;
use vpmu_profile::recording::Switches;
use vpmu_source::{HostModule, SwitchCounter};

use crate::vms;

const BETWEEN_POLLS: Duration = Duration::from_millis(10);
/// A VM that is suspended must not hold its profiler up for long.
const TIME_TO_ANSWER: Duration = Duration::from_secs(3);

/// The VM's side.
pub(crate) fn serve(machine: &Handle) -> anyhow::Result<Answer> {
    let meters = machine.switches()?;
    Ok(Answer::with_stream(Response::Done, move |client| {
        let own_thread = thread::Builder::new().name(OWN_THREADS.into());
        if let Ok(thread) = own_thread.spawn(move || answer(meters, &client)) {
            let _ = thread.join();
        }
    }))
}

fn answer(mut meters: Vec<SwitchCounter>, mut client: &UnixStream) -> Option<()> {
    client.set_read_timeout(Some(BETWEEN_POLLS)).ok()?;
    loop {
        match client.read(&mut [0]).map_err(|error| error.kind()) {
            Err(ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                meters.iter_mut().for_each(SwitchCounter::poll)
            }
            Ok(0) | Err(_) => return None,
            Ok(_) => {
                let totals: Vec<_> = meters.iter_mut().map(SwitchCounter::read).collect();
                control::send(&mut client, &totals).ok()?;
            }
        }
    }
}

/// The profiler's side. The VM's switches are recorded for as long as it lives.
pub(crate) struct SwitchWatch {
    vm: Name,
    stream: Result<UnixStream, String>,
}

impl SwitchWatch {
    /// `None` if the host has no module.
    pub(crate) fn open(vm: &Vm) -> Option<Self> {
        let open = || {
            let (_, stream, _) = vms::call(vm, &Request::Switches)?;
            stream.set_read_timeout(Some(TIME_TO_ANSWER))?;
            anyhow::Ok(stream)
        };
        Path::new(HostModule::PATH).exists().then(|| Self {
            vm: vm.name().clone(),
            stream: open().map_err(|error| format!("{error:#}")),
        })
    }

    pub(crate) fn is_open(&self) -> bool {
        self.stream.is_ok()
    }

    /// Each vCPU's totals. `None`, from then on, if the VM has ended or does not answer.
    pub(crate) fn read(&mut self) -> Option<Vec<Switches>> {
        let stream = self.stream.as_mut().ok()?;
        stream.write_all(&[0]).ok()?;
        match control::receive(stream) {
            Ok(totals) => return Some(totals),
            Err(control::Error::Timeout) => {
                self.stream = Err(format!("it did not answer for {TIME_TO_ANSWER:?}"));
            }
            // It has ended, so the totals so far are whole.
            Err(_) => _ = stream.shutdown(Shutdown::Both),
        }
        None
    }

    /// What to tell the user, if the VM's switches are not being recorded.
    pub(crate) fn lack(&self) -> Option<String> {
        let (vm, why) = (&self.vm, self.stream.as_ref().err()?);
        Some(format!(
            "the switch records of {vm}, with its stolen time and the cost of its exits, are missing: {why}"
        ))
    }
}
