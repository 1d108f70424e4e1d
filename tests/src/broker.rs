//! A `tallyvm broker` in the background.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Child;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;
use vpmu_lease::protocol::{Applicant, Ask};
use vpmu_lease::{Connection, Error, Lease};

use crate::host;

/// A broker with a folder of its own. It is killed when dropped.
pub struct Broker {
    process: Option<Child>,
    options: String,
    /// The value of `--state`. It is the broker's own folder at first.
    pub state: PathBuf,
    folder: TempDir,
}

impl Broker {
    /// Starts one on this policy, with further options as the shell splits them. `$ME` in the
    /// policy is the user who runs the tests.
    pub fn start(policy: &str, options: &str) -> Self {
        let mut broker = Self::stopped(policy, options);
        broker.restart();
        broker
    }

    /// The same, but not started yet.
    pub fn stopped(policy: &str, options: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
        let broker = Self {
            process: None,
            options: options.into(),
            state: ".".into(),
            folder,
        };
        broker.write_policy(policy);
        broker
    }

    /// The command that runs it.
    pub fn command(&self) -> String {
        let (folder, options) = (self.folder.path().display(), &self.options);
        let state = self.state.display();
        // A write past the limit on a file's size is to fail, as on a broken disk.
        format!(
            "cd {folder}; trap '' XFSZ
            exec tallyvm broker --policy policy --socket socket --state {state} {options}"
        )
    }

    /// Returns once it serves.
    pub fn restart(&mut self) {
        self.kill();
        let log = File::create(self.file("stderr")).unwrap();
        let mut process = host::shell(&self.command()).stderr(log).spawn().unwrap();
        host::wait_for("the broker to start", || {
            assert!(process.try_wait().unwrap().is_none(), "{}", self.stderr());
            self.stderr().contains("listening on")
        });
        self.process = Some(process);
    }

    /// With SIGKILL.
    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.kill();
            process.wait().unwrap();
        }
    }

    /// Its process.
    pub fn pid(&self) -> u32 {
        self.process.as_ref().unwrap().id()
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    /// A file in its folder.
    pub fn file(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    /// What it has said since it last started.
    pub fn stderr(&self) -> String {
        fs::read_to_string(self.file("stderr")).unwrap()
    }

    fn write_policy(&self, policy: &str) {
        let me = nix::unistd::geteuid().to_string();
        fs::write(self.file("policy"), policy.replace("$ME", &me)).unwrap();
    }

    /// Has it read this policy, and gives what it says of that.
    pub fn reload(&self, policy: &str) -> String {
        let before = self.audit("policy").len();
        self.write_policy(policy);
        self.signal(Signal::SIGHUP);
        host::wait_for("the reload", || self.audit("policy").len() > before);
        self.audit("policy").pop().unwrap()
    }

    /// The details of the audit log's lines of one kind.
    pub fn audit(&self, event: &str) -> Vec<String> {
        let text = fs::read_to_string(self.file(&self.state).join("audit.log")).unwrap();
        let lines = text
            .lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap());
        let lines = lines.filter(|line| line["event"] == event);
        lines
            .map(|line| line["detail"].as_str().unwrap().into())
            .collect()
    }

    /// The option that names it.
    pub fn option(&self) -> String {
        format!("--broker {}", self.file("socket").display())
    }

    /// Runs `tallyvm quota`, which must succeed.
    pub fn quota(&self, words: &str) -> Value {
        let text = host::sh(&format!("tallyvm quota {words} --json {}", self.option()));
        serde_json::from_str(&text).unwrap()
    }

    /// One figure of a tenant's usage.
    pub fn usage(&self, tenant: &str, figure: &str) -> f64 {
        self.quota("usage")["tenants"][tenant][figure]
            .as_f64()
            .unwrap()
    }

    /// A lease with exactly so many counters.
    pub fn lease(&self, tenant: &str, vcpus: u8, counters: u8) -> Result<Lease, Error> {
        lease(self.file("socket"), tenant, vcpus, counters)
    }
}

/// A lease with exactly so many counters, from the broker at `socket`.
pub fn lease(socket: PathBuf, tenant: &str, vcpus: u8, counters: u8) -> Result<Lease, Error> {
    let lease = Lease::join(
        Box::new(move || Connection::dial(&socket)),
        applicant(tenant, vcpus),
    )?;
    lease.take(exactly(counters)).map(|_| lease)
}

/// A VM of this tenant's.
pub fn applicant(tenant: &str, vcpus: u8) -> Applicant {
    Applicant {
        tenant: Some(tenant.into()),
        vm: "test".into(),
        vcpus,
    }
}

/// Asks for so many counters, and no fewer.
pub fn exactly(counters: u8) -> Ask {
    Ask {
        wanted: counters,
        least: counters,
        ..Ask::default()
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        self.kill();
    }
}
