//! Reads the kernel on a guest's disk, for `--kernel-from-disk`.
//!
//! The guest wrote that file system. So a child reads it, in a disk thread's jail and with limits
//! on its memory and time.

use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Context, anyhow, ensure};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::wait::waitpid;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tallyvm_machine::{Disk, KernelKind};
use vpmu_disk::{Kernel, KernelError};

use super::Args;
use crate::process;
use crate::text::inert;

const MOST_MEMORY: u64 = 512 << 20;
const SECONDS_TO_COPY: u64 = 60;
const SECONDS_TO_LOOK: u64 = 2;

/// Copies of a disk's kernel and initramfs, in memory.
pub(super) struct DiskKernel {
    image: File,
    initramfs: Option<File>,
    /// The kernel's argument that names the root, unless the user has given it.
    pub(super) root: Option<String>,
}

impl DiskKernel {
    /// The process must have no other thread yet.
    pub(super) fn read(disk: &Disk, args: &Args) -> anyhow::Result<Self> {
        let read = || {
            let (image, initramfs) = (in_memory()?, in_memory()?);
            let (version, root, has_initramfs) = in_a_child(disk, args, SECONDS_TO_COPY, |it| {
                let (version, root) = (it.version.clone(), it.root.clone());
                Ok((version, root, it.copy_to(&image, &initramfs)?))
            })?;
            let version = inert(&version);
            log::debug!("the disk has Linux {version}");
            ensure!(
                KernelKind::probe(&path_of(&image)).is_ok_and(|kind| kind.is_linux()),
                "its vmlinuz-{version} is not a whole Linux kernel for x86-64"
            );
            let words = args.append.iter().flat_map(|it| it.split_whitespace());
            let root = match words.into_iter().any(|word| word.starts_with("root=")) {
                true => None,
                // Linux itself cannot find a root by its UUID.
                false => Some(root.filter(|_| has_initramfs).context(
                    "it has no initramfs or no ext4 root; name the root, as in --append root=/dev/vda1",
                )?),
            };
            Ok(Self {
                root: root.map(|uuid| format!("root=UUID={uuid}")),
                initramfs: has_initramfs.then_some(initramfs),
                image,
            })
        };
        read().map_err(|error: anyhow::Error| {
            let path = disk.path().display();
            anyhow!("cannot boot the kernel of {path}: {error}; without --kernel-from-disk, tallyvm's own boots")
        })
    }

    pub(super) fn image(&self) -> PathBuf {
        path_of(&self.image)
    }

    pub(super) fn initramfs(&self) -> Option<PathBuf> {
        self.initramfs.as_ref().map(path_of)
    }
}

/// Tells the user of a kernel on the disk that will not boot. The process must have no other thread yet.
pub(super) fn mention(disk: &Disk, args: &Args) {
    if let Ok(version) = in_a_child(disk, args, SECONDS_TO_LOOK, |it| Ok(it.version)) {
        let version = inert(&version);
        log::info!("the disk's own Linux {version} is ignored; --kernel-from-disk boots that");
    }
}

fn in_memory() -> io::Result<File> {
    Ok(memfd_create("from the disk", MFdFlags::MFD_CLOEXEC)?.into())
}

/// A profiler opens it too.
fn path_of(file: &File) -> PathBuf {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()).into()
}

struct Device(Disk);

impl vpmu_disk::Device for Device {
    fn read_exact_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        self.0.read_exact_at(bytes, offset)
    }
}

fn in_a_child<T: Serialize + DeserializeOwned>(
    disk: &Disk,
    args: &Args,
    seconds: u64,
    work: impl FnOnce(Kernel) -> Result<T, KernelError>,
) -> anyhow::Result<T> {
    let mut answer = in_memory()?;
    let Some(child) = process::fork()? else {
        let work = || {
            for (resource, most) in [
                (Resource::RLIMIT_CPU, seconds),
                (Resource::RLIMIT_DATA, MOST_MEMORY),
                (Resource::RLIMIT_CORE, 0),
            ] {
                // It fails where the limit is lower already.
                let _ = setrlimit(resource, most, most);
            }
            // The parent explains a crash.
            nix::unistd::dup2_stderr(File::open("/dev/null")?)?;
            if !args.no_jail {
                tallyvm_jail::enter(tallyvm_jail::Role::Disk)?;
            }
            anyhow::Ok(Kernel::find(Rc::new(Device(disk.clone()))).and_then(work)?)
        };
        let _ = serde_json::to_writer(&answer, &work().map_err(|error| error.to_string()));
        std::process::exit(0)
    };
    while waitpid(child, None) == Err(nix::Error::EINTR) {}
    answer.rewind()?;
    let outcome: Result<T, String> = serde_json::from_reader(io::BufReader::new(answer))
        .ok()
        .context(
            "reading its file system took too much time or memory, or failed; check it with e2fsck",
        )?;
    outcome.map_err(|reason| anyhow!(inert(&reason)))
}
