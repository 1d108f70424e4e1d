//! Headless Chromium with one page, driven through its DevTools protocol on a pipe.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Stdio};

use serde_json::{Value, json};
use tallyvm_tests::host;
use tempfile::TempDir;

const FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync \
    --disable-background-networking --disable-component-update --remote-debugging-pipe \
    --window-size=1400,900";

pub(crate) struct Browser {
    process: Child,
    replies: BufReader<ChildStdout>,
    session: Option<Value>,
    /// What the page has requested, and the errors and dialogs that it has caused.
    pub(crate) requests: Vec<String>,
    pub(crate) mishaps: Vec<Value>,
    _profile: TempDir,
}

impl Browser {
    pub(crate) fn start() -> Self {
        let profile = tempfile::tempdir().unwrap();
        let sandbox = if nix::unistd::geteuid().is_root() {
            "--no-sandbox"
        } else {
            ""
        };
        let folder = profile.path().display();
        let command = format!(
            "exec chromium {FLAGS} {sandbox} --user-data-dir={folder} 3<&0 4>&1 >/dev/null 2>&1"
        );
        let mut process = host::shell(&command)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut browser = Self {
            replies: BufReader::new(process.stdout.take().unwrap()),
            session: None,
            requests: Vec::new(),
            mishaps: Vec::new(),
            _profile: profile,
            process,
        };
        let target =
            browser.call("Target.createTarget", json!({ "url": "about:blank" }))["targetId"].take();
        let session = browser.call(
            "Target.attachToTarget",
            json!({ "targetId": target, "flatten": true }),
        );
        browser.session = Some(session["sessionId"].clone());
        for domain in ["Network", "Runtime", "Page", "Log"] {
            browser.call(&format!("{domain}.enable"), json!({}));
        }
        browser
    }

    fn call(&mut self, method: &str, params: Value) -> Value {
        let mut message = json!({ "id": 1, "method": method, "params": params });
        if let Some(session) = &self.session {
            message["sessionId"] = session.clone();
        }
        write!(self.process.stdin.as_mut().unwrap(), "{message}\0").unwrap();
        loop {
            let mut bytes = Vec::new();
            self.replies.read_until(0, &mut bytes).unwrap();
            bytes
                .pop()
                .expect("Chromium has ended; `make test` installs it");
            let mut reply: Value = serde_json::from_slice(&bytes).unwrap();
            assert!(reply["error"].is_null(), "{method}: {reply}");
            match reply["method"].as_str() {
                None => return reply["result"].take(),
                Some("Network.requestWillBeSent") => self
                    .requests
                    .push(reply["params"]["request"]["url"].as_str().unwrap().into()),
                Some("Runtime.exceptionThrown" | "Log.entryAdded") => self.mishaps.push(reply),
                Some("Page.javascriptDialogOpening") => panic!("{reply}"),
                Some(_) => {}
            }
        }
    }

    pub(crate) fn eval(&mut self, expression: &str) -> Value {
        let params =
            json!({ "expression": expression, "returnByValue": true, "awaitPromise": true });
        let mut result = self.call("Runtime.evaluate", params);
        assert!(
            result["exceptionDetails"].is_null(),
            "{expression}: {result}"
        );
        result["result"]["value"].take()
    }

    /// Returns once the graph is drawn, with the milliseconds that the page took for that.
    pub(crate) fn open(&mut self, page: &Path) -> f64 {
        self.call(
            "Page.navigate",
            json!({ "url": format!("file://{}", page.display()) }),
        );
        host::wait_for("the graph", || {
            self.eval("document.querySelector('.box') !== null") == true
        });
        self.eval("performance.getEntriesByName('drawn')[0].startTime")
            .as_f64()
            .unwrap()
    }

    /// Presses the mouse at one fraction of an element's width, and lets go at another.
    pub(crate) fn drag(&mut self, element: &str, from: f64, to: f64) {
        let place = self.eval(&format!("({element}).getBoundingClientRect().toJSON()"));
        let [left, top, width, height] =
            ["x", "y", "width", "height"].map(|key| place[key].as_f64().unwrap());
        for (kind, at) in [
            ("mousePressed", from),
            ("mouseMoved", to),
            ("mouseReleased", to),
        ] {
            let (x, y) = (left + at * width, top + height / 2.0);
            let event = json!({ "type": kind, "x": x, "y": y, "button": "left", "clickCount": 1 });
            self.call("Input.dispatchMouseEvent", event);
        }
    }

    pub(crate) fn click(&mut self, element: &str) {
        self.drag(element, 0.5, 0.5);
    }

    pub(crate) fn write(&mut self, text: &str) {
        self.call("Input.insertText", json!({ "text": text }));
    }
}

impl Drop for Browser {
    /// It ends when its pipe does.
    fn drop(&mut self) {
        self.process.stdin = None;
        let _ = self.process.wait();
    }
}
