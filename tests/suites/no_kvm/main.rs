//! What needs no KVM: mistakes that are refused before any boot, and the automatic lab.

#![allow(clippy::unwrap_used)]

use std::path::Path;
use std::process::ExitCode;

use nix::sys::signal::Signal;
use tallyvm_images::{Cache, Kernel};
use tallyvm_tests::host::{self, assert_refused};
use tallyvm_tests::perf::stat;
use tallyvm_tests::profile::{Stacks, Watcher};
use tallyvm_tests::stacks::of_process;
use tallyvm_tests::{Guest, Needs, Place, Test, Vm, run_suite};

fn main() -> ExitCode {
    run_suite(Place::Outside, || {
        vec![
            Test::new(
                "bad_kernels_are_refused",
                Needs::Nothing,
                bad_kernels_are_refused,
            ),
            Test::new(
                "mistyped_options_are_refused",
                Needs::Nothing,
                mistyped_options_are_refused,
            ),
            Test::new("paravirt_asks_for_a_compiler", Needs::Nothing, || {
                assert_paravirt_is_refused(&[], "sudo apt install make gcc")
            }),
            paravirt_asks_for_headers(),
            Test::new(
                "doctor_gives_a_remedy_for_each_lack",
                Needs::Nothing,
                doctor_gives_remedies,
            ),
            Test::new(
                "lab::counts_and_can_be_reached",
                Needs::Emulator,
                counts_and_can_be_reached,
            ),
            Test::new(
                "lab::is_profiled_from_outside",
                Needs::Emulator,
                is_profiled_from_outside,
            ),
            Test::new(
                "lab::passes_a_terminal_through",
                Needs::Emulator,
                passes_a_terminal_through,
            ),
            Test::new(
                "lab::its_death_leaves_a_summary",
                Needs::Emulator,
                its_death_leaves_a_summary,
            ),
            Test::new(
                "lab::signals_leave_nothing",
                Needs::Emulator,
                signals_leave_nothing,
            ),
        ]
    })
}

fn bad_kernels_are_refused() {
    let cache = Cache::open().unwrap();
    let kernel = Kernel::find_default(&cache).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("kernel");
    let path = path.display();
    let refused = |make: &str, words: &[&str]| {
        assert_refused(
            &format!("{make} > {path}; tallyvm run --kernel {path}"),
            words,
        );
    };

    assert_refused(
        "tallyvm run --kernel /no/such/file",
        &["/no/such/file", "--kernel"],
    );
    for whole in [kernel.image(), &kernel.elf(&cache).unwrap()] {
        for size in [600, 3_000_000] {
            refused(
                &format!("head -c {size} '{}'", whole.display()),
                &["truncated", "again"],
            );
        }
    }
    refused("true", &["empty"]);
    refused("echo text", &["not a kernel", "bzImage"]);
    refused("cat /bin/sh", &["ordinary program"]);
    refused("printf '%56sARMd' ''", &["arm64"]);
}

fn mistyped_options_are_refused() {
    assert_refused("tallyvm run --vmpu", &["--vpmu"]);
    assert_refused("tallyvm run --vpmu=modle=amd", &["did you mean `model`"]);
    assert_refused("tallyvm run --vpmu=model=amd,counters=9", &["1 to 6"]);
    assert_refused("tallyvm run --memory lots", &["lots"]);
    assert_refused(
        "tallyvm run --lab always --vpmu=source=hardware",
        &["tallyvm lab --pmu"],
    );
}

/// Asks for `paravirt` with an empty cache, and only these programs on the `PATH`.
fn assert_paravirt_is_refused(programs: &[&str], remedy: &str) {
    let kernel = default_kernel();
    let folder = tempfile::tempdir().unwrap();
    let (image, folder) = (kernel.image().display(), folder.path().display());
    for program in programs {
        host::sh(&format!("ln -s $(command -v {program}) {folder}"));
    }
    let run = format!(
        "PATH={folder} XDG_CACHE_HOME={folder} \"$TALLYVM\" run --vpmu=model=paravirt --kernel '{image}'"
    );
    assert_refused(&run, &[remedy]);
}

fn default_kernel() -> Kernel {
    Kernel::find_default(&Cache::open().unwrap()).unwrap()
}

fn paravirt_asks_for_headers() -> Test {
    let release = default_kernel().release().to_owned();
    let are_installed = Path::new(&format!("/lib/modules/{release}/build")).exists();
    let test = Test::new("paravirt_asks_for_headers", Needs::Nothing, move || {
        assert_paravirt_is_refused(&["make", "gcc"], &format!("linux-headers-{release}"))
    });
    match are_installed {
        true => test.ignored("needs a host without the default kernel's headers"),
        false => test,
    }
}

fn doctor_gives_remedies() {
    let output = host::shell("tallyvm doctor --json").output().unwrap();
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    let checks = report["checks"].as_array().unwrap();
    assert!(checks.iter().any(|check| check["name"] == "kvm"));
    for check in checks {
        assert!(
            check["ok"] == true || check["remedy"].is_string(),
            "{check}"
        );
    }
}

fn counts_and_can_be_reached() {
    host::sh("tallyvm lab --pmu -- true");
    let mut guest = Guest::boot("--lab always --vpmu");
    assert_eq!(
        stat(&mut guest, "instructions:u,branches:u", "loop"),
        [2_000_004, 1_000_000]
    );
    assert!(guest.stderr().contains("emulated"));
    let status = guest.ps();
    assert!(
        status["emulated"] == true && status["source"] == "hardware",
        "{status}"
    );

    host::sh(&format!("tallyvm stop {}", guest.name()));
    let ended = guest.finish();
    assert_eq!(
        (ended.status, &ended.summary["exit"]["reason"]),
        (Some(143), &"stopped".into())
    );
}

fn is_profiled_from_outside() {
    let mut guest = Guest::boot("--lab always --cpus 1 --record own");
    let mut recorder = Watcher::record(guest.name());
    let mut counter = Watcher::start(&format!("stat {} --json -e instructions", guest.name()));
    guest.sh("tower U 1000");
    let user = &counter.json()["vms"][0]["events"][0]["guest-user"]["count"];
    assert!(user.as_u64() > Some(0), "{user}");
    of_process(&recorder.stacks(), "tower").assert_most_have(";main;a;b;", 90.0);

    let ended = guest.finish();
    assert!(
        ended.status == Some(0) && ended.stderr.contains("samples are in own"),
        "{ended:?}"
    );
    let own = guest.folder().join("own");
    of_process(&Stacks::read(&own), "tower").assert_most_have(";main;a;b;", 90.0);
}

fn passes_a_terminal_through() {
    const CTRL_C: &str = "\x03";
    let terminal = "sh -c 'exec script -qec \"stty rows 31 cols 97; exec $*\" /dev/null' -";
    let mut vm = Vm::start_under(terminal, "--lab always -- sh");
    vm.write("exec sh -c 'echo; echo size $(stty size); exec sleep 1000'\n");
    assert_eq!(vm.read_to("size").1, "31 97");
    vm.write(CTRL_C);
    assert_eq!(vm.finish().status, Some(130));
}

fn its_death_leaves_a_summary() {
    let mut vm = Vm::bare("--lab always --vpmu=model=amd --append busy");
    vm.read_to("loop");
    // Only `ps` could tell that the tallyvm outside has seen the VM, and would make it look.
    std::thread::sleep(std::time::Duration::from_secs(5));
    let is_emulator = |pid: &u32| host::sh(&format!("cat /proc/{pid}/comm")).starts_with("qemu");
    let emulator = host::children(vm.pid()).into_iter().find(is_emulator);
    host::sh(&format!("kill -KILL {}", emulator.unwrap()));
    let ended = vm.finish();
    let summary = &ended.summary;
    assert!(
        ended.status == Some(125) && summary["model"] == "amd" && summary["partial"] == true,
        "{summary}"
    );
}

fn signals_leave_nothing() {
    for (signal, status) in [(Signal::SIGINT, Some(130)), (Signal::SIGKILL, None)] {
        let mut vm = Vm::bare("--lab always --append busy");
        vm.read_to("counters");
        assert_eq!(vm.assert_vanishes_on(signal).status, status);
    }
}
