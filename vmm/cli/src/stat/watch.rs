//! Keeps the running totals of one VM, be it on this host or in a lab.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::bail;
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use tallyvm_images::lab::Flavour;
use tallyvm_machine::VcpuStats;
use tallyvm_machine::control::{self, Name, Request, Response, Vm};
use vpmu_capture::{Event, EventCounter, EventCounts, OWN_THREADS};
use vpmu_profile::recording::Switches;

use crate::switches::SwitchWatch;
use crate::vms;

pub(super) const BETWEEN_POLLS: Duration = Duration::from_millis(20);
/// A VM that is suspended must not hold the others' figures up for long.
const TIME_TO_ANSWER: Duration = Duration::from_secs(10);

/// One VM's running totals.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Totals {
    pub(super) emulated: bool,
    pub(super) events: Vec<EventCounts>,
    pub(super) vcpus: Vec<VcpuStats>,
    /// Whether the exits have KVM's own reasons, rather than the few that anyone may see.
    pub(super) exits_are_traced: bool,
    /// By vCPU, if the VM can use the host's module.
    pub(super) switches: Vec<Switches>,
    /// Why there are none, though the host has the module.
    #[serde(default)]
    pub(super) lack_of_switches: Option<String>,
    /// Its lab's, if they were asked for.
    pub(super) host: Vec<EventCounts>,
}

pub(super) enum Contact {
    Here(Pid, Option<SwitchWatch>),
    InLab(UnixStream),
}

/// `host` is whether a lab should count for itself too.
pub(super) fn greet(vm: &Vm, events: &[Event], host: bool) -> anyhow::Result<Contact> {
    match vms::call(vm, &Request::Vcpus)? {
        (Response::Vcpus { .. }, _, vmm) => Ok(Contact::Here(vmm, SwitchWatch::open(vm))),
        (Response::Elsewhere, ..) => {
            let events = events.iter().map(Event::to_string).collect();
            let (_, stream, _) = vms::call(vm, &Request::Count { events, host })?;
            stream.set_read_timeout(Some(TIME_TO_ANSWER))?;
            Ok(Contact::InLab(stream))
        }
        _ => bail!("its answer makes no sense; use the tallyvm that started it"),
    }
}

enum Source {
    Here(Box<EventCounter>, Option<SwitchWatch>),
    InLab(UnixStream),
}

pub(super) struct Watch {
    pub(super) vm: Arc<Vm>,
    source: Source,
    /// As last read. Once the VM has ended, some stay as they were.
    pub(super) totals: Totals,
    /// As they were when the interval began.
    pub(super) earlier: Totals,
}

impl Watch {
    pub(super) fn open(vm: Arc<Vm>, contact: Contact, events: &[Event]) -> anyhow::Result<Self> {
        let source = match contact {
            Contact::Here(vmm, switches) => {
                let mut meter = Box::new(EventCounter::of_vm(vmm, events)?);
                if switches.as_ref().is_some_and(SwitchWatch::is_open) {
                    meter.ignore_exits();
                }
                Source::Here(meter, switches)
            }
            Contact::InLab(stream) => Source::InLab(stream),
        };
        Ok(Self {
            vm,
            source,
            totals: Totals::default(),
            earlier: Totals::default(),
        })
    }

    pub(super) fn is_in_a_lab(&self) -> bool {
        matches!(self.source, Source::InLab(_))
    }

    pub(super) fn poll(&mut self) {
        if let Source::Here(meter, _) = &mut self.source {
            meter.poll();
        }
    }

    pub(super) fn read(&mut self) -> anyhow::Result<()> {
        match &mut self.source {
            Source::InLab(stream) => {
                if stream.write_all(&[0]).is_ok()
                    && let Ok(totals) = control::receive(stream)
                {
                    self.totals = totals;
                }
            }
            Source::Here(meter, switches) => {
                let totals = &mut self.totals;
                if let Ok(Response::Vcpus { vcpus }) = self.vm.ask(&Request::Vcpus, TIME_TO_ANSWER)
                {
                    totals.vcpus = vcpus;
                }
                if let Some(vcpus) = switches.as_mut().and_then(SwitchWatch::read) {
                    totals.switches = vcpus;
                }
                totals.lack_of_switches = switches.as_ref().and_then(SwitchWatch::lack);
                if totals.lack_of_switches.is_some() {
                    totals.switches.clear();
                }
                totals.emulated = Flavour::current().is_some();
                totals.events = meter.read()?;
                for (id, vcpu) in (0..).zip(&mut totals.vcpus) {
                    let recorded = totals.switches.get(usize::from(id)).map(|switches| {
                        let exits = switches.exits.iter();
                        exits
                            .map(|(reason, cost)| (reason.clone(), cost.count))
                            .collect()
                    });
                    if let Some(exits) = recorded.or_else(|| meter.exits(id)) {
                        (vcpu.exits, totals.exits_are_traced) = (exits, true);
                    }
                }
            }
        }
        Ok(())
    }
}

/// Counts one VM on a thread of its own, and answers each byte on `client` with its totals.
pub(crate) fn serve(
    name: Name,
    events: Vec<Event>,
    host: bool,
    client: UnixStream,
) -> anyhow::Result<()> {
    let (report, started) = mpsc::channel();
    let serve = move || {
        let start = || {
            let vm = Arc::new(vms::find(&name)?);
            let watch = Watch::open(vm.clone(), greet(&vm, &events, false)?, &events)?;
            client.set_read_timeout(Some(BETWEEN_POLLS))?;
            anyhow::Ok((
                watch,
                host.then(|| EventCounter::of_host(&events)).transpose()?,
            ))
        };
        let (mut watch, mut host) = start().map_err(|error| report.send(error)).ok()?;
        drop(report);
        loop {
            watch.poll();
            host.iter_mut().for_each(EventCounter::poll);
            match (&client).read(&mut [0]).map_err(|error| error.kind()) {
                Err(ErrorKind::WouldBlock | ErrorKind::Interrupted) => continue,
                Ok(0) | Err(_) => return Some(()),
                Ok(_) => watch.read().ok()?,
            }
            if let Some(host) = &mut host {
                watch.totals.host = host.read().ok()?;
            }
            control::send(&mut &client, &watch.totals).ok()?;
        }
    };
    thread::Builder::new()
        .name(OWN_THREADS.into())
        .spawn(serve)?;
    started.recv().map_or(Ok(()), Err)
}
