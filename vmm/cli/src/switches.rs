//! Both ends of a request for a VM's switch totals, which its host's module makes possible.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use tallyvm_machine::Handle;
use tallyvm_machine::control::{self, Answer, Request, Response, Vm};
use vpmu_capture::{OWN_THREADS, SwitchMeter};
use vpmu_profile::recording::Switches;

use crate::vms;

const BETWEEN_POLLS: Duration = Duration::from_millis(10);
/// A VM that is suspended must not hold its profiler up for long.
const TIME_TO_ANSWER: Duration = Duration::from_secs(3);

/// The VM's side.
pub(crate) fn serve(machine: &Handle) -> anyhow::Result<Answer> {
    let meters = machine.switches()?;
    Ok(Answer::with_sequel(Response::Done, move |client| {
        let own_thread = thread::Builder::new().name(OWN_THREADS.into());
        if let Ok(thread) = own_thread.spawn(move || answer(meters, &client)) {
            let _ = thread.join();
        }
    }))
}

fn answer(mut meters: Vec<SwitchMeter>, mut client: &UnixStream) -> Option<()> {
    client.set_read_timeout(Some(BETWEEN_POLLS)).ok()?;
    loop {
        match client.read(&mut [0]).map_err(|error| error.kind()) {
            Err(ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                meters.iter_mut().for_each(SwitchMeter::poll)
            }
            Ok(0) | Err(_) => return None,
            Ok(_) => {
                let totals: Vec<_> = meters.iter_mut().map(SwitchMeter::read).collect();
                control::send(&mut client, &totals).ok()?;
            }
        }
    }
}

/// The profiler's side. The VM's switches are recorded for as long as it lives.
pub(crate) struct SwitchWatch(UnixStream);

impl SwitchWatch {
    /// `None` if the VM cannot use the module.
    pub(crate) fn open(vm: &Vm) -> Option<Self> {
        let (_, stream, _) = vms::call(vm, &Request::Switches).ok()?;
        stream.set_read_timeout(Some(TIME_TO_ANSWER)).ok()?;
        Some(Self(stream))
    }

    /// Each vCPU's totals. `None`, from then on, if the VM has ended or does not answer.
    pub(crate) fn read(&mut self) -> Option<Vec<Switches>> {
        self.0.write_all(&[0]).ok()?;
        let totals = control::receive(&mut self.0).ok();
        if totals.is_none() {
            let _ = self.0.shutdown(std::net::Shutdown::Both);
        }
        totals
    }
}
