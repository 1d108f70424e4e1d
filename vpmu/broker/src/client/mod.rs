//! One connection: reads its requests, and sends its replies and new terms.

mod admin;
mod tenancy;

use std::io::{self, IoSlice, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::rc::Rc;
use std::time::{Duration, Instant};

use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::UnixStream;
use tokio::net::unix::{ReadHalf, UCred, WriteHalf};
use tokio::task::{spawn_blocking, yield_now};
use tokio::time::{sleep_until, timeout};
use vpmu_lease::protocol::{self, ExtraRequest, MAX_REQUEST, Malformed, Reply, Request};

use crate::broker::Broker;
use crate::caller::Caller;
use tenancy::Tenancy;

/// For the rest of a message, for room for a reply, and for a request from a client with no lease.
const TIMEOUT: Duration = Duration::from_secs(5);
/// A client gets a thousand requests a second, after a burst of as many as a large VM starts with.
const REQUEST_COST: Duration = Duration::from_millis(1);
const BURST: Duration = Duration::from_secs(10);

/// A reply, and a descriptor to go with it. The error is the reason for a refusal.
type Outcome = Result<Option<(Reply, Option<OwnedFd>)>, String>;

enum AnyRequest {
    Basic(Request),
    UsageByVm,
}

fn parse(body: &[u8]) -> Result<AnyRequest, Malformed> {
    let basic = serde_json::from_slice(body).map(AnyRequest::Basic);
    basic.or_else(|error| match serde_json::from_slice(body) {
        Ok(ExtraRequest::UsageByVm) => Ok(AnyRequest::UsageByVm),
        _ => Err(error.into()),
    })
}

fn reply(reply: Reply) -> Outcome {
    Ok(Some((reply, None)))
}

pub(crate) fn turn_away(stream: UnixStream) {
    let reason = "the broker has too many connections from this user; end some VMs".into();
    if let Ok(mut stream) = stream.into_std() {
        let _ = stream.write(&protocol::encode(&Reply::Refused { reason }));
    }
}

pub(crate) async fn serve(
    broker: &Broker,
    id: u64,
    mut stream: UnixStream,
    peer: UCred,
) -> Option<()> {
    let look_up = move || Caller::look_up(peer.uid(), peer.gid(), peer.pid().unwrap_or(0));
    let caller = Rc::new(spawn_blocking(look_up).await.ok()?);
    let (mut reader, mut writer) = stream.split();
    let mut tenancy: Option<Tenancy> = None;
    let mut rate = vpmu_core::RateLimiter::new(BURST);
    loop {
        // Waiting for the first byte is all that can be given up without harm.
        let first = match &tenancy {
            None => timeout(TIMEOUT, reader.read_u8()).await.ok()?.ok()?,
            Some(tenancy) => tokio::select! {
                byte = reader.read_u8() => byte.ok()?,
                terms = tenancy.news() => {
                    send(&mut writer, &Reply::Terms(terms?), None).await?;
                    continue;
                }
            },
        };
        let (request, is_framed) = match timeout(TIMEOUT, receive(&mut reader, first))
            .await
            .ok()?
            .ok()?
        {
            Ok(body) => (parse(&body), true),
            Err(malformed) => (Err(malformed), false),
        };
        let outcome = match request {
            Ok(AnyRequest::UsageByVm) => {
                send(&mut writer, &admin::usage_by_vm(broker, &caller), None).await?;
                Ok(None)
            }
            // Its future is large, and most connections are idle.
            Ok(AnyRequest::Basic(request)) => {
                Box::pin(handle(broker, id, &caller, &mut tenancy, request)).await
            }
            Err(malformed) => Err(format!(
                "the request is bad: {:.300}",
                malformed.to_string()
            )),
        };
        if let Some((reply, fd)) =
            outcome.unwrap_or_else(|reason| Some((Reply::Refused { reason }, None)))
        {
            send(&mut writer, &reply, fd).await?;
        }
        is_framed.then_some(())?;

        rate.charge(Instant::now(), REQUEST_COST);
        match rate.blocked_until(Instant::now()) {
            Some(due) => sleep_until(due.into()).await,
            None => yield_now().await,
        }
    }
}

async fn handle<'a>(
    broker: &'a Broker,
    id: u64,
    caller: &Rc<Caller>,
    tenancy: &mut Option<Tenancy<'a>>,
    request: Request,
) -> Outcome {
    match (request, tenancy) {
        (Request::List, _) => reply(admin::list(broker, caller)),
        (Request::Usage, _) => reply(admin::usage(broker, caller).await?),
        (Request::Set { tenant, values }, _) => {
            reply(admin::set(broker, caller, &tenant, &values).await?)
        }
        (Request::Join(applicant), slot @ None) => slot
            .insert(Tenancy::join(broker, id, caller, applicant)?)
            .granted(),
        (Request::Join(_), Some(_)) => Err("this connection has a lease already".into()),
        (_, None) => Err("this connection has no lease".into()),
        (Request::Take(ask), Some(tenancy)) => tenancy.take(ask).await,
        (Request::Report { stamp, usage }, Some(tenancy)) => tenancy.report(stamp, usage),
        (Request::Notice(notice), Some(tenancy)) => tenancy.notice(&notice),
        (Request::Probe, Some(tenancy)) => tenancy.probe().await,
        (Request::Open { thread, event }, Some(tenancy)) => tenancy.open(thread, &event).await,
    }
}

async fn receive(reader: &mut ReadHalf<'_>, first: u8) -> io::Result<Result<Vec<u8>, Malformed>> {
    let mut header = [[first, 0, 0, 0], [0; 4]];
    reader
        .read_exact(&mut header.as_flattened_mut()[1..])
        .await?;
    let mut body = match protocol::body_size(header, MAX_REQUEST) {
        Ok(size) => vec![0; size],
        Err(malformed) => return Ok(Err(malformed)),
    };
    reader.read_exact(&mut body).await?;
    Ok(Ok(body))
}

async fn send(
    writer: &mut WriteHalf<'_>,
    reply: &impl serde::Serialize,
    fd: Option<OwnedFd>,
) -> Option<()> {
    let bytes = protocol::encode(reply);
    let write = async {
        let mut sent = 0;
        if let Some(fd) = &fd {
            let (stream, fds) = (writer.as_ref(), [fd.as_raw_fd()]);
            let send = || {
                let (data, rights) = ([IoSlice::new(&bytes)], [ControlMessage::ScmRights(&fds)]);
                Ok(sendmsg::<()>(
                    stream.as_raw_fd(),
                    &data,
                    &rights,
                    MsgFlags::MSG_NOSIGNAL,
                    None,
                )?)
            };
            sent = stream.async_io(Interest::WRITABLE, send).await?;
        }
        writer.write_all(&bytes[sent..]).await
    };
    timeout(TIMEOUT, write).await.ok()?.ok()
}
