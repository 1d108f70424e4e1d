//! Images that qemu-img makes, and checks afterwards.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use super::*;

const SIZE: usize = 4 << 20;

/// Has `base.raw`, of which the first half is data.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(TempDir::new().unwrap());
        let mut random = fastrand::Rng::with_seed(1);
        let mut bytes = Vec::from_iter((0..SIZE / 2).map(|_| random.u8(..16)));
        bytes.resize(SIZE, 0);
        fs::write(folder.0.path().join("base.raw"), bytes).unwrap();
        folder
    }

    fn sh(&self, script: &str) {
        let mut shell = Command::new("sh");
        let output = shell
            .args(["-ec", script])
            .current_dir(&self.0)
            .output()
            .unwrap();
        assert!(output.status.success(), "{script}: {output:?}");
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }

    fn open(&self, name: &str, access: DiskAccess) -> Result<Disk> {
        let format = (!name.ends_with(".raw")).then_some(DiskFormat::Qcow2);
        let options = DiskOptions {
            format,
            access,
            allows_any_backing: false,
        };
        Disk::open_with(&self.0.path().join(name), options)
    }
}

/// Makes the same random writes to both, and compares them.
fn scribble(disk: &Disk, model: &mut [u8], seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    for _ in 0..20 {
        let (start, length) = (random.usize(..SIZE / 512 - 300), random.usize(1..300));
        let bytes = &mut model[start * 512..][..length * 512];
        bytes.fill(random.u8(..));
        disk.backend.write_bytes(bytes, start as u64 * 512).unwrap();
    }
    let mut found = vec![1; SIZE];
    disk.read_exact_at(&mut found, 0).unwrap();
    assert!(found == model);
}

#[test]
fn synced_writes_are_in_the_image_without_its_being_closed() {
    for (seed, make) in (0..).zip([
        "qemu-img convert -O qcow2 base.raw top",
        "qemu-img convert -O qcow2 -o compat=0.10 base.raw top",
        "qemu-img convert -O qcow2 -c base.raw top",
        "qemu-img convert -O qcow2 base.raw top; qemu-img snapshot -c old top",
        "qemu-img create -f qcow2 -o cluster_size=512 -b base.raw -F raw top",
        "mkdir a; qemu-img create -f qcow2 -b ../base.raw -F raw a/b; qemu-img create -f qcow2 -b a/b -F qcow2 top",
    ]) {
        let folder = Folder::new();
        folder.sh(make);
        let (base, disk) = (folder.read("base.raw"), folder.open("top", DiskAccess::Writable).unwrap());
        let mut model = base.clone();
        scribble(&disk, &mut model, seed);
        disk.backend.sync().unwrap();
        folder.sh("qemu-img check top; qemu-img convert -O raw top after");
        assert!(folder.read("after") == model && folder.read("base.raw") == base, "{make}");

    }
}

/// What the file has after each write is what SIGKILL would leave.
#[test]
fn unsynced_writes_corrupt_nothing() {
    for options in [
        "compat=0.10",
        "refcount_bits=1",
        "refcount_bits=4",
        "refcount_bits=64",
    ] {
        let folder = Folder::new();
        folder.sh(&format!(
            "qemu-img create -f qcow2 -o cluster_size=512,{options} top 64M"
        ));
        let disk = folder.open("top", DiskAccess::Writable).unwrap();
        for (index, sectors) in (0..).zip([1, 3, 200, 60, 2000, 1, 3000, 5]) {
            (disk
                .backend
                .write_bytes(&vec![1; sectors * 512], index << 22))
            .unwrap();
            // Status 3 is for clusters that are only leaked.
            folder.sh("qemu-img check top || [ $? = 3 ]");
        }
        disk.backend.sync().unwrap();
        folder.sh("qemu-img check top");
    }
}

#[test]
fn ephemeral_disks_share_an_image_and_leave_it_unchanged() {
    let folder = Folder::new();
    folder.sh("qemu-img convert -O qcow2 base.raw image");
    for name in ["base.raw", "image"] {
        let before = folder.read(name);
        let disks = [1, 2, 3].map(|seed| (folder.open(name, DiskAccess::Ephemeral).unwrap(), seed));
        assert!(folder.open(name, DiskAccess::Writable).is_err());
        for (disk, seed) in disks {
            scribble(&disk, &mut folder.read("base.raw"), seed);
            disk.backend.write_back().unwrap();
        }
        assert!(folder.read(name) == before);
    }
}

#[test]
fn an_image_that_cannot_be_trusted_is_refused() {
    let create = "qemu-img create -f qcow2";
    let patch =
        |byte: &str, at: u32| format!("printf '{byte}' | dd of=top bs=1 seek={at} conv=notrunc");
    let cut = |options: &str| {
        format!("qemu-img convert {options} -O qcow2 base.raw top; truncate -s -200K top")
    };
    for (make, cause) in [
        (
            format!("{create} -u -b /etc/passwd -F raw top 1M"),
            "outside",
        ),
        (
            format!("ln -s /etc/passwd link; {create} -u -b link -F raw top 1M"),
            "outside",
        ),
        (format!("{create} -u -b gone -F raw top 1M"), "No such file"),
        (
            format!("mkfifo fifo; {create} -u -b fifo -F raw top 1M"),
            "neither a file",
        ),
        (
            format!("{create} -u -b top -F qcow2 other 1M; {create} -u -b other -F qcow2 top 1M"),
            "loop",
        ),
        (
            format!("{create} -u -b base.raw -F vmdk top 1M"),
            "does not guess",
        ),
        (
            format!("{create} -u -b base.raw -F qcow2 top 1M"),
            "not a qcow2",
        ),
        (
            format!("{create} -o data_file=data top 1M"),
            "external data file",
        ),
        (format!("{create} -o extended_l2=on top 1M"), "extended L2"),
        (
            format!("{create} top 1M; {}", patch("\\1", 35)),
            "encrypted",
        ),
        (format!("{create} top 1M; {}", patch("\\2", 79)), "corrupt"),
        (format!("{create} top 100T"), "64 TiB"),
        (cut(""), "truncated"),
        (cut("-c"), "truncated"),
    ] {
        let folder = Folder::new();
        folder.sh(&make);
        let refusal = folder
            .open("top", DiskAccess::ReadOnly)
            .err()
            .expect(&make)
            .to_string();
        assert!(refusal.contains(cause), "{make}: {refusal}");
    }
}
