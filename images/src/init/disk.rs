//! Finds the root on the first disk, lends it the kernel's modules, and starts its init.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use nix::mount::{MsFlags, umount};

use super::root::{FileSystem, Root, Tag, UnsupportedRoot};
use super::system::{self, NEW_ROOT, mount, mount_new};
use super::{BOOT_DISK, Error, MODULES, PATH, Step};
use crate::kernel::modules;
use crate::modules_disk::SERIAL;

const FIRST_DISK: &str = "vda";
const LENT: &str = "/lent";

/// The words of the kernel's command line, without their quotes.
pub(super) struct Arguments(Vec<String>);

impl Arguments {
    fn new(line: &str) -> Self {
        let mut is_quoted = false;
        let words = line.split(|character: char| {
            is_quoted ^= character == '"';
            character.is_whitespace() && !is_quoted
        });
        // Those after `--` are init's.
        let own = words.take_while(|&word| word != "--");
        Self(own.map(|word| word.replace('"', "")).collect())
    }

    fn value(&self, name: &str) -> Option<&str> {
        (self.0.iter().rev()).find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
    }

    fn root(&self) -> Result<Option<Root>, UnsupportedRoot> {
        self.value("root").map(str::parse).transpose()
    }

    fn is_read_only(&self) -> bool {
        let mode = self.0.iter().rfind(|word| *word == "ro" || *word == "rw");
        mode.is_some_and(|mode| mode == "ro")
    }
}

/// Refuses the kernel arguments whose `root=` the init would refuse, before anything boots.
pub fn check_root(arguments: &str) -> Result<(), UnsupportedRoot> {
    Arguments::new(arguments).root().map(drop)
}

/// Returns only if it fails.
pub(super) fn boot() -> Result<(), Error> {
    system::mount_early()?;
    system::load_modules()?;
    let arguments = mount_root()?;
    // They are in RAM.
    let _ = (fs::remove_file(PATH), fs::remove_dir_all(MODULES));
    system::switch_root()?;

    let init = arguments.value("init").unwrap_or("/sbin/init");
    let (variable, _) = BOOT_DISK.split_once('=').unwrap_or_default();
    let error = Command::new(init)
        .args(env::args_os().skip(1))
        .env_remove(variable)
        .exec();
    Err(error).step(format_args!(
        "run the disk's {init} (install an init, or give a command after `--`)"
    ))
}

/// Mounts it at [`NEW_ROOT`].
pub(super) fn mount_root() -> Result<Arguments, Error> {
    mount_new("proc", "/proc", "")?;
    let read = |path| fs::read_to_string(path).step(format_args!("read {path}"));
    let arguments = Arguments::new(&read("/proc/cmdline")?);
    let modules = Path::new("modules").join(read("/proc/sys/kernel/osrelease")?.trim());
    umount("/proc").step("unmount /proc")?;

    let is_ours = |disk: &String| attribute(disk, "serial") == SERIAL;
    let lender = names_in("/sys/block").into_iter().find(is_ours);
    if let Some(disk) = &lender {
        mount(
            &format!("/dev/{disk}"),
            "ext4",
            LENT.as_ref(),
            MsFlags::MS_RDONLY | MsFlags::MS_NOSUID,
            "",
        )?;
    }
    let lent = Path::new(LENT).join(&modules);

    let mut devices = names_in("/sys/class/block");
    let candidates = match arguments
        .root()
        .map_err(io::Error::other)
        .step("find the root")?
    {
        Some(Root::Device(name)) => vec![name],
        Some(Root::Tagged(tag, wanted)) => {
            devices.retain(|name| Some(name) != lender.as_ref());
            vec![find(tag, &wanted, &devices).step(format_args!("find root={tag}={wanted}"))?]
        }
        None => {
            devices.retain(|name| name.starts_with(FIRST_DISK));
            devices
        }
    };
    let mut outcome = Err(io::Error::other(
        "it has no ext4, xfs, btrfs, erofs or squashfs with a /sbin or /bin; \
         make one with `mkfs.ext4 -d FOLDER`, or name another with --append root=/dev/NAME",
    ))
    .step("find a root on the disk");
    for name in candidates {
        match try_root(&name, &arguments, &lent) {
            Ok(true) => {
                return lender
                    .map_or(Ok(()), |_| lend(&modules))
                    .map(|()| arguments);
            }
            Ok(false) => {}
            Err(error) => outcome = Err(error),
        }
    }
    outcome
}

/// Leaves the disk clean, as far as the command's last processes let it.
pub(super) fn put_away() {
    nix::unistd::sync();
    let _ = mount(
        "",
        "",
        "/".as_ref(),
        MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY,
        "",
    );
}

fn names_in(folder: &str) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names =
        Vec::from_iter(entries.filter_map(|entry| entry.file_name().into_string().ok()));
    names.sort();
    names
}

fn attribute(device: &str, name: &str) -> String {
    let text = fs::read_to_string(format!("/sys/class/block/{device}/{name}"));
    text.unwrap_or_default().trim().into()
}

/// The only one of `devices` that has this name.
fn find(tag: Tag, wanted: &str, devices: &[String]) -> io::Result<String> {
    let open = |name: &str| fs::File::open(format!("/dev/{name}")).ok();
    let value_of = |name: &String| {
        let number = attribute(name, "partition");
        let disk = name.strip_suffix(&number).and_then(open);
        let value = tag.of(&open(name)?, disk.as_ref().zip(number.parse().ok()))?;
        Some((name.clone(), value))
    };
    let (matching, others): (Vec<_>, Vec<_>) =
        (devices.iter().filter_map(value_of)).partition(|(_, value)| tag.matches(value, wanted));
    let list = |devices: &[(String, String)]| {
        let each = devices
            .iter()
            .map(|(name, value)| format!("/dev/{name} has {value:?}"));
        Vec::from_iter(each).join(", ")
    };
    Err(io::Error::other(match &matching[..] {
        [(name, _)] => return Ok(name.clone()),
        [] if others.is_empty() => format!("no disk or partition has a {tag}; name it otherwise"),
        [] => format!(
            "no disk or partition has it: {}; name one of those",
            list(&others)
        ),
        several => format!("{}; name one with root=/dev/NAME", list(several)),
    }))
}

/// Returns whether the device has a root, which is then mounted.
fn try_root(name: &str, arguments: &Arguments, modules: &Path) -> Result<bool, Error> {
    let device = format!("/dev/{name}");
    let file = fs::File::open(&device).step(format_args!("open {device}"))?;
    let Some(&FileSystem { name: kind, .. }) = FileSystem::on(&file) else {
        return Ok(false);
    };
    if kind != "ext4" {
        // Some are there already. Mounting says if any is missing.
        for module in modules::for_file_system(modules, kind).unwrap_or_default() {
            let _ = nix::kmod::init_module(&module.contents, c"");
        }
    }
    let mut flags = MsFlags::empty();
    flags.set(
        MsFlags::MS_RDONLY,
        arguments.is_read_only() || attribute(name, "ro") == "1",
    );
    mount(
        &device,
        kind,
        NEW_ROOT.as_ref(),
        flags,
        arguments.value("rootflags").unwrap_or_default(),
    )?;
    let has_folder = |name| Path::new(NEW_ROOT).join(name).symlink_metadata().is_ok();
    let is_root = has_folder("sbin") || has_folder("bin");
    if !is_root {
        umount(NEW_ROOT).step(format_args!("unmount {device}"))?;
    }
    Ok(is_root)
}

/// Shows the root our `modules`, unless it has its own. All that stays on it is an empty folder.
fn lend(modules: &Path) -> Result<(), Error> {
    let root = Path::new(NEW_ROOT);
    // An absolute link would lead out of the new root.
    let lib: PathBuf = match root.join("lib").is_symlink() {
        true => root.join("usr/lib"),
        false => root.join("lib"),
    };
    let (ours, theirs) = (Path::new(LENT).join(modules), lib.join(modules));
    if theirs.join("modules.dep").exists() {
        return Ok(());
    }
    if fs::create_dir_all(&theirs).is_ok() {
        return mount(&ours.to_string_lossy(), "", &theirs, MsFlags::MS_BIND, "");
    }
    // The root is read-only. It may do without them.
    let layers = format!("lowerdir={}:{LENT}", lib.display());
    let _ = mount("overlay", "overlay", &lib, MsFlags::MS_RDONLY, &layers);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_word_wins() {
        let arguments =
            Arguments::new("ro root=/dev/a rootflags=x=1 root=LABEL=\"b c\" rw -- ro\n");
        let values = ["root", "rootflags", "init"].map(|name| arguments.value(name));
        assert_eq!(values, [Some("LABEL=b c"), Some("x=1"), None]);
        assert!(!arguments.is_read_only());
    }
}
