//! Choosing the kernel that boots when none is named.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use super::package::{self, Extent};
use super::{Error, places};
use crate::apt;
use crate::cache::{self, Cache, Shelf};

/// Remembers which package is the default, since finding out may take the network.
const CHOICE: Shelf = Shelf {
    name: "default",
    keep: 1,
};
const CLOUD_KERNELS: [&str; 2] = ["linux-image-6.12-cloud-amd64", "linux-image-cloud-amd64"];

/// What the choice depends on.
struct Host<'a> {
    root: &'a Path,
    /// Of the running kernel.
    release: &'a str,
    has_apt: bool,
    /// Gives the image in a package.
    fetch: &'a dyn Fn(&str, Extent) -> Result<PathBuf, Error>,
}

/// The default kernel's bzImage.
pub(super) fn image(cache: &Cache) -> Result<PathBuf, Error> {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let host = Host {
        root: Path::new("/"),
        release: release.trim(),
        has_apt: apt::is_installed(),
        fetch: &|name, extent| package::image(cache, name, extent),
    };
    host.choose(cache)
}

impl Host<'_> {
    fn choose(&self, cache: &Cache) -> Result<PathBuf, Error> {
        match self.cloud_kernel(cache) {
            Ok(Some(image)) => Ok(image),
            Ok(None) => self.own_kernel(),
            // This is not remembered, so the cloud kernel takes over once it can be fetched.
            Err(error @ (Error::Download(..) | Error::Offline(_))) => match self.own_kernel() {
                Ok(image) => {
                    log::debug!("using {}, for this reason: {error}", image.display());
                    Ok(image)
                }
                Err(_) => Err(error),
            },
            Err(error) => Err(error),
        }
    }

    /// `None` if apt has none.
    fn cloud_kernel(&self, cache: &Cache) -> Result<Option<PathBuf>, Error> {
        if cache.find(CHOICE, "kernel").is_none() && (!self.has_apt || self.is_like_ubuntu()) {
            return Ok(None);
        }
        let entry = cache.find_or_build(CHOICE, "kernel", |folder| {
            let mut outcome = Ok(());
            for name in CLOUD_KERNELS {
                match (self.fetch)(name, Extent::Whole) {
                    Ok(_) => {
                        let noted = fs::write(folder.join("package"), name);
                        return Ok(noted.map_err(cache::Error::at(folder))?);
                    }
                    Err(Error::NoSuchPackage(_)) => {}
                    // With one broken repository, a package that does not exist fails like this.
                    Err(error @ Error::Download(..)) => outcome = Err(error),
                    Err(error) => return Err(error),
                }
            }
            outcome
        })?;
        let name = fs::read_to_string(entry.join("package")).ok();
        name.map(|name| (self.fetch)(&name, Extent::Whole))
            .transpose()
    }

    /// Ubuntu has no such packages, and its `perf` runs only on a release whose tools are installed.
    fn is_like_ubuntu(&self) -> bool {
        let text = fs::read_to_string(self.root.join("etc/os-release")).unwrap_or_default();
        (text.lines().filter_map(|line| line.split_once('=')))
            .any(|(name, value)| matches!(name, "ID" | "ID_LIKE") && value.contains("ubuntu"))
    }

    fn own_kernel(&self) -> Result<PathBuf, Error> {
        // An upgrade of Arch removes the running kernel.
        let release = match places::images(self.root, self.release).next() {
            Some(_) => self.release.into(),
            None => places::newest_release(self.root).unwrap_or_default(),
        };
        let mut images = places::images(self.root, &release).peekable();
        let first = images.peek().cloned();
        let first = first.ok_or_else(|| Error::NoHostKernel(self.release.into()))?;
        if let Some(image) = images.find(|image| File::open(image).is_ok()) {
            return Ok(image);
        }
        // Ubuntu's is for root alone, but anyone may download it. Its modules are readable.
        (self.fetch)(&format!("linux-image-{release}"), Extent::ImageOnly).map_err(|error| {
            log::debug!("no copy of {} can be had: {error}", first.display());
            Error::HostKernelUnreadable(first)
        })
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::io;
    use std::os::unix::fs::PermissionsExt;

    use nix::unistd::{Uid, setfsuid};
    use tempfile::TempDir;

    use super::*;

    const UBUNTU: &str = "6.8.0-51-generic";

    /// What apt answers for a package that is not on offer.
    #[derive(Clone, Copy)]
    enum Apt {
        Absent,
        Online,
        Offline,
    }

    struct Machine {
        root: TempDir,
        release: &'static str,
        asked: RefCell<Vec<String>>,
    }

    impl Machine {
        fn new(os: &str, release: &'static str, files: &[&str]) -> Self {
            // For this thread only. Root could read any file.
            setfsuid(Uid::from_raw(65534));
            let root = tempfile::tempdir().unwrap();
            for file in files.iter().chain(&["etc/os-release"]) {
                let path = root.path().join(file.replace('@', release));
                fs::create_dir_all(path.parent().unwrap()).unwrap();
                fs::write(path, os).unwrap();
            }
            let asked = RefCell::default();
            Self {
                root,
                release,
                asked,
            }
        }

        fn forbid(self, file: &str) -> Self {
            let path = self.root.path().join(file.replace('@', self.release));
            fs::set_permissions(path, PermissionsExt::from_mode(0o0)).unwrap();
            self
        }

        /// A file of the machine's, with `@` for the release, or a package's name.
        fn choose(&self, apt: Apt, offered: &[&str]) -> Result<String, Error> {
            let fetch = |name: &str, _| {
                self.asked.borrow_mut().push(name.into());
                let failure = apt::Error::Io("lists".into(), io::ErrorKind::TimedOut.into());
                match apt {
                    _ if offered.contains(&name) => Ok(name.into()),
                    Apt::Offline => Err(Error::Download(name.into(), failure)),
                    _ => Err(Error::NoSuchPackage(name.into())),
                }
            };
            let root = self.root.path();
            let host = Host {
                root,
                release: self.release,
                has_apt: !matches!(apt, Apt::Absent),
                fetch: &fetch,
            };
            let image = host.choose(&Cache::at(&root.join("cache")).unwrap())?;
            let image = image.strip_prefix(root).unwrap_or(&image);
            Ok(image.to_str().unwrap().replace(self.release, "@"))
        }

        fn modules(&self, image: &str) -> PathBuf {
            let root = self.root.path();
            let image = root.join(image.replace('@', self.release));
            let modules = places::modules(&image, self.release, std::iter::empty()).unwrap();
            modules.strip_prefix(root).unwrap().into()
        }
    }

    #[test]
    fn debian_testing_uses_its_own_kernel_until_it_can_fetch_one() {
        let files = [
            "usr/lib/modules/@/vmlinuz",
            "usr/lib/modules/@/modules.builtin",
        ];
        let debian = Machine::new("ID=debian", "7.3.8+deb14-amd64", &files);
        assert_eq!(debian.choose(Apt::Offline, &[]).unwrap(), files[0]);
        assert!(debian.modules(files[0]).ends_with(debian.release));
        // One repository is broken, and the others have a kernel.
        let cloud = CLOUD_KERNELS[1];
        assert_eq!(debian.choose(Apt::Offline, &[cloud]).unwrap(), cloud);
        assert_eq!(debian.choose(Apt::Online, &CLOUD_KERNELS).unwrap(), cloud);
    }

    #[test]
    fn a_container_without_a_network_blames_the_download() {
        let container = Machine::new("ID=debian", "6.1.0-9-amd64", &[]);
        let offline = container.choose(Apt::Offline, &[]);
        assert!(matches!(offline, Err(Error::Download(..))));
        let online = container.choose(Apt::Online, &[]);
        assert!(matches!(online, Err(Error::NoHostKernel(_))));
    }

    #[test]
    fn ubuntu_needs_no_network_for_a_readable_kernel() {
        let files = ["boot/vmlinuz-@", "boot/vmlinuz-6.8.0-60-generic"];
        let mint = Machine::new("ID=linuxmint\nID_LIKE=\"ubuntu debian\"", UBUNTU, &files);
        assert_eq!(mint.choose(Apt::Offline, &[]).unwrap(), files[0]);
        assert!(mint.asked.borrow().is_empty());
    }

    #[test]
    fn ubuntu_fetches_the_kernel_that_only_root_may_read() {
        let image = "boot/vmlinuz-@";
        let ubuntu = Machine::new("ID=ubuntu", UBUNTU, &[image]).forbid(image);
        let offline = ubuntu.choose(Apt::Offline, &[]);
        assert!(matches!(offline, Err(Error::HostKernelUnreadable(_))));
        let package = format!("linux-image-{UBUNTU}");
        let online = ubuntu.choose(Apt::Online, &[&package]);
        assert_eq!(online.unwrap(), "linux-image-@");
    }

    #[test]
    fn fedora_has_a_second_copy() {
        let files = ["boot/vmlinuz-@", "usr/lib/modules/@/vmlinuz"];
        let fedora = Machine::new("ID=fedora", "7.2.5-200.fc45.x86_64", &files);
        assert_eq!(fedora.choose(Apt::Absent, &[]).unwrap(), files[0]);
        assert!(fedora.modules(files[0]).starts_with("usr/lib/modules"));
        let fedora = fedora.forbid(files[0]);
        assert_eq!(fedora.choose(Apt::Absent, &[]).unwrap(), files[1]);
    }

    #[test]
    fn arch_after_an_upgrade_boots_the_newest_kernel() {
        let files = [
            "boot/vmlinuz-linux",
            "usr/lib/modules/7.3.9-arch1-1/vmlinuz",
            "usr/lib/modules/7.3.10-arch1-1/vmlinuz",
            "usr/lib/modules/7.4.0-removed/modules.dep",
        ];
        let before = Machine::new("ID=arch", "7.3.9-arch1-1", &files);
        let chosen = before.choose(Apt::Absent, &[]);
        assert_eq!(chosen.unwrap(), "usr/lib/modules/@/vmlinuz");
        let after = Machine::new("ID=arch", "7.3.8-arch1-1", &files);
        assert_eq!(after.choose(Apt::Absent, &[]).unwrap(), files[2]);
    }
}
