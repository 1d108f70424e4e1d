//! Counts a VM's events by state, and its vCPUs' exits by reason.

mod state_counter;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use vpmu_perf::Scope;

pub use state_counter::Count;
use state_counter::StateCounter;

use crate::exits::{ExitTrace, Tracepoint};
use crate::threads::{self, Thread};
use crate::{Error, Event};

/// One event's running totals.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct EventCounts {
    /// The event's name.
    pub event: String,
    /// In a guest's user mode, in its kernel, and outside guests.
    pub counts: [Count; 3],
}

type Exits = BTreeMap<Arc<str>, u64>;

/// Counts for one VM or for the whole host, from when it is opened.
pub struct EventCounter {
    events: Vec<Event>,
    vmm: Option<Pid>,
    /// One gauge for each event.
    threads: HashMap<Pid, Vec<StateCounter>>,
    cpus: Vec<Vec<StateCounter>>,
    /// What the threads that have ended had counted.
    retired: Vec<[Count; 3]>,
    exits: BTreeMap<u16, (ExitTrace, Exits)>,
}

impl EventCounter {
    /// Counts for the VM of this VMM. No events means the host's best.
    pub fn of_vm(vmm: Pid, events: &[Event]) -> Result<Self, Error> {
        let mut meter = Self::new(Some(vmm), events)?;
        let threads = threads::of_vm(vmm);
        if let Some(tracepoint) = Tracepoint::find() {
            let trace = |thread: &Thread| {
                let vcpu = thread.vcpu?;
                Some((
                    vcpu,
                    (ExitTrace::open(&tracepoint, thread.tid)?, Exits::new()),
                ))
            };
            meter.exits = threads.iter().filter_map(trace).collect();
        }
        meter.follow(&threads)?;
        Ok(meter)
    }

    /// Counts all that the host does outside guests, its hypervisors' work included.
    pub fn of_host(events: &[Event]) -> Result<Self, Error> {
        let mut meter = Self::new(None, events)?;
        for cpu in threads::cpus() {
            match meter.gauges(Scope::Cpu(cpu), false) {
                Err(Error::Gone) => {}
                gauges => meter.cpus.push(gauges?),
            }
        }
        Ok(meter)
    }

    fn new(vmm: Option<Pid>, events: &[Event]) -> Result<Self, Error> {
        let events = match events {
            [] => Event::defaults()?,
            events => events.to_vec(),
        };
        Ok(Self {
            retired: vec![Default::default(); events.len()],
            threads: HashMap::new(),
            cpus: Vec::new(),
            exits: BTreeMap::new(),
            events,
            vmm,
        })
    }

    fn gauges(&self, scope: Scope, runs_a_guest: bool) -> Result<Vec<StateCounter>, Error> {
        let open = |&event| StateCounter::open(event, scope, runs_a_guest);
        self.events.iter().map(open).collect()
    }

    fn follow(&mut self, threads: &[Thread]) -> Result<(), Error> {
        let has_ended = |tid: &Pid, _: &mut _| threads.iter().all(|thread| thread.tid != *tid);
        for (_, gauges) in self.threads.extract_if(has_ended) {
            add(&gauges, &mut self.retired);
        }
        for thread in threads {
            if !self.threads.contains_key(&thread.tid) {
                match self.gauges(Scope::Thread(thread.tid), thread.vcpu.is_some()) {
                    Err(Error::Gone) => {}
                    gauges => drop(self.threads.insert(thread.tid, gauges?)),
                }
            }
        }
        Ok(())
    }

    /// Empties the kernel's buffers. Call it about a hundred times a second.
    pub fn poll(&mut self) {
        let gauges = self.threads.values_mut().chain(&mut self.cpus);
        gauges.flatten().for_each(StateCounter::poll);
        for (trace, exits) in self.exits.values_mut() {
            trace.drain(|_, reason, count| *exits.entry(reason).or_default() += count);
        }
    }

    /// The totals so far. Threads that have started since the last call count from now.
    pub fn read(&mut self) -> Result<Vec<EventCounts>, Error> {
        self.poll();
        if let Some(vmm) = self.vmm {
            self.follow(&threads::of_vm(vmm))?;
        }
        let mut totals = self.retired.clone();
        for gauges in self.threads.values().chain(&self.cpus) {
            add(gauges, &mut totals);
        }
        let named = |(event, counts): (&Event, _)| EventCounts {
            event: event.to_string(),
            counts,
        };
        Ok(self.events.iter().zip(totals).map(named).collect())
    }

    /// Stops tracing exits, which adds to the cost of each.
    pub fn ignore_exits(&mut self) {
        self.exits.clear();
    }

    /// A vCPU's exits so far, by reason. `None` if this user may not trace KVM.
    pub fn exits(&self, vcpu: u16) -> Option<BTreeMap<String, u64>> {
        let (_, exits) = self.exits.get(&vcpu)?;
        Some(
            exits
                .iter()
                .map(|(reason, count)| (reason.to_string(), *count))
                .collect(),
        )
    }
}

fn add(gauges: &[StateCounter], totals: &mut [[Count; 3]]) {
    for (gauge, totals) in gauges.iter().zip(totals) {
        gauge.add_to(totals);
    }
}
