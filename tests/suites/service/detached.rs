//! `run --detach`, and what is left of such a VM.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixDatagram;
use std::path::Path;

use tallyvm_tests::Vm;
use tallyvm_tests::host::{self, LentCache, Nobody, assert_refused, wait_for};

const PORT: u16 = 8080;

/// A detached VM, which is killed when this is dropped.
pub(crate) struct Detached {
    name: String,
    /// The VMM, and its helpers.
    processes: Vec<u32>,
}

impl Detached {
    /// `script` starts it.
    pub(crate) fn start(script: &str) -> Self {
        let name = host::sh(script).lines().last().unwrap().to_owned();
        let vm = host::ps(&name).unwrap();
        assert_eq!(vm["state"], "running");
        let pid = vm["pid"].as_u64().unwrap() as u32;
        let processes = [pid].into_iter().chain(host::children(pid)).collect();
        Self { name, processes }
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// Its files in `runtime` must go by themselves, so this does not ask `ps`.
    fn await_nothing_left(&self, runtime: &str, api: &Path) {
        wait_for("its processes to end", || {
            !self.processes.iter().copied().any(host::is_running)
        });
        let left = Vec::from_iter(fs::read_dir(runtime).unwrap());
        assert!(left.is_empty() && !api.exists(), "{left:?}");
        assert!(TcpStream::connect(("127.0.0.1", PORT)).is_err());
    }
}

impl Drop for Detached {
    fn drop(&mut self) {
        if host::is_running(self.processes[0]) {
            host::try_sh(&format!("kill -KILL {}", self.processes[0]));
        }
    }
}

pub(crate) fn a_failure_is_reported() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    for (options, words) in [
        ("--disk missing", ["missing", "raw image"]),
        (
            &format!("--net user,publish={port}:80"),
            ["in use", "another port"],
        ),
        ("--net user --net user", ["one `--net user`", "publish="]),
        ("--api /etc/passwd", ["/etc/passwd", "--api a new path"]),
    ] {
        assert_refused(&format!("tallyvm run --detach {options}"), &words);
    }
    assert_refused(
        "exec env PATH= $TALLYVM run -d --net user",
        &["apt install passt"],
    );
}

pub(crate) fn a_user_serves_and_profiles_without_root() {
    let (nobody, cache) = (Nobody::new(), LentCache::new());
    let folder = nobody.folder().display();
    host::sh(&format!(
        "cd {folder}; echo hello > index.html; chown nobody ."
    ));
    let tallyvm = |words: &str| nobody.run(&format!("env {} ./tallyvm {words}", cache.variable()));
    let web = Detached::start(&tallyvm(&format!(
        "run --detach --name web --vpmu=counters=2 --cpus 1 --api api --net user,publish={PORT}:80 \
         --user root -- sh -c 'echo $$ > /run/pid; exec busybox httpd -f'"
    )));
    let load = format!("curl -sS 'http://127.0.0.1:{PORT}/?[1-20]'");
    wait_for("the server", || {
        host::try_sh(&load) == (0, "hello\n".repeat(20))
    });
    let listening = host::sh(&format!("ss -Htln sport = {PORT}"));
    assert!(listening.contains(&format!(" 127.0.0.1:{PORT} ")) && listening.lines().count() == 1);

    let record = tallyvm(
        "record web -o web.rec 2> said & echo $! > recorder; until grep -qs Ctrl-C said; do sleep 1; kill -0 $! || exit; done; echo; wait $!",
    );
    let mut recorder = host::start_and_hold(&record);
    let stat = "perf stat -x, -o counts -e instructions -p $(cat /run/pid) -- sh -c \"echo; cat\"";
    let mut perf = host::start_and_hold(&tallyvm(&format!("exec web -- sh -c '{stat}'")));
    assert_eq!(host::sh(&load), "hello\n".repeat(20));
    assert!(perf.wait().unwrap().success());
    host::sh(&format!("kill -TERM $(cat {folder}/recorder)"));
    assert!(recorder.wait().unwrap().success());

    let counts = fs::read_to_string(nobody.folder().join("counts")).unwrap();
    let instructions: u64 = counts
        .lines()
        .last()
        .unwrap()
        .split(',')
        .next()
        .unwrap()
        .parse()
        .unwrap();
    assert!(instructions > 1_000_000, "{counts}");
    let stacks = host::sh(&tallyvm("report web.rec --format folded"));
    assert!(stacks.contains(";busybox;"), "{stacks}");

    // Root's environment is none of that user's business.
    assert_eq!(
        host::sh("SECRET=1 tallyvm exec web -- sh -c 'echo ${SECRET-none}'"),
        "none\n"
    );
    host::sh(&tallyvm("stop web"));
    let runtime = host::sh("echo /dev/shm/tallyvm-$(id -u nobody)");
    web.await_nothing_left(runtime.trim(), &nobody.folder().join("api"));
}

pub(crate) fn sigkill_leaves_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let api = folder.path().join("api");
    let vm = Detached::start(&format!(
        "tallyvm run -d --kernel $WORKLOADS/bare --cpus 1 --append spin --share /usr,ro --api {} \
         --net user,publish={PORT}:80",
        api.display()
    ));
    // The keeper, passt, the profiler and a file server.
    assert_eq!(vm.processes.len(), 5);
    assert_refused(
        &format!("tallyvm exec {} true", vm.name),
        &["init of its own", "console"],
    );
    let console = format!(
        "printf '\\35' | tallyvm console {0}; tallyvm console {0}",
        vm.name
    );
    wait_for("its output", || host::sh(&console).contains("counters"));
    host::sh(&format!("kill -KILL {}", vm.processes[0]));
    vm.await_nothing_left("/run/tallyvm", &api);
}

pub(crate) fn systemd_is_told() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("notify");
    let (systemd, mut message) = (UnixDatagram::bind(&path).unwrap(), [0; 64]);
    let prefix = format!("env NOTIFY_SOCKET={}", path.display());
    let vm = Vm::start_under(&prefix, "--kernel $WORKLOADS/bare --cpus 1 --append spin");
    systemd.set_nonblocking(true).unwrap();
    wait_for("the message", || systemd.recv(&mut message).is_ok());
    assert!(message.starts_with(b"READY=1\n"));
    assert_eq!(vm.ps()["state"], "running");
}
