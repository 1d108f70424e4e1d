//! A VM's side of the profiler: answers its requests, and records itself for `--record`.

use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;

use anyhow::{Context, bail};

use tallyvm_images::session::splice;
use tallyvm_machine::Handle;
use tallyvm_machine::control::{Answer, Client, Name, Request, Response, Sampling};
use vpmu_capture::{Error, Namer, Totals};
use vpmu_lease::protocol::NoticeKind;

use super::Args;
use super::supervisor::Observed;
use crate::process::has_hung_up;
use crate::record::{self, Destination};
use crate::{snapshot, stat, switches, trace};

/// A machine on this host, as a profiler sees it.
pub(super) struct Profiled {
    pub(super) name: Name,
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
            |ours| Answer::with_sequel(Response::Done, move |client| splice(&client, &ours));
        Ok(match request {
            Request::Vcpus => {
                let vcpus = self.machine.vcpu_stats()?;
                Response::Vcpus { vcpus }.into()
            }
            Request::Switches => switches::serve(&self.machine)?,
            Request::Feed => {
                let feed = self.machine.feed()?;
                let (folders, kernel) = (self.folders.clone(), self.kernel.clone());
                Answer::with_sequel(Response::Feed { folders, kernel }, move |client| {
                    feed.serve(&client)
                })
            }
            Request::Record(sampling) => {
                let (ours, recorders) = UnixStream::pair()?;
                let watched = recorders.try_clone()?;
                let is_time = move || has_hung_up(&watched);
                record::in_background(self.name.clone(), sampling, recorders, |_| (), is_time)?;
                relay(ours)
            }
            Request::Count { events, host } => {
                let events: Result<_, String> = events.iter().map(|event| event.parse()).collect();
                let (ours, counters) = UnixStream::pair()?;
                stat::serve(
                    self.name.clone(),
                    events.map_err(anyhow::Error::msg)?,
                    host,
                    counters,
                )?;
                relay(ours)
            }
            Request::Trace {
                pid,
                branches,
                duration,
            } => {
                let folders = self.folders.iter().map(Into::into).collect();
                let namer =
                    Namer::new(folders, self.is_bare_metal.then_some(self.kernel.as_ref()))?;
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

/// That recording, while it is made. Dropping it finishes it.
pub(super) struct Recording {
    destination: Destination,
    has_ended: Arc<AtomicBool>,
    recorder: Option<JoinHandle<Option<Result<Totals, Error>>>>,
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

    pub(super) fn start(mut self, name: &Name) -> anyhow::Result<Recording> {
        let has_ended = Arc::<AtomicBool>::default();
        let flag = has_ended.clone();
        let is_time = move || flag.load(Ordering::Relaxed);
        let recorder = record::in_background(
            name.clone(),
            Sampling::default(),
            self.file,
            record::warn,
            is_time,
        )
        .context("cannot record")?;
        self.destination.keep();
        Ok(Recording {
            destination: self.destination,
            has_ended,
            recorder: Some(recorder),
        })
    }
}

impl Drop for Recording {
    /// A recording that went wrong does not change how the VM ended.
    fn drop(&mut self) {
        self.has_ended.store(true, Ordering::Relaxed);
        if let Some(Ok(Some(outcome))) = self.recorder.take().map(JoinHandle::join) {
            self.destination.announce(outcome);
        }
    }
}
