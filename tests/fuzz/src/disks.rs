//! Disk images, and the file systems in them.

use std::process::Command;
use std::rc::Rc;
use std::{fs, io};

use vpmu_disk::{Device, Kernel};

use crate::files::scratch;

/// The file `image` that `script` makes.
fn made_by(script: &str) -> Vec<u8> {
    let (folder, script) = (scratch(), format!("PATH=$PATH:/sbin:/usr/sbin; {script}"));
    let mut shell = Command::new("sh");
    let output = shell
        .args(["-ec", &script])
        .current_dir(&folder)
        .output()
        .unwrap();
    assert!(output.status.success(), "{script}: {output:?}");
    fs::read(folder.path().join("image")).unwrap()
}

pub(crate) fn qcow2_images() -> Vec<Vec<u8>> {
    let convert =
        "seq 999 > base; truncate -s 256K base; qemu-img convert -O qcow2 -o cluster_size=512";
    let options = [
        "",
        "-c",
        "-o compat=0.10",
        "-o refcount_bits=1",
        "-B base -F raw",
    ];
    options
        .map(|more| made_by(&format!("{convert} {more} base image")))
        .into()
}

pub(crate) fn qcow2(input: &[u8]) {
    let folder = scratch();
    let (image, base) = (folder.path().join("image"), folder.path().join("base"));
    fs::write(&image, input).unwrap();
    fs::write(&base, [1; 4096]).unwrap();
    tallyvm_machine::fuzzing::qcow2(&image);
    assert_eq!(fs::read(base).unwrap(), [1; 4096]);
}

/// Without checksums, which would turn nearly every change away.
pub(crate) fn ext4_images() -> Vec<Vec<u8>> {
    let make = "truncate -s 65K image; mkdir -p tree/boot tree/bin; seq 5000 > tree/boot/vmlinuz-1; ln -s vmlinuz-1 tree/boot/initrd-1
        mke2fs -qF -d tree -b 1024 -N 16 -O ^metadata_csum,^has_journal,^resize_inode";
    let in_a_partition = r"-t ext4 -E offset=512 image 64
        printf '\1' | dd of=image bs=1 seek=454 conv=notrunc; printf '\125\252' | dd of=image bs=1 seek=510 conv=notrunc";
    let ends = ["-t ext4 image 64", "-t ext2 image 64", in_a_partition];
    ends.map(|end| made_by(&format!("{make} {end}"))).into()
}

struct InMemory(Vec<u8>);

impl Device for InMemory {
    fn read_exact_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        io::Read::read_exact(
            &mut self.0.get(offset as usize..).unwrap_or_default(),
            bytes,
        )
    }
}

pub(crate) fn ext4(input: &[u8]) {
    let kernel = Kernel::find(Rc::new(InMemory(input.into())));
    let _ = kernel.and_then(|kernel| kernel.copy_to(io::sink(), io::sink()));
}

#[test]
fn the_seeds_have_a_kernel() {
    for image in ext4_images() {
        let (kernel, mut copy) = (Kernel::find(Rc::new(InMemory(image))).unwrap(), Vec::new());
        assert!(kernel.root.is_some() && kernel.copy_to(io::sink(), &mut copy).unwrap());
        assert!(copy.starts_with(b"1\n2\n") && copy.ends_with(b"\n5000\n"));
    }
}
