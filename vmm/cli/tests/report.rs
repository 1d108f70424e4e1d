//! `tallyvm report` as a user runs it: where its output goes, and how it fails.

#![cfg(test)]

mod recording;

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::process::{Command, Stdio};

use tempfile::TempDir;
use vpmu_profile::recording::Object;
use vpmu_profile::{Layer, State};

const FOLDED: &str = "web;guest-kernel;shop;schedule 1\n";

/// A folder with a recording, `rec`, that was never finished.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let kernel = Object {
            layer: Layer::GuestKernel,
            path: "[kernel]".into(),
            id: vec![0xab; 20],
        };
        let frame = (0, Some("schedule"));
        let mut writer =
            recording::of_one_sample(folder.path(), State::GuestKernel, "shop", &kernel, frame);
        writer.flush().unwrap();
        Self(folder)
    }

    /// The exit status, standard output and standard error.
    fn report_to(&self, args: &str, out: impl Into<Stdio>) -> (i32, String, String) {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tallyvm"));
        let output = command
            .arg("report")
            .args(args.split(' '))
            .current_dir(&self.0)
            .stdout(out)
            .output()
            .unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        (
            output.status.code().unwrap(),
            text(output.stdout),
            text(output.stderr),
        )
    }

    fn report(&self, args: &str) -> (i32, String, String) {
        self.report_to(args, Stdio::piped())
    }
}

#[test]
fn the_extension_picks_the_format_and_the_file_is_private() {
    let folder = Folder::new();
    let path = folder.0.path().join("out.folded");
    fs::write(&path, FOLDED.repeat(9)).unwrap();
    let (status, _, errors) = folder.report("rec -o out.folded");
    assert_eq!(status, 0);
    assert!(errors.contains("cut short"), "{errors}");
    assert_eq!(fs::read_to_string(&path).unwrap(), FOLDED);
    assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o600);

    let (status, text, errors) = folder.report("rec");
    assert_eq!((status, &*errors), (0, ""));
    assert!(
        text.contains("cut short") && text.contains("schedule"),
        "{text}"
    );
}

#[test]
fn an_unknown_extension_gets_text_and_a_hint() {
    let folder = Folder::new();
    let (status, _, errors) = folder.report("rec -o x.png");
    assert!(status == 0 && errors.contains(".svg"), "{errors}");
    for args in ["rec -o x.txt", "rec -o x", "rec -o x.png --format text"] {
        assert_eq!(folder.report(args).2, "");
    }
}

#[test]
fn mistakes_are_explained_and_spare_the_recording() {
    let folder = Folder::new();
    symlink("rec", folder.0.path().join("link")).unwrap();
    for (args, message) in [
        ("rec -o link", "the recording itself"),
        ("rec --vm db", "they have: web"),
        (
            "rec --symbols nowhere",
            "cannot read the symbols folder nowhere",
        ),
        ("rec -o /dev/full", "No space left"),
        ("/dev/null", "it is empty"),
        ("rec --off-cpu", "record with --off-cpu"),
        ("rec --tid 9", "they have: 1"),
        ("rec --time 1,", "they have: 0.000 to 0.000"),
        ("link --diff rec -o rec", "the recording itself"),
        ("rec --diff rec -o x.svg", "only text"),
    ] {
        let (status, _, errors) = folder.report(args);
        assert!(status == 1 && errors.contains(message), "{args}: {errors}");
    }
    assert_eq!(folder.report("rec --format folded").1, FOLDED);
}

#[test]
fn binary_formats_stay_off_a_terminal() {
    let terminal = nix::pty::openpty(None, None).unwrap();
    let (status, _, errors) = Folder::new().report_to("rec --format pprof", terminal.slave);
    assert!(status == 1 && errors.contains("is a terminal"), "{errors}");
}

#[test]
fn another_kernels_symbols_are_an_error_but_the_report_is_written() {
    let folder = Folder::new();
    symlink(
        env!("CARGO_BIN_EXE_tallyvm"),
        folder.0.path().join("vmlinux"),
    )
    .unwrap();
    let (status, out, errors) = folder.report("rec --format folded --symbols .");
    assert_eq!((status, &*out), (1, FOLDED));
    assert!(
        errors.contains("the guest's kernel is build abab"),
        "{errors}"
    );
}
