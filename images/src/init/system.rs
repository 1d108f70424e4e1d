//! The guest's modules, file systems and kernel settings.

use std::fs::{self, DirBuilder, File, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, chown, chroot, symlink};
use std::path::Path;
use std::{env, io};

use nix::kmod::{ModuleInitFlags, finit_module};
use nix::mount::MsFlags;
use nix::unistd;

use super::{Error, MODULES, Step};
use crate::layout::{Mount, ROOT_TAG};
use crate::session::Plan;
use crate::session::frame::Launch;
use crate::sys;

pub(super) const NEW_ROOT: &str = "/guest";

/// perf is unrestricted, and does not lower its sample rate because handlers are slow.
const SYSCTLS: [(&str, &str); 3] = [
    ("kernel.perf_event_paranoid", "-1"),
    ("kernel.kptr_restrict", "0"),
    ("kernel.perf_cpu_time_max_percent", "0"),
];

const MOST_FILES: &str = "2147483584";

/// Mounts what it takes to find the port.
pub(super) fn mount_early() -> Result<(), Error> {
    mount_new("devtmpfs", "/dev", "")?;
    mount_new("sysfs", "/sys", "")
}

pub(super) fn load_modules() -> Result<(), Error> {
    let listing = fs::read_dir(MODULES).step("list the modules")?;
    let mut modules: Vec<_> = listing.flatten().map(|entry| entry.path()).collect();
    modules.sort();
    modules.iter().try_for_each(|path| {
        let load = |file| Ok(finit_module(file, c"", ModuleInitFlags::empty())?);
        (File::open(path).and_then(load)).step(format_args!("load {}", path.display()))
    })
}

/// Leaves this process in the command's folder, in a guest that is ready for it.
pub(super) fn prepare(launch: &Launch) -> Result<(), Error> {
    let plan = &launch.plan;
    match plan.is_on_disk {
        true => super::disk::mount_root().map(drop)?,
        false => mount_overlay()?,
    }
    switch_root()?;
    mount_kernel_folders(plan)?;
    tune(launch)?;
    for folder in plan
        .hidden
        .iter()
        .filter(|folder| Path::new(folder).is_dir())
    {
        mount_new("tmpfs", folder, "mode=755")?;
    }
    // Mounted after the switch, so that links in a mount point resolve as the command sees them.
    for share in &plan.mounts {
        mount_share(&share.tag, &share.path, share.writable)?;
    }
    for link in &plan.symlinks {
        (link.path.parent().map_or(Ok(()), fs::create_dir_all))
            .and_then(|()| symlink(&link.target, &link.path))
            .step(format_args!("make the link {}", link.path.display()))?;
    }
    make_runtime_folder(plan)?;
    if let Some(folder) = &launch.setup.modules {
        show_modules(&folder.to_string_lossy());
    }
    (launch.setup.network.iter()).try_for_each(super::network::configure)?;
    env::set_current_dir(&plan.cwd).step(format_args!("enter {}", plan.cwd.display()))
}

/// A guest that cannot see the folder does without.
fn show_modules(folder: &str) {
    if let Ok(kernel) = nix::sys::utsname::uname() {
        let at = Path::new("/lib/modules").join(kernel.release());
        let _ = mount(folder, "", &at, MsFlags::MS_BIND, "");
    }
}

/// Hands the host whatever is still dirty in the writable shares.
pub(super) fn sync(mounts: &[Mount]) -> Result<(), Error> {
    for mount in mounts.iter().filter(|mount| mount.writable) {
        // The command may have unmounted it, which syncs it too.
        if let Ok(folder) = File::open(&mount.path) {
            unistd::syncfs(folder).step(format_args!("sync {}", mount.path.display()))?;
        }
    }
    Ok(())
}

/// Mounts an overlay on the host's root as the new one.
fn mount_overlay() -> Result<(), Error> {
    mount_share(ROOT_TAG, "/host".as_ref(), false)?;
    mount_new("tmpfs", "/scratch", "")?;
    for folder in ["/scratch/upper", "/scratch/work"] {
        fs::create_dir(folder).step("make the overlay's folders")?;
    }
    // Without redirect_dir, renaming one of the host's folders fails. Without index, a file with
    // several links gets another inode number when it is copied up, as a further link makes it.
    let layers =
        "lowerdir=/host,upperdir=/scratch/upper,workdir=/scratch/work,redirect_dir=on,index=on";
    mount_new("overlay", NEW_ROOT, layers)
}

pub(super) fn switch_root() -> Result<(), Error> {
    // The initramfs cannot be pivoted away, and a bare chroot forbids user namespaces.
    let move_mount = |from: &str, to: &str| {
        fs::create_dir_all(to)?;
        io::Result::Ok(nix::mount::mount(
            Some(from),
            to,
            None::<&str>,
            MsFlags::MS_MOVE,
            None::<&str>,
        )?)
    };
    env::set_current_dir(NEW_ROOT).step("enter the new root")?;
    move_mount("/dev", "dev").step("move /dev")?;
    move_mount("/sys", "sys").step("move /sys")?;
    move_mount(".", "/").step("move the new root")?;
    chroot(".").step("switch to the new root")
}

fn mount_kernel_folders(plan: &Plan) -> Result<(), Error> {
    mount_new("proc", "/proc", "")?;
    mount_new("tmpfs", "/run", "mode=755")?;
    mount_new("tmpfs", "/dev/shm", "mode=1777")?;
    mount_new("devpts", "/dev/pts", "gid=5,mode=620,ptmxmode=666")?;
    for (name, target) in [
        ("fd", ""),
        ("stdin", "/0"),
        ("stdout", "/1"),
        ("stderr", "/2"),
    ] {
        symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}")).step("fill /dev")?;
    }
    // As udev would have it, for a user in the kvm group.
    for device in ["/dev/kvm", "/dev/fuse", "/dev/net/tun", "/dev/vpmu-host"] {
        let _ = fs::set_permissions(device, Permissions::from_mode(0o666));
    }
    // A kernel may be built without these. perf reads tracepoints through the user's group.
    let readable = format!("gid={},mode=755", plan.user.gid);
    let _ = mount_new("debugfs", "/sys/kernel/debug", "mode=755");
    let _ = mount_new("tracefs", "/sys/kernel/tracing", &readable);
    let _ = mount_new("cgroup2", "/sys/fs/cgroup", "");
    Ok(())
}

fn tune(launch: &Launch) -> Result<(), Error> {
    let plan = &launch.plan;
    unistd::sethostname(&plan.hostname).step("set the host name")?;
    sys::raise_interface("lo").step("bring up the loopback interface")?;
    // No limit on open files can be higher. systemd sets this too.
    fs::write("/proc/sys/fs/nr_open", MOST_FILES).step("raise fs.nr_open")?;

    // The plan's go first: the sample rate cannot be set once perf_cpu_time_max_percent is 0.
    let path = |name: &str| Path::new("/proc/sys").join(name.replace('.', "/"));
    for (name, value) in &plan.sysctls {
        fs::write(path(name), value).step(format_args!("set {name} to {value}"))?;
    }
    for (name, value) in SYSCTLS {
        if !plan.sysctls.iter().any(|(planned, _)| planned == name) {
            set_if_present(&path(name), value)?;
        }
    }
    // An NMI handler whose MSR accesses exit is slow, and the kernel would log each new record.
    // A locked-down kernel refuses this, at no cost but those lines.
    let _ = set_if_present(
        "/sys/kernel/debug/x86/nmi_longest_ns".as_ref(),
        "10000000000",
    );
    // Lets a VMM in the lab have huge pages: faulting its guest in page by page takes seconds.
    set_if_present(
        "/sys/kernel/mm/transparent_hugepage/shmem_enabled".as_ref(),
        "advise",
    )?;
    if !launch.user_rdpmc {
        set_if_present("/sys/bus/event_source/devices/cpu/rdpmc".as_ref(), "0")?;
    }
    Ok(())
}

fn set_if_present(path: &Path, value: &str) -> Result<(), Error> {
    match path.exists() {
        true => fs::write(path, value).step(format_args!("write {}", path.display())),
        false => Ok(()),
    }
}

/// The environment may name a folder that the fresh /run lacks.
fn make_runtime_folder(plan: &Plan) -> Result<(), Error> {
    let make = |folder: &Path| -> io::Result<()> {
        folder.parent().map_or(Ok(()), fs::create_dir_all)?;
        DirBuilder::new().mode(0o700).create(folder)?;
        chown(folder, Some(plan.user.uid), Some(plan.user.gid))
    };
    (plan.var("XDG_RUNTIME_DIR").map(Path::new))
        .filter(|folder| folder.starts_with("/run") && !folder.exists())
        .map_or(Ok(()), make)
        .step("make XDG_RUNTIME_DIR")
}

pub(super) fn mount_new(kind: &str, at: &str, options: &str) -> Result<(), Error> {
    mount(kind, kind, at.as_ref(), MsFlags::empty(), options)
}

fn mount_share(tag: &str, at: &Path, writable: bool) -> Result<(), Error> {
    let mut flags = MsFlags::MS_NODEV;
    flags.set(MsFlags::MS_RDONLY, !writable);
    mount(tag, "virtiofs", at, flags, "")
}

pub(super) fn mount(
    source: &str,
    kind: &str,
    at: &Path,
    flags: MsFlags,
    options: &str,
) -> Result<(), Error> {
    let options = Some(options).filter(|options| !options.is_empty());
    let attach = |()| {
        Ok(nix::mount::mount(
            Some(source),
            at,
            Some(kind),
            flags,
            options,
        )?)
    };
    // A file may be the mount point.
    let made = if at.is_file() {
        Ok(())
    } else {
        fs::create_dir_all(at)
    };
    (made.and_then(attach)).step(format_args!("mount {source} on {}", at.display()))
}
