//! Snapshots as files: the released format, damage, and writers that do not finish.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use vpmu_core::{Cpuid, Leaf};

use super::send::{Piece, Stream};
use super::*;
use crate::memory;

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/snapshot-v1");

fn load(folder: &Path) -> Result<Snapshot, Error> {
    let snapshot = Snapshot::open(folder)?;
    snapshot.load_memory(&memory::allocate(snapshot.memory()).unwrap())?;
    Ok(snapshot)
}

#[test]
fn the_first_format_opens_whole() {
    let snapshot = load(FIXTURE.as_ref()).unwrap();
    let vpmu = snapshot.vpmu(None).unwrap().unwrap().to_string();
    assert_eq!(vpmu, "model=intel,source=hardware,counters=4,bts=on");
    assert!(snapshot.cpus() == 1 && snapshot.pmu(0).is_some());

    let with = |text: &str| snapshot.vpmu(Some(&text.parse().unwrap()));
    assert!(
        with("model=intel,source=clock")
            .unwrap()
            .unwrap()
            .to_string()
            .contains("source=clock")
    );
    assert!(matches!(with("counters=2"), Err(Error::Differs(..))));
}

#[test]
fn any_damage_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let whole = [STATE, MEMORY, KERNEL]
        .map(|name| (name, fs::read(Path::new(FIXTURE).join(name)).unwrap()));
    let write = |name, bytes: &[u8]| fs::write(folder.path().join(name), bytes).unwrap();
    whole.iter().for_each(|(name, bytes)| write(name, bytes));
    for (name, bytes) in &whole {
        for at in (0..40).chain((40..bytes.len()).step_by(509)) {
            let mut flipped = bytes.clone();
            flipped[at] ^= 0x10;
            for damaged in [&flipped, &bytes[..at]] {
                write(name, damaged);
                assert!(
                    matches!(load(folder.path()), Err(Error::Damaged(..))),
                    "{name} at {at}"
                );
            }
        }
        write(name, bytes);
    }
    write(&STATE, b"tallyvm snapshot 2 whatever\n");
    assert!(matches!(load(folder.path()), Err(Error::Version(2))));
}

#[test]
fn a_folder_appears_whole_or_not_at_all() {
    let (folder, file) = (tempfile::tempdir().unwrap(), tempfile::tempfile().unwrap());
    let (path, size) = (folder.path().join("new"), (3 << 20) + 5);
    file.write_all_at(b"first", 4090).unwrap();
    file.write_all_at(b"last.", size - 5).unwrap();
    let mut bytes = Vec::new();
    let fingerprint = Stream(&mut bytes).copy(KERNEL, &file, size).unwrap();
    Stream(&mut bytes).tell(&Piece::End).unwrap();

    for cut in [0, 100, bytes.len() - 1] {
        let outcome = receive(&mut &bytes[..cut], Destination::new(&path).unwrap());
        assert!(matches!(outcome, Err(Error::BrokenOff(_))));
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
    }
    let destination = Destination::new(&path).unwrap();
    assert!(matches!(Destination::new(&path), Err(Error::Busy(_))));
    receive(&mut &*bytes, destination).unwrap();
    assert!(matches!(Destination::new(&path), Err(Error::Occupied(_))));

    // Without its holes.
    let dense = folder.path().join("dense");
    fs::write(&dense, fs::read(path.join(KERNEL)).unwrap()).unwrap();
    assert!(contents::fingerprint(&File::open(dense).unwrap(), size).unwrap() == fingerprint);
}

#[test]
fn a_vm_cannot_choose_the_names_of_files() {
    let (folder, mut bytes) = (tempfile::tempdir().unwrap(), Vec::new());
    Stream(&mut bytes)
        .tell(&Piece::File("../state".into(), 1))
        .unwrap();
    assert!(
        receive(
            &mut &*bytes,
            Destination::new(&folder.path().join("new")).unwrap()
        )
        .is_err()
    );
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}

#[test]
fn a_host_may_have_more_features_but_not_fewer() {
    let with = |ebx| {
        Cpuid(vec![Leaf {
            function: 7,
            index: Some(0),
            ebx,
            ..Leaf::default()
        }])
    };
    assert_eq!(features::lack(&with(0b01), &with(0b11)), None);
    assert!(
        features::lack(&with(0b11), &with(0b01))
            .unwrap()
            .contains("0x7.0, EBX & 0x2")
    );
}
