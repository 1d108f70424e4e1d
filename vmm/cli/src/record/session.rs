//! Connects a recorder to VMs, be they on this host or in labs.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::bail;
use serde::{Deserialize, Serialize};
use tallyvm_images::lab::Flavour;
use tallyvm_machine::control::{ExtraRequest, Name, Request, Response, Sampling, Vm};
use vpmu_capture::{Error, Options, Rate, Recorder, Subject, Target, Totals};
use vpmu_profile::recording::Switches;

use crate::switches::SwitchWatch;
use crate::vms::{self, Greeted};

const FREQUENCY: u64 = 997;
/// A sample takes an emulated CPU about a millisecond.
const FREQUENCY_IN_A_LAB: u64 = 199;

/// A VM's totals go with it, so they are read this often.
const BETWEEN_SWITCH_READS: Duration = Duration::from_secs(1);

/// What to record.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Wishes {
    pub(crate) sampling: Sampling,
    pub(crate) off_cpu: bool,
}

impl From<Sampling> for Wishes {
    fn from(sampling: Sampling) -> Self {
        let off_cpu = false;
        Self { sampling, off_cpu }
    }
}

enum Contact {
    /// With the socket for its files.
    Here(Target, Option<UnixStream>, Option<SwitchWatch>),
    /// Its own recording of itself.
    InLab(UnixStream),
}

pub(crate) struct Session {
    recorder: Recorder,
    wishes: Wishes,
    newcomers: Option<Receiver<Greeted<Contact>>>,
    /// With the totals when sampling began.
    switches: Vec<(Subject, SwitchWatch, Vec<Switches>)>,
    switches_read: Instant,
}

impl Session {
    /// `on_note` hears of each caveat that goes into the recording.
    pub(crate) fn new(
        wishes: Wishes,
        out: impl Write + Send + 'static,
        on_note: impl FnMut(&str) + Send + 'static,
    ) -> anyhow::Result<Self> {
        let sampling = &wishes.sampling;
        let emulated = Flavour::current().is_some();
        let frequency = if emulated {
            FREQUENCY_IN_A_LAB
        } else {
            FREQUENCY
        };
        let event = sampling.event.as_deref().map(str::parse);
        let options = Options {
            event: event.transpose().map_err(anyhow::Error::msg)?,
            rate: (sampling.period).map_or(
                Rate::Frequency(sampling.frequency.unwrap_or(frequency)),
                Rate::Period,
            ),
            symbols: sampling.symbols.clone(),
            emulated,
        };
        let mut recorder = Recorder::new(options, out, on_note)?;
        if sampling.frequency.or(sampling.period).is_none() {
            recorder.keep_to_budget();
        }
        Ok(Self {
            recorder,
            newcomers: None,
            switches: Vec::new(),
            switches_read: Instant::now(),
            wishes,
        })
    }

    /// Samples one VM, and its host if `wishes` say so.
    pub(crate) fn of_vm(
        name: &Name,
        wishes: Wishes,
        out: impl Write + Send + 'static,
        on_note: fn(&str),
    ) -> anyhow::Result<Self> {
        let host = wishes.sampling.host;
        let mut session = Self::new(wishes, out, on_note)?;
        session.attach(&vms::find(name)?)?;
        if host {
            session.recorder.attach_host()?;
        }
        Ok(session)
    }

    pub(crate) fn attach(&mut self, vm: &Vm) -> anyhow::Result<()> {
        let contact = greet(vm, &self.wishes)?;
        Ok(self.admit(contact)?)
    }

    /// Attaches every VM, now and as they start, and the host if the options say so.
    pub(crate) fn attach_all(&mut self) -> anyhow::Result<()> {
        let mut for_labs = self.wishes.clone();
        for_labs.sampling.host &= vms::labs_are_the_hosts();
        let wants_this_host = self.wishes.sampling.host && !for_labs.sampling.host;
        let greeted = vms::greet_all(move |vm| greet(vm, &for_labs))?;
        for (vm, contact) in greeted.try_iter() {
            match contact {
                Ok(contact) => self.admit(contact)?,
                Err(error) => self.leave_out(&vm, &error),
            }
        }
        if wants_this_host {
            self.recorder.attach_host()?;
        }
        self.newcomers = Some(greeted);
        Ok(())
    }

    /// Records until `is_time` says so, the named VMs have ended, or the file can take no more.
    pub(crate) fn run(mut self, mut is_time: impl FnMut() -> bool) -> Result<Totals, Error> {
        while !is_time() && self.round() {}
        self.read_switches();
        self.recorder.finish()
    }

    fn read_switches(&mut self) {
        self.switches_read = Instant::now();
        self.switches.retain_mut(|(vm, watch, origin)| {
            let Some(totals) = watch.read() else {
                watch
                    .lack()
                    .into_iter()
                    .for_each(|note| self.recorder.note(note));
                return false;
            };
            let growth = totals
                .iter()
                .zip(&*origin)
                .map(|(now, origin)| now.since(origin));
            self.recorder.switches(*vm, growth.collect());
            true
        });
    }

    /// Records for a moment, and says whether there is more to come.
    pub(crate) fn round(&mut self) -> bool {
        while let Some((vm, contact)) = self.newcomers.as_ref().and_then(|vms| vms.try_recv().ok())
        {
            if let Err(error) = contact.and_then(|contact| Ok(self.admit(contact)?)) {
                self.leave_out(&vm, &error);
            }
        }
        self.recorder.round();
        if self.switches_read.elapsed() > BETWEEN_SWITCH_READS {
            self.read_switches();
        }
        !self.recorder.has_failed() && (self.recorder.has_vms() || self.newcomers.is_some())
    }

    fn admit(&mut self, contact: Contact) -> Result<(), Error> {
        match contact {
            Contact::Here(target, files, switches) => {
                let vm = self.recorder.attach_with_files(target, files)?;
                if let Some(mut watch) = switches {
                    match (watch.read(), watch.lack()) {
                        (Some(origin), _) => self.switches.push((vm, watch, origin)),
                        (None, Some(note)) => self.recorder.note(note),
                        (None, None) => {}
                    }
                }
                Ok(())
            }
            Contact::InLab(recording) => self.recorder.merge(recording),
        }
    }

    fn leave_out(&self, vm: &Vm, error: &anyhow::Error) {
        self.recorder
            .note(format!("{} is not recorded: {error:#}", vm.name()));
    }
}

fn greet(vm: &Vm, Wishes { sampling, off_cpu }: &Wishes) -> anyhow::Result<Contact> {
    let answer = match off_cpu {
        true => vms::call(vm, &ExtraRequest::FeedWithWaits)?,
        false => vms::call(vm, &Request::Feed)?,
    };
    match answer {
        (Response::Feed { folders, kernel }, feed, vmm) => Ok(Contact::Here(
            Target {
                name: vm.name().to_string(),
                folders: folders.into_iter().map(Into::into).collect(),
                kernel: kernel.into(),
                vmm,
                feed,
            },
            // A VM of the first release has no such thing.
            vms::call(vm, &ExtraRequest::Files)
                .ok()
                .map(|(_, files, _)| files),
            SwitchWatch::open(vm),
        )),
        (Response::Elsewhere, ..) => Ok(Contact::InLab(match off_cpu {
            true => vms::call(vm, &ExtraRequest::RecordWithWaits(sampling.clone()))?.1,
            false => vms::call(vm, &Request::Record(sampling.clone()))?.1,
        })),
        _ => bail!("its answer makes no sense; use the tallyvm that started it"),
    }
}
