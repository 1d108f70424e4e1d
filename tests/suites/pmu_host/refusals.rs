//! What an ordinary user may not do, and how a VM is ended.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use nix::sys::signal::Signal;
use tallyvm_machine::host::answers_rdpmc;
use tallyvm_tests::host::{self, Nobody, Setting, assert_refused};
use tallyvm_tests::profile::Watcher;
use tallyvm_tests::{Needs, Test, Vm};
use vpmu_profile::State;

pub(crate) fn tests() -> Vec<Test> {
    vec![
        Test::new(
            "user::no_permission_on_kvm",
            Needs::Lab,
            no_permission_on_kvm,
        ),
        Test::new("user::strict_paranoia", Needs::NoModule, strict_paranoia),
        Test::new(
            "user::reserved_counters_need_no_privilege",
            Needs::Module,
            reserved_counters_need_no_privilege,
        ),
        Test::new(
            "user::sees_only_its_own_vms",
            Needs::Lab,
            sees_only_its_own_vms,
        ),
        Test::new(
            "user::needs_root_to_be_profiled",
            Needs::Lab,
            needs_root_to_be_profiled,
        ),
        Test::new(
            "ending::signals_leave_nothing",
            Needs::Nothing,
            signals_leave_nothing,
        ),
        Test::new("ending::stop_and_timeout", Needs::Nothing, stop_and_timeout),
        Test::new(
            "ending::a_dead_file_server_is_an_error",
            Needs::Nothing,
            a_dead_file_server_is_an_error,
        ),
    ]
}

fn no_permission_on_kvm() {
    let set_mode = |mode| fs::set_permissions("/dev/kvm", Permissions::from_mode(mode)).unwrap();
    let run = Nobody::new();
    set_mode(0o660);
    let outcome = std::panic::catch_unwind(|| {
        assert_refused(
            &run.tallyvm("run --kernel bare"),
            &["/dev/kvm", "usermod -aG kvm"],
        );
    });
    set_mode(0o666);
    outcome.unwrap();
}

fn count_once(nobody: &Nobody) -> String {
    // Without `once`, it would use RDPMC.
    host::try_sh(&nobody.tallyvm("run --kernel bare --vpmu --append once")).1
}

fn reserved_counters_need_no_privilege() {
    let _strict = Setting::sysctl("perf_event_paranoid", 3);
    let text = count_once(&Nobody::new());
    assert!(
        text.ends_with("loop 2000002\n") && !text.contains("tallyvm:"),
        "{text}"
    );
}

fn strict_paranoia() {
    const REMEDY: &str = "sysctl kernel.perf_event_paranoid=1";
    let nobody = Nobody::new();
    let _strict = Setting::sysctl("perf_event_paranoid", 3);
    let once = || count_once(&nobody);
    assert_refused(
        &nobody.tallyvm("run --kernel bare --vpmu=source=hardware"),
        &[REMEDY],
    );
    let text = once();
    assert!(
        text.contains("using source=clock") && text.contains(REMEDY),
        "{text}"
    );
    assert!(
        text.contains("loop 0\n") && text.contains("instructions:k reads zero"),
        "{text}"
    );

    let _mended = Setting::sysctl("perf_event_paranoid", 1);
    let text = once();
    let mut messages = text.lines().filter(|line| line.contains("tallyvm:"));
    let is_excused = |line: &str| line.contains("RDPMC reads zero") && answers_rdpmc().unwrap();
    assert!(
        text.contains("loop 2000002\n") && messages.all(is_excused),
        "{text}"
    );
}

fn sees_only_its_own_vms() {
    let mut vm = Vm::bare("--append busy");
    vm.read_to("counters");
    let nobody = Nobody::new();
    assert!(!host::sh(&nobody.tallyvm("ps")).contains(vm.name()));
    assert_ne!(
        host::try_sh(&nobody.tallyvm(&format!("stop {}", vm.name()))).0,
        0
    );
    assert_eq!(vm.ps()["state"], "running");
}

fn needs_root_to_be_profiled() {
    let nobody = Nobody::new();
    let _strict = Setting::sysctl("perf_event_paranoid", 3);
    let run =
        nobody.tallyvm("run --kernel bare --append busy --name theirs --timeout 5m >/dev/null");
    let mut vm = host::shell(&run).spawn().unwrap();
    host::wait_for("the VM to start", || host::ps("theirs").is_some());
    for words in ["record theirs -o /dev/null", "stat theirs", "top"] {
        let (status, text) = host::try_sh(&nobody.tallyvm(words));
        assert!(
            status == 1 && text.contains("perf_event_paranoid=1"),
            "{text}"
        );
    }

    let mut recorder = Watcher::record("theirs");
    recorder.wait_for(|hot| hot.comm == "bare" && hot.state == State::GuestKernel);
    host::sh("tallyvm stop theirs");
    vm.wait().unwrap();
    assert_eq!(recorder.wait().0, Some(0));
}

fn signals_leave_nothing() {
    for (signal, status) in [(Signal::SIGINT, Some(130)), (Signal::SIGKILL, None)] {
        let mut vm = Vm::bare("--vpmu --share . --append busy");
        vm.read_to("counters");
        assert_eq!(vm.assert_vanishes_on(signal).status, status);
    }
}

fn stop_and_timeout() {
    let busy = "tallyvm run --kernel $WORKLOADS/bare --append busy";
    let mut vm = Vm::bare("--append busy");
    vm.read_to("counters");
    assert_refused(&format!("{busy} --name {}", vm.name()), &[vm.name()]);
    host::sh(&format!("tallyvm stop {}", vm.name()));
    assert_eq!(host::ps(vm.name()), None);
    assert_eq!(vm.finish().summary["exit"]["reason"], "stopped");
    assert_eq!(host::try_sh(&format!("{busy} --timeout 1")).0, 124);
}

fn a_dead_file_server_is_an_error() {
    let mut vm = Vm::bare("--share . --append busy");
    vm.read_to("counters");
    host::sh(&format!(
        "kill -KILL {}",
        host::helpers(vm.pid(), "tallyvm-share")[0]
    ));
    let ended = vm.finish();
    assert!(
        ended.status == Some(125) && ended.stderr.contains("`share0`"),
        "{ended:?}"
    );
}
