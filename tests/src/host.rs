//! The host that the tests run on: its programs, processes and settings.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

use crate::cpu;

/// Only a hang takes this long. No test depends on how fast anything is.
const TIMEOUT: Duration = Duration::from_secs(300);

const RESERVATION: &str = "/sys/module/vpmu_host/parameters/counters";

/// The folder of the compiled workloads. It is first on every test command's `PATH`.
pub const WORKLOADS: &str = env!("OUT_DIR");

/// The binary under test.
pub fn binary() -> PathBuf {
    env::var_os("TALLYVM")
        .expect("TALLYVM must name the binary: run `make test`")
        .into()
}

/// Where `scripts/setup.sh` keeps what it unpacks and makes for the tests.
pub fn tools() -> PathBuf {
    binary().parent().unwrap().with_file_name("tools")
}

/// A program that is unpacked there, or else the one on the `PATH`.
pub fn tool(name: &str) -> String {
    let unpacked = tools().join("usr/bin").join(name);
    if unpacked.exists() {
        return unpacked.display().to_string();
    }
    sh(&format!("command -v {name}")).trim().into()
}

/// A shell that runs `script`, with the binary under test and the workloads on its `PATH`.
pub fn shell(script: &str) -> Command {
    let inherited = env::var_os("PATH").unwrap_or_default();
    let ours = [WORKLOADS.into(), binary().parent().unwrap().to_owned()];
    let path = env::join_paths(ours.into_iter().chain(env::split_paths(&inherited))).unwrap();
    let mut command = Command::new("sh");
    command
        .args(["-c", script])
        .env("PATH", path)
        .env("WORKLOADS", WORKLOADS);
    command.stdin(Stdio::null());
    command
}

/// Runs `script`, and gives its exit status and all that it printed.
pub fn try_sh(script: &str) -> (i32, String) {
    let output = shell(&format!("exec 2>&1\n{script}")).output().unwrap();
    (
        output.status.code().unwrap_or(-1),
        String::from_utf8_lossy(&output.stdout).into(),
    )
}

/// Runs `script`, which must succeed, and gives all that it printed.
pub fn sh(script: &str) -> String {
    let (status, text) = try_sh(script);
    assert_eq!(status, 0, "{script}\n{text}");
    text
}

/// Asserts that `script` fails as tallyvm does, with one message that has all these words.
pub fn assert_refused(script: &str, words: &[&str]) {
    let (status, text) = try_sh(script);
    assert_eq!(
        (status, text.matches("tallyvm: ").count()),
        (125, 1),
        "{script}\n{text}"
    );
    for word in words {
        assert!(text.contains(word), "{script}\nno {word:?} in: {text}");
    }
}

/// What `tallyvm ps` says of one VM.
pub fn ps(name: &str) -> Option<Value> {
    let listing: Value = serde_json::from_str(&sh("tallyvm ps --json")).unwrap();
    listing["vms"]
        .as_array()
        .unwrap()
        .iter()
        .find(|vm| vm["name"] == name)
        .cloned()
}

/// Waits for `condition`, and panics if it never comes.
pub fn wait_for(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < TIMEOUT, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(200));
    }
}

/// The folders of a process's threads.
pub fn threads(pid: u32) -> impl Iterator<Item = PathBuf> {
    let listing = fs::read_dir(format!("/proc/{pid}/task"))
        .into_iter()
        .flatten();
    listing.flatten().map(|entry| entry.path())
}

/// Those children of a VMM that have this name.
pub fn helpers(pid: u32, name: &str) -> Vec<u32> {
    let command = |child: &u32| fs::read(format!("/proc/{child}/cmdline")).unwrap();
    let is_it = |child: &u32| command(child).starts_with(name.as_bytes());
    children(pid).into_iter().filter(is_it).collect()
}

/// The processes that `pid` has started.
pub fn children(pid: u32) -> Vec<u32> {
    let lists = threads(pid).filter_map(|thread| fs::read_to_string(thread.join("children")).ok());
    let list: String = lists.collect();
    list.split_whitespace()
        .map(|child| child.parse().unwrap())
        .collect()
}

/// Whether the process exists, and is more than a zombie.
pub fn is_running(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// A number in a `status` file of /proc, such as `RssAnon`.
pub fn status(folder: impl AsRef<Path>, field: &str) -> u64 {
    let status = fs::read_to_string(folder.as_ref().join("status")).unwrap();
    let value = status
        .lines()
        .find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    value
        .unwrap()
        .trim()
        .trim_end_matches(" kB")
        .parse()
        .unwrap()
}

/// A process's private memory in KiB, and its number of descriptors.
pub fn footprint(pid: u32) -> [u64; 2] {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count();
    [
        status(format!("/proc/{pid}"), "RssAnon"),
        descriptors as u64,
    ]
}

/// A tap with the address 192.0.2.1, until it is dropped. For labs only.
pub struct Tap;

impl Tap {
    /// Makes `tap0`, for this user.
    pub fn add(user: &str) -> Self {
        sh(&format!(
            "ip tuntap add tap0 mode tap user {user} && ip address add 192.0.2.1/24 dev tap0 && ip link set tap0 up"
        ));
        Self
    }
}

impl Drop for Tap {
    fn drop(&mut self) {
        try_sh("ip link delete tap0");
    }
}

/// Confines all of a process's threads to one CPU.
pub fn move_to(pid: u32, cpu: usize) {
    let mut only = CpuSet::new();
    only.set(cpu).unwrap();
    for thread in threads(pid) {
        let tid = thread
            .file_name()
            .unwrap()
            .to_str()
            .unwrap()
            .parse()
            .unwrap();
        // A thread may have ended.
        let _ = sched_setaffinity(Pid::from_raw(tid), &only);
    }
}

/// Whether the host's module is loaded.
pub fn has_module() -> bool {
    Path::new(RESERVATION).exists()
}

/// A kernel setting that is put back when this is dropped. For labs only.
pub struct Setting(PathBuf, String);

impl Setting {
    /// Sets `kernel.NAME`.
    pub fn sysctl(name: &str, value: u32) -> Self {
        Self::set(Path::new("/proc/sys/kernel").join(name), value)
    }

    /// Sets how many counters the host's module may reserve.
    pub fn reservation(counters: u32) -> Self {
        Self::set(RESERVATION.into(), counters)
    }

    /// Switches the module's fast path off.
    pub fn no_fast_path() -> Self {
        Self::set(Path::new(RESERVATION).with_file_name("fast_path"), 0)
    }

    /// Leaves guests to take their chances with the host's events, module or not.
    pub fn no_reservation() -> Option<Self> {
        has_module().then(|| Self::reservation(0))
    }

    fn set(path: PathBuf, value: u32) -> Self {
        let before = fs::read_to_string(&path).unwrap();
        fs::write(&path, value.to_string()).unwrap();
        Self(path, before)
    }
}

impl Drop for Setting {
    fn drop(&mut self) {
        fs::write(&self.0, &self.1).unwrap();
    }
}

/// Unloads KVM once it is unused, and loads it again with these parameters for its vendor's module.
pub fn reload_kvm(parameters: &str) {
    let vendor = cpu::own_model();
    let unload = format!("rmmod kvm_{vendor}; rmmod kvm");
    wait_for("KVM to be unused", || try_sh(&unload).0 == 0);
    let modules = crate::stock_kernel(&sh("uname -r")).modules().unwrap();
    let load = |name: &str| {
        format!(
            "insmod \"$(find '{}' -name '{name}.ko*')\"",
            modules.display()
        )
    };
    sh(&format!(
        "{} && {} {parameters} && chmod 666 /dev/kvm",
        load("kvm"),
        load(&format!("kvm-{vendor}"))
    ));
}

/// Starts `script`, and returns once it has printed an empty line. Waiting for it closes its input.
pub fn start_and_hold(script: &str) -> Child {
    let mut child = shell(script)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut ready = [0];
    child
        .stdout
        .as_mut()
        .unwrap()
        .read_exact(&mut ready)
        .unwrap();
    assert_eq!(&ready, b"\n");
    child
}

/// A host agent that has pinned counters on every CPU, until it is dropped. For labs only.
pub struct Agent(Child);

impl Agent {
    /// Returns once it has asked for all but so many general counters, and for any fixed ones.
    pub fn leave(counters: usize) -> Self {
        let mut events = vec!["branches:D"; cpu::general_counters() - counters];
        if cpu::is_intel() {
            events.extend(["instructions:D", "cycles:D", "ref-cycles:D"]);
        }
        let events = events.join(",");
        let script = format!("exec perf stat -o /dev/null -a -e {events} -- sh -c 'echo; cat'");
        Self(start_and_hold(&script))
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        // Waiting closes its input, which ends it.
        self.0.wait().unwrap();
    }
}

/// Copies of tallyvm and the bare-metal kernel, in a place that `nobody` can reach. For labs only.
pub struct Nobody(TempDir);

impl Nobody {
    /// Makes the copies.
    #[expect(clippy::new_without_default, reason = "it runs a command")]
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().display();
        sh(&format!(
            "cp \"$TALLYVM\" \"$WORKLOADS/bare\" {path} && chmod 755 {path}"
        ));
        Self(folder)
    }

    /// The folder of the copies.
    pub fn folder(&self) -> &Path {
        self.0.path()
    }

    /// A script that runs `tallyvm` there, as that user.
    pub fn tallyvm(&self, words: &str) -> String {
        self.run(&format!("./tallyvm {words}"))
    }

    /// The same for any command.
    pub fn run(&self, command: &str) -> String {
        let path = self.0.path().display();
        format!("cd {path}; setpriv --reuid nobody --regid nogroup --clear-groups {command}")
    }
}

/// Our cache, open to `nobody` until this is dropped, since a lab can fetch no kernel. For labs only.
pub struct LentCache(PathBuf);

impl LentCache {
    /// Opens it.
    #[expect(clippy::new_without_default, reason = "it runs a command")]
    pub fn new() -> Self {
        let cache = tallyvm_images::Cache::open().unwrap();
        let path = cache.path().display();
        sh(&format!(
            "set -e; mount -t tmpfs -o uid=$(id -u nobody) none {path}/initramfs
             cd {path}; while [ $PWD != / ]; do chmod o+x .; cd ..; done"
        ));
        Self(cache.path().into())
    }

    /// The setting with which that user's tallyvm finds it.
    pub fn variable(&self) -> String {
        format!("XDG_CACHE_HOME={}", self.0.parent().unwrap().display())
    }
}

impl Drop for LentCache {
    fn drop(&mut self) {
        try_sh(&format!("umount -l {}/initramfs", self.0.display()));
    }
}
