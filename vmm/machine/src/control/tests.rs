//! The registry, the server and the protocol, in a scratch runtime folder.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use nix::unistd::{Uid, geteuid, getpid};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::TempDir;

use super::protocol::{MAX_BODY, VERSION, receive, send};
use super::registry::Folder;
use super::*;

const TIMEOUT: Duration = Duration::from_secs(4);

struct Obliging;

impl Service for Obliging {
    fn handle(&self, _: Request, _: Client) -> Answer {
        Response::Done.into()
    }
}

struct Runtime(TempDir);

impl Runtime {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// Longer than a socket's address can be.
    fn path(&self) -> PathBuf {
        self.0.path().join("x".repeat(120))
    }

    fn folder(&self) -> Folder {
        Folder::create(self.path()).unwrap()
    }

    fn claim(&self, name: &str) -> Result<Claim, Error> {
        self.folder().claim(Some(name.parse().unwrap()))
    }

    fn serve(&self, name: &str) -> (Server, Vm) {
        let server = Server::start(self.claim(name).unwrap(), Arc::new(Obliging)).unwrap();
        (server, self.folder().running().remove(0))
    }
}

fn message(version: u32, size: usize, body: &[u8]) -> Vec<u8> {
    [&version.to_le_bytes(), &(size as u32).to_le_bytes(), body].concat()
}

#[test]
fn a_vm_is_found_and_answers_until_it_ends() {
    let runtime = Runtime::new();
    let (server, vm) = runtime.serve(&"n".repeat(Name::MAX_LEN));
    assert_eq!(
        (vm.name(), vm.pid().unwrap()),
        (server.claim().name(), getpid())
    );
    assert!(matches!(
        vm.ask(&Request::Stop, TIMEOUT),
        Ok(Response::Done)
    ));

    server.claim().scratch_folder().unwrap();
    drop(server);
    assert!(!vm.is_alive());
    assert_eq!(runtime.path().read_dir().unwrap().count(), 0);
}

#[test]
fn of_racing_claims_to_a_name_one_wins() {
    let runtime = Runtime::new();
    let claims = thread::scope(|scope| {
        let racers = [(); 8].map(|()| scope.spawn(|| runtime.claim("a")));
        racers.map(|racer| racer.join().unwrap())
    });
    let refused = |claim: &&Result<_, _>| matches!(claim, Err(Error::NameInUse(_)));
    assert_eq!(claims.iter().filter(refused).count(), 7);
}

#[test]
fn what_a_killed_vm_left_is_not_listed_and_frees_its_name() {
    let runtime = Runtime::new();
    let folder = runtime.folder();
    for file in ["a.lock", "a.sock", "b.lock", "b.sock"] {
        fs::write(runtime.path().join(file), "").unwrap();
    }
    assert!(folder.running().is_empty());
    drop(runtime.serve("a"));
    assert_eq!(runtime.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_folder_that_others_could_tamper_with_is_refused() {
    let runtime = Runtime::new();
    let refused = |path, owner| matches!(Folder::open(path, owner), Err(Error::NotPrivate(_)));
    runtime.folder();
    assert!(refused(
        runtime.path(),
        Uid::from_raw(geteuid().as_raw() + 1)
    ));

    let link = runtime.0.path().join("link");
    symlink(runtime.path(), &link).unwrap();
    assert!(refused(link, geteuid()));

    fs::set_permissions(runtime.path(), Permissions::from_mode(0o770)).unwrap();
    assert!(refused(runtime.path(), geteuid()));
}

#[test]
fn a_link_to_another_socket_is_not_followed() {
    let runtime = Runtime::new();
    let _claim = runtime.claim("a").unwrap();
    let elsewhere = runtime.0.path().join("s");
    let _listener = UnixListener::bind(&elsewhere).unwrap();
    symlink(elsewhere, runtime.path().join("a.sock")).unwrap();
    assert!(matches!(
        runtime.folder().running()[0].pid(),
        Err(Error::Impostor)
    ));
}

#[test]
fn a_silent_client_delays_nobody() {
    let runtime = Runtime::new();
    let (_server, vm) = runtime.serve("a");
    let _silent = vm.connect().unwrap();
    assert!(vm.ask(&Request::Status, TIMEOUT).is_ok());
}

#[test]
fn a_dripping_server_times_out() {
    let (client, mut server) = UnixStream::pair().unwrap();
    thread::spawn(move || {
        server.write_all(&message(VERSION, MAX_BODY, b"")).unwrap();
        while server.write_all(b" ").is_ok() {
            thread::sleep(Duration::from_millis(5));
        }
    });
    let result = exchange(&client, &Request::Status, Duration::from_millis(100));
    assert!(matches!(result, Err(Error::Timeout)));
}

#[test]
fn unknown_requests_versions_and_sizes_are_refused() {
    let runtime = Runtime::new();
    let (_server, vm) = runtime.serve("a");
    let refused = |version, size: Option<usize>, body: &str| {
        let (mut stream, _) = vm.connect().unwrap();
        let size = size.unwrap_or(body.len());
        stream
            .write_all(&message(version, size, body.as_bytes()))
            .unwrap();
        matches!(receive(&mut stream).unwrap(), Response::Refused { .. })
    };
    assert!(!refused(VERSION, None, r#"{"request":"stop","newer":1}"#));
    assert!(refused(VERSION, None, r#"{"request":"levitate"}"#));
    assert!(refused(VERSION + 1, None, r#"{"request":"stop"}"#));
    assert!(refused(VERSION, Some(MAX_BODY + 1), ""));
}

#[test]
fn names_that_are_unsafe_anywhere_are_refused() {
    for bad in [
        "",
        "..",
        "-f",
        "a/b",
        "a b",
        "a;b",
        "é",
        "a\x1b",
        &"n".repeat(64),
    ] {
        assert!(bad.parse::<Name>().is_err(), "{bad:?}");
    }
    assert!(Name::random().to_string().parse::<Name>().is_ok());
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_message_arrives_whole_or_not_at_all(reason: String, cut: prop::sample::Index) {
        let mut wire = Vec::new();
        send(&mut wire, &Response::Refused { reason: reason.clone() }).unwrap();
        let whole = receive(&mut &wire[..]);
        let intact = matches!(whole, Ok(Response::Refused { reason: got }) if got == reason);
        prop_assert!(intact);
        prop_assert!(receive::<Response>(&mut &wire[..cut.index(wire.len())]).is_err());
    }

    #[test]
    fn noise_is_an_error(size in 0..300usize, body: Vec<u8>) {
        prop_assert!(receive::<Request>(&mut &message(VERSION, size, &body)[..]).is_err());
    }
}
