//! Counts several VMs and their host, interval by interval.

use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::Context;
use tallyvm_machine::control::Vm;
use vpmu_capture::{Event, EventCounter, EventCounts};

use super::interval::Interval;
use super::watch::{self, Contact, Watch};
use crate::vms::{self, Greeted};

/// A VM's vCPU times go with it, so they are read this often even in a long interval.
const BETWEEN_READS: Duration = Duration::from_secs(1);

pub(crate) struct Session {
    events: Vec<Event>,
    watches: Vec<Watch>,
    newcomers: Option<Receiver<Greeted<Contact>>>,
    /// With its totals when the interval began.
    host: Option<(EventCounter, Vec<EventCounts>)>,
    began: Instant,
    last_read: Instant,
    notes: Vec<String>,
}

impl Session {
    pub(crate) fn of_named(vms: Vec<Vm>, events: &[Event]) -> anyhow::Result<Self> {
        let mut session = Self::new(events);
        for vm in vms.into_iter().map(Arc::new) {
            (watch::greet(&vm, events, false))
                .and_then(|contact| session.admit(vm.clone(), contact))
                .with_context(|| format!("cannot count {}", vm.name()))?;
        }
        session.take()?;
        Ok(session)
    }

    pub(crate) fn of_all(events: &[Event], with_host: bool) -> anyhow::Result<Self> {
        let mut session = Self::new(events);
        let of_labs = with_host && vms::labs_are_the_hosts();
        if with_host && !of_labs {
            session.host = Some((EventCounter::of_host(events)?, Vec::new()));
        }
        let events = events.to_vec();
        let greeted = vms::greet_all(move |vm| watch::greet(vm, &events, of_labs))?;
        for (vm, contact) in greeted.try_iter() {
            match contact {
                Ok(contact) => session.admit(vm, contact)?,
                Err(error) => session.leave_out(&vm, &error),
            }
        }
        session.newcomers = Some(greeted);
        session.take()?;
        Ok(session)
    }

    fn new(events: &[Event]) -> Self {
        Self {
            events: events.into(),
            watches: Vec::new(),
            newcomers: None,
            host: None,
            began: Instant::now(),
            last_read: Instant::now(),
            notes: Vec::new(),
        }
    }

    fn admit(&mut self, vm: Arc<Vm>, contact: Contact) -> anyhow::Result<()> {
        let mut watch = Watch::open(vm, contact, &self.events)?;
        watch.read()?;
        watch.earlier = watch.totals.clone();
        self.notes.extend(watch.totals.lack_of_switches.clone());
        self.watches.push(watch);
        Ok(())
    }

    fn leave_out(&mut self, vm: &Vm, error: &anyhow::Error) {
        self.notes
            .push(format!("{} is not counted: {error:#}", vm.name()));
    }

    /// What went wrong with single VMs since the last call.
    pub(crate) fn take_notes(&mut self) -> Vec<String> {
        std::mem::take(&mut self.notes)
    }

    /// Whether there is more to count.
    pub(crate) fn is_busy(&self) -> bool {
        self.newcomers.is_some() || self.watches.iter().any(|watch| watch.vm.is_alive())
    }

    /// Must be called some fifty times a second.
    pub(crate) fn poll(&mut self) -> anyhow::Result<()> {
        while let Some((vm, contact)) = self.newcomers.as_ref().and_then(|vms| vms.try_recv().ok())
        {
            if let Err(error) = contact.and_then(|contact| self.admit(vm.clone(), contact)) {
                self.leave_out(&vm, &error);
            }
        }
        self.watches.iter_mut().for_each(Watch::poll);
        self.host.iter_mut().for_each(|(meter, _)| meter.poll());
        if self.last_read.elapsed() > BETWEEN_READS {
            self.read()?;
        }
        Ok(())
    }

    fn read(&mut self) -> anyhow::Result<()> {
        self.watches.iter_mut().try_for_each(Watch::read)?;
        self.last_read = Instant::now();
        Ok(())
    }

    /// Ends the interval, and begins the next.
    pub(crate) fn take(&mut self) -> anyhow::Result<Interval> {
        self.read()?;
        let began = std::mem::replace(&mut self.began, Instant::now());
        let mut interval = Interval::new(self.began - began);
        if let Some((meter, earlier)) = &mut self.host {
            let totals = meter.read()?;
            interval.add_host(&totals, earlier);
            *earlier = totals;
        }
        for watch in &mut self.watches {
            let (totals, earlier) = (&watch.totals, &watch.earlier);
            if earlier.lack_of_switches.is_none() {
                self.notes.extend(totals.lack_of_switches.clone());
            }
            interval.add_host(&totals.host, &earlier.host);
            let is_part_of_host = !totals.host.is_empty() || !watch.is_in_a_lab();
            interval.add_vm(watch.vm.name(), totals, earlier, is_part_of_host);
            watch.earlier = totals.clone();
        }
        self.watches.retain(|watch| watch.vm.is_alive());
        Ok(interval)
    }
}
