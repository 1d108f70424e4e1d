//! A VM's side of the profiler: answers its requests, and starts the recording for `--record`.

use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, bail};
use tallyvm_images::session::splice;
use tallyvm_machine::control::{Answer, AnyRequest, Client, ExtraRequest, Request, Response};
use tallyvm_machine::{Feed, Handle};
use vpmu_lease::protocol::NoticeKind;

use super::Args;
use super::supervisor::Observed;
use crate::profiler::{Profiler, Recording};
use crate::record::{Destination, Wishes};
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

    pub(super) fn answer(&self, request: AnyRequest, client: Client) -> anyhow::Result<Answer> {
        const REMEMBERED: usize = 16;
        let by = format!("by user {}, process {}", client.uid, client.pid);
        let audit = |kind, what: &str| self.machine.audit(kind, format!("{what} {by}"));
        let request = match request {
            AnyRequest::Basic(request) => request,
            AnyRequest::Extra(request) => {
                if request == ExtraRequest::FeedWithWaits {
                    audit(NoticeKind::Profiled, "sampled, with its threads' waits,");
                }
                return self.serve_extra(request);
            }
        };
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
        Ok(match request {
            Request::Vcpus => {
                let vcpus = self.machine.vcpu_stats()?;
                Response::Vcpus { vcpus }.into()
            }
            Request::Switches => switches::serve(&self.machine)?,
            Request::Feed => self.offer(self.machine.feed()?),
            Request::Record(sampling) => relay(self.profiler.record(sampling.into())?),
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

    fn serve_extra(&self, request: ExtraRequest) -> anyhow::Result<Answer> {
        Ok(match request {
            ExtraRequest::FeedWithWaits => self.offer(self.machine.feed()?.with_waits()),
            ExtraRequest::RecordWithWaits(sampling) => relay(self.profiler.record(Wishes {
                sampling,
                off_cpu: true,
            })?),
            ExtraRequest::Files => {
                let files = self.machine.files();
                Answer::with_stream(Response::Done, move |client| files.serve(&client))
            }
            _ => bail!("that is not a profiler's request"),
        })
    }

    fn offer(&self, feed: Feed) -> Answer {
        let (folders, kernel) = (self.folders.clone(), self.kernel.clone());
        Answer::with_stream(Response::Feed { folders, kernel }, move |client| {
            feed.serve(&client)
        })
    }
}

fn relay(ours: UnixStream) -> Answer {
    Answer::with_stream(Response::Done, move |client| splice(&client, &ours))
}

/// The recording that `--record` asks for.
pub(super) struct OwnRecording {
    pub(super) destination: Destination,
    pub(super) file: File,
    wishes: Wishes,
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
        let wishes = args.sampling.wishes();
        Ok(Some(Self {
            destination,
            file,
            wishes,
        }))
    }

    pub(super) fn start(mut self, profiler: &Profiler) -> anyhow::Result<Recording> {
        let recording =
            profiler.record_to_file(&self.file, self.destination.path().into(), self.wishes);
        let recording = recording.context("cannot record")?;
        self.destination.keep();
        Ok(recording)
    }
}
