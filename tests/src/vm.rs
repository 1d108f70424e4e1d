//! A `tallyvm run` in the background.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

use crate::host;

/// A running VM, in a current folder of its own. It is killed when dropped.
pub struct Vm {
    process: Child,
    stdout: BufReader<ChildStdout>,
    name: String,
    scratch: TempDir,
}

/// What a VM left behind.
#[derive(Debug)]
pub struct Ended {
    /// The exit status, unless a signal killed tallyvm itself.
    pub status: Option<i32>,
    /// What had not been read of it.
    pub stdout: String,
    /// tallyvm's messages, and the command's.
    pub stderr: String,
    /// Null if none was written.
    pub summary: Value,
}

impl Ended {
    /// Whether the summary has a loss of this kind.
    pub fn lost(&self, kind: &str) -> bool {
        has_loss(&self.summary, kind)
    }
}

fn has_loss(report: &Value, kind: &str) -> bool {
    report["losses"]
        .as_array()
        .unwrap()
        .iter()
        .any(|loss| loss["kind"] == kind)
}

impl Vm {
    /// Starts `tallyvm run` with these words, as the shell splits them.
    pub fn start(words: &str) -> Self {
        Self::start_under("", words)
    }

    /// The same, with `prefix` in front of `tallyvm`.
    pub fn start_under(prefix: &str, words: &str) -> Self {
        Self::spawn(&format!("{prefix} tallyvm run"), words)
    }

    /// The same, with any `command` that takes the options of `run`.
    pub(crate) fn spawn(command: &str, words: &str) -> Self {
        let scratch = tempfile::Builder::new().prefix("test-").tempdir().unwrap();
        let name = scratch
            .path()
            .file_name()
            .unwrap()
            .to_str()
            .unwrap()
            .to_owned();
        fs::create_dir(scratch.path().join("current")).unwrap();
        let timeout = std::env::var("TALLYVM_TEST_TIMEOUT").unwrap_or("15m".into());
        let options = format!("--name {name} --timeout {timeout} --summary ../summary");
        let mut process = host::shell(&format!("exec {command} {options} {words}"))
            .current_dir(scratch.path().join("current"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::create(scratch.path().join("stderr")).unwrap())
            .spawn()
            .unwrap();
        let stdout = BufReader::new(process.stdout.take().unwrap());
        Self {
            process,
            stdout,
            name,
            scratch,
        }
    }

    /// Starts the bare-metal test kernel.
    pub fn bare(options: &str) -> Self {
        Self::start(&format!("--kernel $WORKLOADS/bare {options}"))
    }

    /// The VM's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// tallyvm's process.
    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    /// Its current folder, which a guest that runs a command may write to.
    pub fn folder(&self) -> PathBuf {
        self.scratch.path().join("current")
    }

    /// All that it has written to stderr so far.
    pub fn stderr(&self) -> String {
        fs::read_to_string(self.scratch.path().join("stderr")).unwrap()
    }

    /// What `tallyvm ps` says of it.
    pub fn ps(&self) -> Value {
        host::ps(&self.name).expect("the VM is not listed")
    }

    /// Whether `tallyvm ps` shows a loss of this kind.
    pub fn lost(&self, kind: &str) -> bool {
        has_loss(&self.ps(), kind)
    }

    /// Writes to its stdin.
    pub fn write(&mut self, text: &str) {
        let written = self
            .process
            .stdin
            .as_mut()
            .unwrap()
            .write_all(text.as_bytes());
        assert!(written.is_ok(), "the VM has ended:\n{}", self.stderr());
    }

    /// Reads its stdout up to a line that starts with `marker`. Gives what came before, and
    /// the rest of that line.
    pub fn read_to(&mut self, marker: &str) -> (String, String) {
        let mut before = String::new();
        loop {
            let mut line = String::new();
            self.stdout.read_line(&mut line).unwrap();
            assert!(
                !line.is_empty(),
                "the VM has ended:\n{before}\n{}",
                self.stderr()
            );
            match line.strip_prefix(marker) {
                Some(rest) => return (before, rest.trim().into()),
                None => before += &line,
            }
        }
    }

    /// Sends tallyvm a signal.
    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    /// Closes its stdin, and waits for its end.
    pub fn finish(&mut self) -> Ended {
        self.process.stdin = None;
        let mut stdout = String::new();
        self.stdout.read_to_string(&mut stdout).unwrap();
        let status = self.process.wait().unwrap().code();
        let summary = read_json(&self.scratch.path().join("summary"));
        Ended {
            status,
            stdout,
            stderr: self.stderr(),
            summary,
        }
    }

    /// Signals it, and asserts that neither a process nor a line in `ps` is left.
    pub fn assert_vanishes_on(&mut self, signal: Signal) -> Ended {
        let children = host::children(self.pid());
        assert!(!children.is_empty());
        self.signal(signal);
        let ended = self.finish();
        assert_eq!(host::ps(&self.name), None);
        host::wait_for("its children to end", || {
            !children.iter().copied().any(host::is_running)
        });
        ended
    }
}

fn read_json(path: &Path) -> Value {
    let text = fs::read_to_string(path).unwrap_or_default();
    serde_json::from_str(&text).unwrap_or_default()
}

impl Drop for Vm {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
