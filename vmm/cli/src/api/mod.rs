//! The HTTP API's connections and their limits. `docs/openapi.json` describes what is asked on them.

mod metrics;
mod routes;

use std::convert::Infallible;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::{Body, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use nix::unistd::geteuid;
use tallyvm_machine::control::Name;
use tokio::net::UnixStream;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

const MOST_CLIENTS: usize = 16;
const LARGEST_HEAD: usize = 8 << 10;
const LARGEST_BODY: usize = 8 << 10;
/// For a request's head, and again for its body.
const TIMEOUT: Duration = Duration::from_secs(5);
/// For the answers that are under way when the VM ends, such as that to `stop`.
const LAST_ANSWERS: Duration = Duration::from_secs(2);

pub(crate) struct Server {
    seats: Arc<Semaphore>,
}

impl Server {
    /// Serves on a thread of its own, for as long as the process lives.
    pub(crate) fn start(listener: UnixListener, vm: Name) -> std::io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        listener.set_nonblocking(true)?;
        let listener = runtime.block_on(async { tokio::net::UnixListener::from_std(listener) })?;
        let seats = Arc::new(Semaphore::new(MOST_CLIENTS));
        let serve = accept_clients(listener, vm, seats.clone());
        thread::Builder::new().spawn(move || runtime.block_on(serve))?;
        Ok(Self { seats })
    }

    pub(crate) fn finish(self) {
        let since = Instant::now();
        while self.seats.available_permits() < MOST_CLIENTS && since.elapsed() < LAST_ANSWERS {
            thread::sleep(Duration::from_millis(10));
        }
    }
}

async fn accept_clients(listener: tokio::net::UnixListener, vm: Name, seats: Arc<Semaphore>) {
    loop {
        let Ok((client, _)) = listener.accept().await else {
            // Out of descriptors or memory, which may pass.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let is_allowed = |uid| uid == 0 || uid == geteuid().as_raw();
        if client.peer_cred().is_ok_and(|peer| is_allowed(peer.uid()))
            && let Ok(seat) = seats.clone().try_acquire_owned()
        {
            let vm = vm.clone();
            tokio::spawn(async move {
                serve(client, &vm).await;
                drop(seat);
            });
        }
    }
}

async fn serve(client: UnixStream, vm: &Name) {
    let service =
        service_fn(async |request| Ok::<_, Infallible>(answer(request, vm.clone()).await));
    let mut http = http1::Builder::new();
    // One request on each connection, so that an idle client holds no seat.
    http.keep_alive(false)
        .half_close(true)
        .max_buf_size(LARGEST_HEAD);
    http.timer(TokioTimer::new()).header_read_timeout(TIMEOUT);
    // A client that has left, or speaks no HTTP, is not our concern.
    let _ = http.serve_connection(TokioIo::new(client), service).await;
}

async fn answer(request: Request<Incoming>, vm: Name) -> Response<String> {
    let (head, body) = request.into_parts();
    let too_large = || {
        let why = format!("a request's body has at most {LARGEST_BODY} bytes");
        routes::failure(StatusCode::PAYLOAD_TOO_LARGE, &why)
    };
    if body.size_hint().lower() > LARGEST_BODY as u64 {
        return too_large();
    }
    let body = match timeout(TIMEOUT, Limited::new(body, LARGEST_BODY).collect()).await {
        Ok(Ok(body)) => body.to_bytes(),
        Ok(Err(error)) if error.is::<LengthLimitError>() => return too_large(),
        Ok(Err(error)) => return routes::failure(StatusCode::BAD_REQUEST, &error.to_string()),
        Err(_) => {
            let why = format!("a request's body must come within {TIMEOUT:?}");
            return routes::failure(StatusCode::REQUEST_TIMEOUT, &why);
        }
    };
    let answer = spawn_blocking(move || routes::answer(&vm, &head.method, head.uri.path(), &body));
    let crashed = |_| routes::failure(StatusCode::INTERNAL_SERVER_ERROR, "tallyvm has a bug");
    answer.await.unwrap_or_else(crashed)
}
