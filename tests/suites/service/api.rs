//! The HTTP API, with curl as its client.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};
use std::{fs, thread};

use serde_json::{Value, json};
use tallyvm_tests::host::{self, Nobody, wait_for};
use tallyvm_tests::root::{Root, assert_exact, start_counting};
use tallyvm_tests::{Guest, Vm};
use tempfile::TempDir;

use crate::detached::Detached;

const OPENAPI: &str = include_str!("../../../docs/openapi.json");

/// Keeps each answer with the schema that the OpenAPI file gives it.
struct Client {
    folder: TempDir,
    answers: Vec<(Value, Value)>,
}

impl Client {
    fn new() -> Self {
        Self {
            folder: tempfile::tempdir().unwrap(),
            answers: Vec::new(),
        }
    }

    fn socket(&self) -> PathBuf {
        self.folder.path().join("api")
    }

    fn option(&self) -> String {
        format!("--api {}", self.socket().display())
    }

    fn curl(&self, path: &str) -> String {
        format!(
            "curl -s --unix-socket {} http://localhost{path}",
            self.socket().display()
        )
    }

    /// `request` is a method, a path and curl's options.
    fn expect(&mut self, status: u16, request: &str) -> Value {
        let (method, rest) = request.split_once(' ').unwrap();
        let text = host::sh(&format!(
            "{} -X {method} -w %{{http_code}}",
            self.curl(rest)
        ));
        let (body, code) = text.split_at(text.len() - 3);
        assert_eq!(code, status.to_string(), "{request}\n{body}");

        let file: Value = serde_json::from_str(OPENAPI).unwrap();
        let responses =
            &file["paths"][rest.split(' ').next().unwrap()][method.to_lowercase()]["responses"];
        let described = match (status, &responses[code]) {
            (..400, described) => Some(described).filter(|it| it.is_object()).expect(request),
            _ => &file["components"]["responses"]["Error"],
        };
        let schema = &described["content"]["application/json"]["schema"];
        assert_eq!(body.is_empty(), schema.is_null(), "{request}");
        let body: Value = serde_json::from_str(body).unwrap_or_default();
        if !schema.is_null() {
            self.answers.push((body.clone(), schema.clone()));
        }
        body
    }

    /// A metric's value, by the start of its line.
    fn metric(&self, start: &str) -> f64 {
        let metrics = host::sh(&self.curl("/metrics"));
        let line = metrics.lines().find(|line| line.starts_with(start));
        line.expect(&metrics)
            .rsplit(' ')
            .next()
            .unwrap()
            .parse()
            .unwrap()
    }

    fn assert_metrics_are_valid(&self) {
        let check = format!(
            "{} | {} check metrics",
            self.curl("/metrics"),
            host::tool("promtool")
        );
        assert_eq!(host::sh(&check), "");
    }

    /// All at once, since Python is slow to start in a lab.
    fn assert_answers_are_valid(self) {
        let (answers, schemas): (Vec<_>, Vec<_>) = self.answers.into_iter().unzip();
        let mut components = serde_json::from_str::<Value>(OPENAPI).unwrap()["components"].take();
        // So that no field goes undescribed.
        for schema in components["schemas"].as_object_mut().unwrap().values_mut() {
            schema["additionalProperties"] = false.into();
        }
        let schema = json!({ "components": components, "prefixItems": schemas });
        for (name, value) in [("schema", schema), ("answers", answers.into())] {
            fs::write(self.folder.path().join(name), value.to_string()).unwrap();
        }
        host::sh(&format!(
            "cd {}; /usr/bin/jsonschema -V Draft202012Validator -i answers schema",
            self.folder.path().display()
        ));
    }
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs()
}

pub(crate) fn curl_drives_a_vm() {
    const RUN_TIME: &str = "tallyvm_vcpu_running_seconds_total";
    let (root, mut api) = (Root::new(), Client::new());
    let mut guest = root.boot(&format!("--vpmu --cpus 1 --net user {}", api.option()));
    let typed = format!(
        "printf 'touch /tmp/typed\\n\\35' | tallyvm console {}",
        guest.name()
    );
    host::sh(&typed);
    guest.sh("until [ -e /tmp/typed ]; do sleep 1; done; sync");
    start_counting(&mut guest);
    assert_eq!(api.expect(200, "GET /v1/vm")["state"], "running");

    api.expect(204, "POST /v1/pause");
    assert_eq!(api.expect(200, "GET /v1/vm")["state"], "paused");
    let exits = api.metric("tallyvm_vcpu_exits_total{reason=\"interrupt\"");
    api.assert_metrics_are_valid();
    for used in [
        RUN_TIME,
        "tallyvm_pmu_run_seconds_total",
        "tallyvm_disk_bytes_total{direction=\"write\"",
    ] {
        assert!(api.metric(used) > 0.0, "{used}");
    }
    assert_eq!(
        api.metric("tallyvm_vcpu_exits_total{reason=\"interrupt\""),
        exits
    );
    api.expect(204, "POST /v1/resume");
    api.expect(204, "POST /v1/pause");

    let saved = root.file("saved");
    let snapshot = format!("POST /v1/snapshot -d '{}'", json!({ "path": saved }));
    api.expect(204, &snapshot);
    assert!(
        api.expect(409, &snapshot)["error"]
            .as_str()
            .unwrap()
            .contains("not empty")
    );
    api.expect(204, "POST /v1/resume");
    assert_exact(&mut guest);
    assert_eq!(api.expect(200, "GET /v1/losses")["losses"], json!([]));
    api.expect(200, "GET /openapi.json");
    api.expect(202, r#"POST /v1/stop -d '{"now": true}'"#);
    assert_eq!(guest.finish().status, Some(143));
    assert!(!api.socket().exists());
    api.assert_answers_are_valid();

    // Longer than the guest's clock may be wrong by.
    thread::sleep(Duration::from_secs(4));
    let saved = saved.display();
    let mut guest = Guest::restored(Vm::start(&format!(
        "--restore {saved} --disk {saved}/disk0.img,ephemeral"
    )));
    assert_exact(&mut guest);
    let (before, time, after) = (now(), guest.sh("date +%s").parse().unwrap(), now());
    assert!(
        (before - 2..=after + 2).contains(&time),
        "{before} {time} {after}"
    );
    guest.sh("! dmesg | grep -i -e lockup -e stall -e unstable");
}

pub(crate) fn bad_clients_get_nowhere() {
    let mut api = Client::new();
    let bare = "--kernel $WORKLOADS/bare --cpus 1 --append spin";
    let vm = Detached::start(&format!("tallyvm run -d {bare} {}", api.option()));
    host::assert_refused(&format!("tallyvm run {bare} {}", api.option()), &["in use"]);
    let socket = api.socket();
    let begin = |text: &str| {
        let mut stream = UnixStream::connect(&socket).unwrap();
        stream.write_all(text.as_bytes()).unwrap();
        move || {
            let mut answer = String::new();
            let _ = stream.read_to_string(&mut answer);
            answer
        }
    };
    let stop = "POST /v1/stop HTTP/1.1\r\nHost: a\r\n";
    let mut slow_head = begin(stop);
    let mut slow_body = begin(&format!("{stop}Content-Length: 9\r\n\r\n{{"));
    let mut large_head = begin(&format!("{stop}A: {}\r\n\r\n", "a".repeat(20_000)));
    assert!(large_head().starts_with("HTTP/1.1 431"));

    let large = format!("-d '{}'", " ".repeat(9000));
    api.expect(413, &format!("POST /v1/stop {large}"));
    api.expect(
        413,
        &format!("POST /v1/stop {large} -H 'Transfer-Encoding: chunked'"),
    );
    api.expect(400, r#"POST /v1/stop -d '{"nwo": true}'"#);
    api.expect(400, r#"POST /v1/snapshot -d '{"path": "relative"}'"#);
    api.expect(405, "GET /v1/stop");
    api.expect(404, "GET /v2/vm");
    assert!(slow_body().starts_with("HTTP/1.1 408") && !slow_head().contains(" 202 "));

    // Not even if the socket's mode lets that user in.
    host::sh(&format!("chmod -R a+rwx {}", api.folder.path().display()));
    let (status, said) = host::try_sh(&Nobody::new().run(&api.curl("/v1/stop -X POST")));
    assert!(status != 0 && said.is_empty(), "{said}");
    assert_eq!(api.expect(200, "GET /v1/vm")["name"], vm.name());
    api.assert_answers_are_valid();
}

pub(crate) fn a_past_loss_is_told_from_a_present_one() {
    let mut api = Client::new();
    let mut guest = Guest::boot(&format!("--vpmu=source=clock --cpus 1 {}", api.option()));
    let is_present = |guest: &Guest| guest.ps()["losses"][0]["present"].as_bool();
    // It is noticed once, when it is first counted.
    guest.sh(
        "perf stat -a -e r76f -- sh -c 'until [ -e /tmp/go ]; do sleep 1; done' > /dev/null 2>&1 &",
    );
    wait_for("the loss", || is_present(&guest) == Some(true));
    thread::sleep(Duration::from_secs(6));
    assert_eq!(
        api.expect(200, "GET /v1/losses")["losses"][0]["present"],
        true
    );
    api.assert_metrics_are_valid();

    guest.sh("touch /tmp/go");
    wait_for("it to pass", || is_present(&guest) == Some(false));
    assert!(host::sh("tallyvm ps").contains("past loss: unsupported"));
    assert_eq!(
        api.metric("tallyvm_pmu_loss_present{kind=\"unsupported\""),
        0.0
    );
    api.assert_answers_are_valid();
}
