//! Code whose names or callers are not where a C program's are.

use std::fs;

use tallyvm_tests::Guest;
use tallyvm_tests::profile::{Stacks, Watcher};
use tallyvm_tests::stacks::of_process;

/// Starts a command that runs for ever, and records it until there are enough samples of `function`.
fn record(guest: &mut Guest, command: &str, function: &str) -> Watcher {
    let pid = guest.sh(&format!("{command} >/dev/null 2>&1 & echo $!"));
    let recorder = Watcher::record(guest.name());
    recorder.wait_for(|hot| hot.function.contains(function));
    guest.sh(&format!("kill -KILL {pid}"));
    recorder
}

pub(crate) fn rust_has_its_inlined_frames(guest: &mut Guest) {
    let stacks = record(guest, "inlined", "inlined::stir")
        .stacks()
        .with(";guest-user;inlined;");
    stacks.assert_most_have(
        ";inlined::main;inlined::serve;inlined::digest;inlined::stir;",
        95.0,
    );
}

pub(crate) fn go_has_whole_stacks(guest: &mut Guest) {
    for program in ["gopher", "bare-gopher"] {
        let mut recorder = record(guest, program, "main.stir");
        let whole =
            format!(";{program};runtime.goexit;runtime.main;main.main;main.serve;main.stir;");
        recorder
            .stacks()
            .with(&format!(";guest-user;{program};"))
            .assert_most_have(&whole, 90.0);
        let lines = Stacks::read_with(&recorder.file(), "--lines").with(";main.stir (");
        lines.assert_most_have(";main.serve (gopher.go:16);main.stir (gopher.go:", 95.0);
    }
}

pub(crate) fn any_register_may_hold_the_frame(guest: &mut Guest) {
    let stacks = of_process(&record(guest, "odd-frames", "by_r9").stacks(), "odd-frames");
    assert!(
        stacks.with(";by_r9;entry_SYSCALL").total() > 0,
        "{stacks:?}"
    );
    stacks
        .with(";by_r9;")
        .assert_most_have(";main;by_rbx;by_r9;", 99.0);
}

/// As in a container, it has a PID and a `/tmp` of its own.
pub(crate) fn generated_code_is_named(guest: &mut Guest) {
    let contained = "unshare --user --map-root-user --pid --fork --kill-child --mount \
                     sh -c 'mount -t tmpfs tmp /tmp; exec generator'";
    for command in ["generator", contained] {
        let pid = guest.sh(&format!("{command} >/dev/null 2>&1 & echo $!"));
        let mut recorder = Watcher::record(guest.name());
        recorder.wait_for(|hot| hot.function == "first version");
        guest.sh("kill -USR1 $(grep -lx generator /proc/*/comm | cut -d/ -f3)");
        recorder.wait_for(|hot| hot.function == "second version");
        guest.sh(&format!("kill -KILL {pid}"));
        let stacks = recorder.stacks().with(";guest-user;generator;");
        stacks.assert_most_have(" version;", 95.0);
        stacks.assert_most_have(";main;", 95.0);
    }
}

pub(crate) fn node_shows_its_functions(guest: &mut Guest) {
    let script = "function fibonacci(n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
                  function serveRequests() { for (;;) fibonacci(22); }
                  serveRequests();";
    fs::write(guest.folder().join("app.js"), script).unwrap();
    let stacks = record(
        guest,
        "node --perf-basic-prof --interpreted-frames-native-stack app.js",
        "fibonacci",
    )
    .stacks();
    let hot = stacks.with("fibonacci ");
    hot.assert_most_have("serveRequests ", 90.0);
    hot.assert_most_have(";node::Start;", 90.0);
}

/// One is deleted, and the guest has forgotten its symbols. The others exist only in the guest.
pub(crate) fn hidden_programs_are_named(guest: &mut Guest) {
    for (path, then) in [
        ("./deleted", "rm deleted"),
        ("/usr/only-here", "true"),
        ("/dev/shm/deleted", "rm /dev/shm/deleted"),
    ] {
        let pid = guest.sh(&format!(
            "cp $WORKLOADS/static-tower {path}; sync; {path} U 0 hidden >/dev/null &
             until grep -qx hidden /proc/$!/comm; do sleep 0.1; done
             {then}; echo 1 > /proc/sys/vm/drop_caches; echo $!"
        ));
        let mut recorder = Watcher::record(guest.name());
        recorder.wait_for(|hot| hot.comm == "hidden" && hot.state.name() == "guest-user");
        guest.sh(&format!("kill {pid}"));
        of_process(&recorder.stacks(), "hidden").assert_most_have(";main;a;b;", 95.0);
    }
}
