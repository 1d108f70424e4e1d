//! `run -- COMMAND`, in a guest without a PMU.

use std::fs;

use tallyvm_tests::{Guest, Needs, Test, Vm, host};

use crate::{rdpmc, sampling};

pub(crate) fn tests() -> Vec<Test> {
    let name = |name| format!("no_vpmu::{name}");
    let shared = |test, body| Test::in_guest(&name(test), Needs::Nothing, "--user root", body);
    vec![
        Test::in_guest(
            &name("rdpmc_faults_in_the_guest"),
            Needs::StrictKvm,
            "--user root",
            rdpmc_faults_in_the_guest,
        ),
        shared(
            "record_falls_back_to_a_clock",
            record_falls_back_to_a_clock as fn(&mut Guest),
        ),
        shared(
            "root_writes_only_to_the_current_folder",
            root_writes_only_to_the_current_folder,
        ),
        shared("log_is_clean", Guest::assert_clean_log),
        Test::new(
            &name("a_command_is_as_if_local"),
            Needs::Nothing,
            a_command_is_as_if_local,
        ),
        Test::new(
            &name("files_may_outnumber_descriptors"),
            Needs::Nothing,
            files_may_outnumber_descriptors,
        ),
        Test::new(
            &name("a_panic_is_our_failure"),
            Needs::Nothing,
            a_panic_is_our_failure,
        ),
    ]
}

fn rdpmc_faults_in_the_guest(guest: &mut Guest) {
    assert_eq!(guest.try_sh("rdpmc unasked").0, rdpmc::SEGFAULT);
}

fn record_falls_back_to_a_clock(guest: &mut Guest) {
    assert!(sampling::plain_record(guest).starts_with("cpu-clock"));
}

fn root_writes_only_to_the_current_folder(guest: &mut Guest) {
    let outside = guest.folder().with_file_name("outside");
    let path = outside.display();
    guest.sh(&format!(
        "echo kept > inside; echo lost > {path}; ln -s {path} link; echo lost > link"
    ));
    // The host's root itself, from under the overlay.
    guest.sh("mkdir /raw && mount -t virtiofs root /raw && mount -o remount,rw /raw");
    let (status, text) = guest.try_sh(&format!("echo lost > /raw{path}"));
    assert!(
        status != 0 && text.contains("Read-only file system"),
        "{text}"
    );
    assert_eq!(
        guest.sh("ls /raw/proc /raw/sys /raw/dev | wc -w; sync"),
        "3"
    );

    assert_eq!(
        fs::read_to_string(guest.folder().join("inside")).unwrap(),
        "kept\n"
    );
    assert!(!outside.exists());
}

fn a_command_is_as_if_local() {
    let script = "echo $WORD; id -u; pwd; nproc; tr a-z A-Z; echo complaint >&2; exit 7";
    let mut vm = Vm::start_under("env WORD=passed", &format!("--cpus 3 -- sh -c '{script}'"));
    vm.write("typed");
    let ended = vm.finish();
    let expected = format!(
        "passed\n{}{}\n3\nTYPED",
        host::sh("id -u"),
        vm.folder().display()
    );
    assert_eq!(
        (ended.stdout, ended.stderr),
        (expected, "complaint\n".into())
    );
    assert_eq!(
        (ended.status, &ended.summary["exit"]["status"]),
        (Some(7), &7.into())
    );
    assert!(ended.summary["model"].is_null());
}

fn files_may_outnumber_descriptors() {
    // Root could raise the limit again.
    let limited = match host::sh("id -u").trim() {
        "0" => "prlimit --nofile=256 setpriv --bounding-set=-sys_resource",
        _ => "prlimit --nofile=256",
    };
    let script = "mkdir a && cd a && seq 300 | xargs touch && mv ../a ../b && cat * && ls | wc -l
        (for file in *; do exec {fd}<$file || exit; done) 2>/dev/null; rm * && ls | wc -l";
    let ended = Vm::start_under(limited, &format!("-- bash -c '{script}'")).finish();
    assert_eq!(ended.stdout, "300\n0\n", "{ended:?}");
    assert_eq!(ended.stderr.matches("ulimit -Hn").count(), 1, "{ended:?}");
}

fn a_panic_is_our_failure() {
    let ended = Vm::start("--user root -- sh -c 'echo c > /proc/sysrq-trigger'").finish();
    assert!(ended.stderr.contains("the guest panicked"), "{ended:?}");
    assert_eq!(
        (ended.status, &ended.summary["exit"]["reason"]),
        (Some(125), &"panic".into())
    );
}
