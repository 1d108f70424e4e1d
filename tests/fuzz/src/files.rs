//! Files that users keep and pass around.

use std::path::{Path, PathBuf};
use std::{fs, io};

use tallyvm_machine::fuzzing;
use tempfile::TempDir;
use vpmu_profile::{Format, Profile, Viewer};

fn in_project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../..")
        .join(path)
}

/// In memory, since a snapshot and the broker's store are synced.
pub(crate) fn scratch() -> TempDir {
    tempfile::tempdir_in("/dev/shm")
        .or_else(|_| tempfile::tempdir())
        .unwrap()
}

fn of_the_snapshot(name: &str) -> Vec<u8> {
    fs::read(in_project("vmm/machine/fixtures/snapshot-v1").join(name)).unwrap()
}

pub(crate) fn kernels() -> Vec<Vec<u8>> {
    let mut bzimage = vec![0; 0x610];
    for (offset, bytes) in [
        (0x1f1, &[1][..]),
        (0x1f4, &[0x21]),
        (0x202, b"HdrS\x0f\x02"),
        (0x236, &[1]),
    ] {
        bzimage[offset..][..bytes.len()].copy_from_slice(bytes);
    }
    let mut program = fs::read("/proc/self/exe").unwrap();
    program.truncate(2048);
    vec![of_the_snapshot("kernel"), bzimage, program]
}

pub(crate) fn recordings() -> Vec<Vec<u8>> {
    let read = |name| fs::read(in_project("vpmu/profile/fixtures").join(name)).unwrap();
    ["recording-v1", "recording-v1-detailed"].map(read).into()
}

pub(crate) fn recording(input: &[u8]) {
    for profile in [Profile::read(input), Profile::read_waits(input)]
        .iter()
        .flatten()
    {
        profile.caveats();
        for format in [
            Format::Text,
            Format::Folded,
            Format::Svg,
            Format::Pprof,
            Format::Perf,
        ] {
            let _ = profile.export(format, io::sink());
        }
        for viewer in [Viewer::Html, Viewer::Firefox] {
            let _ = profile.export_for(viewer, io::sink());
        }
        let _ = profile.export_difference(profile, io::sink());
    }
}

/// The first byte says what the rest is: the state's JSON, the RAM, or a VM's stream.
pub(crate) fn snapshots() -> Vec<Vec<u8>> {
    let state = of_the_snapshot("state");
    let json = state.splitn(2, |&byte| byte == b'\n').nth(1).unwrap();
    let pieces = [
        r#"{"file":["state",9]}"#,
        r#"{"bytes":{"offset":1,"length":0}}"#,
        r#""wait""#,
        r#""end""#,
    ];
    let frame = |body: &str| {
        [
            &1u32.to_le_bytes()[..],
            &(body.len() as u32).to_le_bytes(),
            body.as_bytes(),
        ]
        .concat()
    };
    let stream = pieces.map(frame).concat();
    vec![
        [&[0], json].concat(),
        [&[1][..], &of_the_snapshot("memory")].concat(),
        [&[2][..], &stream].concat(),
    ]
}

pub(crate) fn snapshot(input: &[u8]) {
    let Some((part, rest)) = input.split_first() else {
        return;
    };
    let folder = scratch();
    let replaced = match part % 3 {
        0 => ("state", fuzzing::sealed_state(rest)),
        1 => ("memory", rest.into()),
        _ => {
            use tallyvm_machine::snapshot::{Destination, receive};
            let outcome = receive(
                &mut &*rest,
                Destination::new(&folder.path().join("new")).unwrap(),
            );
            return assert_eq!(
                fs::read_dir(&folder).unwrap().count(),
                usize::from(outcome.is_ok())
            );
        }
    };
    let whole = ["state", "memory", "kernel"].map(|name| (name, of_the_snapshot(name)));
    for (name, bytes) in whole.into_iter().chain([replaced]) {
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    fuzzing::snapshot(folder.path());
}
