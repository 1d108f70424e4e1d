//! Why a kernel, a disk or a tap cannot be used.

use std::io;
use std::path::PathBuf;

/// Why a kernel cannot be booted.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message says it")]
pub enum BootError {
    #[error("cannot read the {what} {}: {cause}", path.display())]
    Unreadable {
        what: &'static str,
        path: PathBuf,
        cause: io::Error,
    },
    #[error(
        "the kernel {} is truncated: it has {has} bytes and needs at least {needs}; \
         copy or build it again",
        path.display()
    )]
    Truncated { path: PathBuf, has: u64, needs: u64 },
    #[error(
        "{} is not a kernel that tallyvm can boot: {why}; give an x86-64 bzImage or ELF kernel, \
         or a multiboot one",
        path.display()
    )]
    Foreign { path: PathBuf, why: &'static str },
    #[error("the kernel and its initrd need {needs} MiB below 3 GiB")]
    NoRoom { needs: u64 },
    #[error("the kernel's command line has {length} bytes, and the limit is {limit}")]
    LongCmdline { length: usize, limit: usize },
}

/// Why a file cannot be a disk.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message says it")]
pub enum DiskError {
    #[error("cannot open the disk {}: {cause}; {remedy}", path.display())]
    Open {
        path: PathBuf,
        cause: io::Error,
        remedy: &'static str,
    },
    #[error("the disk {} is in use; end the VM that has it, or add `,ro` or `,ephemeral` for both", .0.display())]
    InUse(PathBuf),
    #[error("the disk {} is a {} image; make it raw with `qemu-img convert -O raw`, or add `,format=raw` if a guest has only made it look like one", .0.display(), .1)]
    NotRaw(PathBuf, &'static str),
    #[error("the disk {} is empty; give it a size, as with `truncate -s 1G`", .0.display())]
    Empty(PathBuf),
    #[error("the disk {} is a qcow2 image; add `,format=qcow2`, or `,format=raw` if a guest has only made it look like one", .0.display())]
    Unnamed(PathBuf),
    #[error("{0:?} is not a qcow2 image; `qemu-img info` shows its format")]
    NotQcow2(PathBuf),
    #[error(
        "cannot read the image {0:?}: {1}; copy it again, repair it with `qemu-img check -r all`, \
         or make a plain one with `qemu-img convert -O qcow2`"
    )]
    Damaged(PathBuf, String),
    #[error("the image {0:?} {1}; make a plain one with `qemu-img convert -O qcow2`")]
    Unsupported(PathBuf, &'static str),
    #[error("cannot use {1:?}, the backing file of {0:?}: {2}")]
    Backing(PathBuf, String, String),
    #[error("cannot keep an ephemeral disk's writes in {}: {}; set TMPDIR to a folder with room", .0.display(), .1)]
    Overlay(PathBuf, io::Error),
}

/// Why a tap cannot be used.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message says it")]
pub enum TapError {
    #[error(
        "cannot use the tap {0:?}: {1}; make one with `sudo ip tuntap add NAME mode tap user $USER`"
    )]
    Unusable(String, &'static str),
    #[error("the tap {0:?} is in use; end the VM that has it, or make another")]
    InUse(String),
    #[error("cannot use the tap {0:?} through /dev/net/tun: {1}; run `sudo modprobe tun`")]
    Host(String, io::Error),
}
