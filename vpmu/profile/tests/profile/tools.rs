//! The real perf and pprof read our exports.

use std::process::Command;

use tempfile::NamedTempFile;
use vpmu_profile::recording::Source;
use vpmu_profile::{Format, Layer, State};

use crate::{Recorder, assert_inert, example, has_line, hostile, read, run};

fn exported(recording: &[u8], format: Format) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    read(recording).export(format, &file).unwrap();
    file
}

fn perf(recording: &[u8], args: &str) -> (String, String) {
    let file = exported(recording, Format::Perf);
    run(Command::new("perf")
        .args(args.split(' '))
        .arg("-i")
        .arg(file.path())
        .env("PERF_CONFIG", "/dev/null"))
}

fn pprof(recording: &[u8], args: &str) -> (String, String) {
    let file = exported(recording, Format::Pprof);
    run(Command::new("go")
        .args(["tool", "pprof"])
        .args(args.split(' '))
        .arg(file.path()))
}

#[test]
fn perf_report_names_the_hot_function_and_its_callers() {
    let (report, warnings) = perf(&example(), "report --stdio");
    assert_eq!(warnings, "");
    for words in [
        &["Lost", "Samples:", "1"][..],
        &["Samples:", "20", "'cycles'"],
        &["50.00%", "50.00%", "shop", "[k]", "b"],
        &["25.00%", "25.00%", "shop", "kvm_fast_pio", "[host]"],
        &["5.00%", "5.00%", "sshd", "[libc.so.6]"],
    ] {
        assert!(has_line(&report, words), "{words:?} in {report}");
    }
    let (chains, _) = perf(
        &example(),
        "report --stdio --no-children -g folded,0,caller,count",
    );
    let chain =
        "[vm:web];[hypervisor];main;save;vfs_write;[exit:io];vcpu_run [host];kvm_fast_pio [host]";
    assert!(chains.contains(&format!("\n5 {chain}\n")), "{chains}");
}

#[test]
fn perf_keeps_apart_vms_that_share_a_pid_and_differ_in_event() {
    let mut recorder = Recorder::new();
    for (vm, event) in [("web", "cpu-clock"), ("db", "rc0")] {
        let source = recorder.0.source(&Source {
            vm: Some(vm.into()),
            event: event.into(),
            period: 5,
            emulated: false,
        });
        let frames = recorder.frames(Layer::GuestUser, "/x", &[&format!("in_{vm}")]);
        recorder.samples(1, source, State::GuestUser, vm, &frames);
    }
    let (script, _) = perf(
        &recorder.finish(),
        "script -G -F comm,pid,period,event,ip,sym",
    );
    assert!(
        has_line(&script, &["web", "7", "5", "cpu-clock:", "in_web"]),
        "{script}"
    );
    assert!(
        has_line(&script, &["db", "7", "5", "rc0:", "in_db"]),
        "{script}"
    );
}

#[test]
fn pprof_names_the_hot_function_and_has_the_labels() {
    let (top, warnings) = pprof(&example(), "-top");
    assert_eq!(warnings, "");
    assert!(has_line(&top, &["10", "50.00%", "b"]), "{top}");
    assert!(has_line(&top, &["0", "18", "90.00%", "main"]), "{top}");
    let (traces, _) = pprof(
        &example(),
        "-traces -sample_index=cycles -tagfocus=state=hypervisor",
    );
    for words in [
        &["vm:", "web"][..],
        &["comm:", "shop"],
        &["pid:", "7"],
        &["vcpu:", "0"],
        &["exit:", "io"],
        &["5000", "kvm_fast_pio"],
        &["[exit:io]"],
    ] {
        assert!(has_line(&traces, words), "{words:?} in {traces}");
    }
    assert!(!has_line(&traces, &["b"]), "{traces}");
}

#[test]
fn a_guests_text_stays_text_in_both() {
    let recording = hostile();
    for (out, errors) in [
        perf(&recording, "report --stdio"),
        perf(&recording, "script"),
        pprof(&recording, "-top"),
        pprof(&recording, "-raw"),
    ] {
        assert!(out.contains(r"<script>;\n\u{1b}[2J"), "{out}");
        assert_inert(&(out + &errors));
    }
}
