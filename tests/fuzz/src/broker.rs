//! A real broker, and a client that sends each line of the input as a message.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::sync::LazyLock;
use std::time::Duration;
use std::{fs, thread};

use tempfile::TempDir;
use vpmu_lease::protocol::{self, Request};

const POLICY: &str = "[host]\nsamples_per_second = 900\n[tenants.a]\nusers = ['ME']\nfleet_counters = 9\ncounter_hours_per_day = 1";

static BROKER: LazyLock<TempDir> = LazyLock::new(|| {
    let folder = crate::files::scratch();
    let config = vpmu_broker::Config {
        policy: folder.path().join("policy"),
        socket: folder.path().join("socket"),
        state: folder.path().into(),
        etcd: None,
        metrics: None,
    };
    let me = folder.path().metadata().unwrap().uid();
    fs::write(&config.policy, POLICY.replace("ME", &me.to_string())).unwrap();
    let socket = config.socket.clone();
    let broker = thread::spawn(|| vpmu_broker::run(config).unwrap());
    while UnixStream::connect(&socket).is_err() {
        assert!(!broker.is_finished());
        thread::sleep(Duration::from_millis(5));
    }
    folder
});

pub(crate) fn conversations() -> Vec<Vec<u8>> {
    let vm = r#"{"request":"join","tenant":"a","vm":"b","vcpus":2}
{"request":"take","wanted":4,"least":1,"needs_bts":true,"resumed":3,"stamp":{"secs":1,"nanos":2}}
{"request":"report","stamp":{"secs":3,"nanos":4},"usage":{"counter_microseconds":5,"samples":6,"drops":7,"denials":8}}
{"request":"notice","kind":"denied","detail":"c"}"#;
    let administrator = r#"{"request":"set","tenant":"a","values":[["counters","3"],["events","cycles,r1"],["weight",""]]}
{"request":"set","tenant":"a","values":[["counter_hours_per_day","0.5"],["samples_per_second","1"]]}
{"request":"list"}
{"request":"usage"}"#;
    vec![
        vm.into(),
        administrator.into(),
        format!("{vm}\n{administrator}").into(),
    ]
}

/// Sends `bytes`, and gives all that comes back.
fn exchange(bytes: &[u8]) -> io::Result<Vec<u8>> {
    let mut stream = UnixStream::connect(BROKER.path().join("socket"))?;
    stream.write_all(bytes)?;
    stream.shutdown(Shutdown::Write)?;
    let mut replies = Vec::new();
    stream.read_to_end(&mut replies).map(|_| replies)
}

pub(crate) fn converse(input: &[u8]) {
    // These two would reach this machine's own PMU.
    let is_harmless = |line: &&[u8]| {
        !matches!(
            serde_json::from_slice(line),
            Ok(Request::Open { .. } | Request::Probe)
        )
    };
    let frame = |body: &[u8]| {
        [
            &protocol::VERSION.to_le_bytes()[..],
            &(body.len() as u32).to_le_bytes(),
            body,
        ]
        .concat()
    };
    let lines = input.split(|&byte| byte == b'\n').filter(is_harmless);
    let _ = exchange(&Vec::from_iter(lines.take(16).flat_map(frame)));

    let reply = exchange(&protocol::encode(&Request::Usage)).unwrap();
    assert!(reply[8..].starts_with(br#"{"reply":"usage""#));
}
