//! A VM's side of the profiler: answers its requests, and starts the recording for `--record`.

use std::collections::VecDeque;
use std::fs::File;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, bail};
use tallyvm_images::session::splice;
use tallyvm_machine::Handle;
use tallyvm_machine::control::{Answer, Client, Request, Response};
use vpmu_lease::protocol::NoticeKind;

use super::Args;
use super::supervisor::Observed;
use crate::profiler::{Profiler, Recording};
use crate::record::Destination;
use crate::{snapshot, switches, trace};

/// A machine on this host, as a profiler sees it.
pub(super) struct Profiled {
    pub(super) profiler: Arc<Profiler>,
    pub(super) machine: Handle,
    pub(super) folders: Vec<String>,
    pub(super) kernel: String,
    pub(super) is_bare_metal: bool,
    /// The latest clients to have counted it. Each asks again and again.
    pub(super) counters: Mutex<VecDeque<Client>>,
}

impl Profiled {
    pub(super) fn observe(&self) -> Observed {
        Observed {
            started: true,
            vpmu: self.machine.vpmu(),
            lease: self.machine.lease(),
        }
    }

    pub(super) fn answer(&self, request: Request, client: Client) -> anyhow::Result<Answer> {
        const REMEMBERED: usize = 16;
        let by = format!("by user {}, process {}", client.uid, client.pid);
        let audit = |kind, what: &str| self.machine.audit(kind, format!("{what} {by}"));
        match request {
            Request::Feed => audit(NoticeKind::Profiled, "sampled"),
            Request::Trace { .. } if self.machine.may_trace().is_ok() => {
                audit(NoticeKind::Traced, "traced")
            }
            Request::Trace { .. } => audit(NoticeKind::Denied, "introspect forbids a trace"),
            Request::Snapshot { .. } if self.machine.may_snapshot().is_ok() => {
                audit(NoticeKind::Profiled, "saved in a snapshot")
            }
            Request::Vcpus => {
                let mut counters = self.counters.lock().unwrap_or_else(PoisonError::into_inner);
                if !counters.contains(&client) {
                    counters.truncate(REMEMBERED);
                    counters.push_front(client);
                    audit(NoticeKind::Profiled, "counted");
                }
            }
            // These come with one of those.
            _ => {}
        }
        self.serve(request)
    }

    fn serve(&self, request: Request) -> anyhow::Result<Answer> {
        let relay =
            |ours| Answer::with_stream(Response::Done, move |client| splice(&client, &ours));
        Ok(match request {
            Request::Vcpus => {
                let vcpus = self.machine.vcpu_stats()?;
                Response::Vcpus { vcpus }.into()
            }
            Request::Switches => switches::serve(&self.machine)?,
            Request::Feed => {
                let feed = self.machine.feed()?;
                let (folders, kernel) = (self.folders.clone(), self.kernel.clone());
                Answer::with_stream(Response::Feed { folders, kernel }, move |client| {
                    feed.serve(&client)
                })
            }
            Request::Record(sampling) => relay(self.profiler.record(sampling)?),
            Request::Count { events, host } => relay(self.profiler.count(events, host)?),
            Request::Trace {
                pid,
                branches,
                duration,
            } => {
                let folders = self.folders.iter().map(Into::into).collect();
                let namer = self.profiler.namer(
                    folders,
                    self.is_bare_metal.then(|| PathBuf::from(&self.kernel)),
                )?;
                trace::serve(&self.machine, namer, pid, branches, duration)?
            }
            Request::Snapshot { copies_disks } => {
                snapshot::serve(self.machine.clone(), copies_disks)?
            }
            Request::Status | Request::Stop => bail!("that is not a profiler's request"),
        })
    }
}

/// The recording that `--record` asks for.
pub(super) struct OwnRecording {
    pub(super) destination: Destination,
    pub(super) file: File,
}

impl OwnRecording {
    pub(super) fn create(args: &Args) -> anyhow::Result<Option<Self>> {
        let (destination, file) = match (&args.record, &args.record_through) {
            (Some(path), None) => Destination::create(path, "--record")?,
            (Some(path), Some(through)) => (
                Destination::named(path),
                File::options().append(true).open(through)?,
            ),
            (None, _) => return Ok(None),
        };
        Ok(Some(Self { destination, file }))
    }

    pub(super) fn start(mut self, profiler: &Profiler) -> anyhow::Result<Recording> {
        let recording = profiler.record_to_file(&self.file, self.destination.path().into());
        let recording = recording.context("cannot record")?;
        self.destination.keep();
        Ok(recording)
    }
}
