//! Answers requests on a VM's control socket.

use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::sys::socket::{Shutdown, getsockopt, shutdown, sockopt::PeerCredentials};
use nix::unistd::geteuid;

use super::protocol::{Timed, receive, send};
use super::{AnyRequest, Claim, Error, ExtraRequest, Request, Response};

/// Each client has a thread, so that a slow one delays nobody. Further ones are hung up on.
const MAX_CLIENTS: usize = 64;
/// Clients that stay must leave room for `ps` and `stop`.
const MOST_PROFILERS: usize = 8;
const MOST_TERMINALS: usize = 32;
/// How long a client may take over sending its request, and again over reading the response.
const TIMEOUT: Duration = Duration::from_secs(5);

const UNKNOWN: &str = "the VM does not know this request; use the tallyvm that started it";

/// Whatever stands behind a control socket.
pub trait Service: Send + Sync {
    /// Answers a request from the VM's owner or from root. Calls may overlap.
    fn handle(&self, request: Request, client: Client) -> Answer;

    /// The same for the further requests.
    fn handle_extra(&self, _request: ExtraRequest, _client: Client) -> Answer {
        refuse(UNKNOWN.into())
    }
}

/// The peer's credentials (SO_PEERCRED).
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Client {
    /// The user.
    pub uid: u32,
    /// The process.
    pub pid: i32,
}

type Streamer = Box<dyn FnOnce(UnixStream)>;

/// A response, and what is to be done with the connection after it.
pub struct Answer {
    response: Response,
    stream: Option<Streamer>,
}

impl Answer {
    /// The former name of [`Self::with_stream`].
    #[deprecated(note = "renamed to `with_stream`")]
    pub fn with_sequel(response: Response, stream: impl FnOnce(UnixStream) + 'static) -> Self {
        Self::with_stream(response, stream)
    }

    /// `stream` has the connection, and the client's thread, for as long as it likes.
    pub fn with_stream(response: Response, stream: impl FnOnce(UnixStream) + 'static) -> Self {
        let stream = Some(Box::new(stream) as Streamer);
        Self { response, stream }
    }
}

impl From<Response> for Answer {
    fn from(response: Response) -> Self {
        let stream = None;
        Self { response, stream }
    }
}

/// A control socket being served. Dropping it frees the VM's name.
pub struct Server {
    listener: Arc<UnixListener>,
    acceptor: Option<JoinHandle<()>>,
    claim: Claim,
}

impl Server {
    /// Listens under the claimed name, on a thread of its own.
    pub fn start(claim: Claim, service: Arc<dyn Service>) -> Result<Self, Error> {
        let listener = Arc::new(claim.listen()?);
        let acceptor = thread::Builder::new().name("control".into()).spawn({
            let listener = Arc::clone(&listener);
            move || accept_clients(&listener, &service)
        })?;
        Ok(Self {
            listener,
            acceptor: Some(acceptor),
            claim,
        })
    }

    /// The claim that it serves under.
    pub fn claim(&self) -> &Claim {
        &self.claim
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // This makes `accept` fail with EINVAL.
        if shutdown(self.listener.as_raw_fd(), Shutdown::Both).is_ok()
            && let Some(acceptor) = self.acceptor.take()
        {
            let _ = acceptor.join();
        }
    }
}

fn accept_clients(listener: &UnixListener, service: &Arc<dyn Service>) {
    let mut clients: Vec<JoinHandle<()>> = Vec::new();
    let streams = Arc::<Streams>::default();
    for stream in listener.incoming() {
        let stream = match stream {
            Ok(stream) => stream,
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => return,
            Err(_) => {
                // Out of descriptors or memory, which may pass.
                thread::sleep(Duration::from_millis(100));
                continue;
            }
        };
        clients.retain(|client| !client.is_finished());
        let Some(client) = owner_or_root(&stream).filter(|_| clients.len() < MAX_CLIENTS) else {
            continue;
        };
        let (service, streams) = (Arc::clone(service), Arc::clone(&streams));
        clients.extend(
            thread::Builder::new().spawn(move || answer(stream, client, &*service, &streams)),
        );
    }
}

/// The folder's mode keeps others out already; this holds even if the socket is moved out of it.
fn owner_or_root(stream: &UnixStream) -> Option<Client> {
    let peer = getsockopt(stream, PeerCredentials).ok()?;
    let (uid, pid) = (peer.uid(), peer.pid());
    (uid == 0 || uid == geteuid().as_raw()).then_some(Client { uid, pid })
}

/// How many clients stay.
#[derive(Default)]
struct Streams {
    profilers: AtomicUsize,
    /// Each goes with a profiler.
    files: AtomicUsize,
    terminals: AtomicUsize,
    /// These get one message, and leave.
    readers: AtomicUsize,
}

fn refuse(reason: String) -> Answer {
    Response::Refused { reason }.into()
}

fn answer(stream: UnixStream, client: Client, service: &dyn Service, streams: &Streams) {
    let request = receive(&mut Timed::new(&stream, TIMEOUT));
    let (streams, most, what) = match request {
        Ok(AnyRequest::Extra(ExtraRequest::Files)) => (&streams.files, MOST_PROFILERS, "profilers"),
        Ok(AnyRequest::Extra(ExtraRequest::Console | ExtraRequest::Exec { .. })) => {
            (&streams.terminals, MOST_TERMINALS, "commands and consoles")
        }
        Ok(AnyRequest::Extra(ExtraRequest::Condition | ExtraRequest::Totals)) => {
            (&streams.readers, MAX_CLIENTS, "clients")
        }
        _ => (&streams.profilers, MOST_PROFILERS, "profilers"),
    };
    let mut answer = match request {
        Ok(AnyRequest::Basic(request)) => service.handle(request, client),
        Ok(AnyRequest::Extra(request)) => service.handle_extra(request, client),
        Err(Error::Io(_) | Error::Timeout) => return,
        Err(_) => refuse(UNKNOWN.into()),
    };
    let one_more = |count| (count < most).then_some(count + 1);
    if answer.stream.is_some()
        && (streams.fetch_update(Ordering::SeqCst, Ordering::SeqCst, one_more)).is_err()
    {
        answer = refuse(format!("it has {most} {what} already; end one of them"));
    }
    // A client that has left is not our concern. A stream finds that out for itself.
    let _ = send(&mut Timed::new(&stream, TIMEOUT), &answer.response);
    if let Some(streamer) = answer.stream {
        streamer(stream);
        streams.fetch_sub(1, Ordering::SeqCst);
    }
}
