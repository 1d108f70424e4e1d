//! Building Debian's QEMU with our model of the PMU.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use super::{FIRMWARE, PROGRAM};
use crate::apt::{self, Apt};
use crate::cache::{self, Cache, Shelf};
use crate::progress::Progress;
use crate::tool;

const SHELF: Shelf = Shelf {
    name: "qemu",
    keep: 3,
};
/// The folder in an entry where the build takes place.
const WORK: &str = "work";
const OVERRIDE_VAR: &str = "TALLYVM_LAB_QEMU";

/// The release that the hooks apply to.
const RELEASE: &str = "7.2";
const HOOKS: &str = include_str!("../../../qemu/hooks.patch");
const MODEL_FOLDER: &str = "target/i386/tcg";
const MODEL: [(&str, &str); 2] = [
    ("tallyvm-pmu.c", include_str!("../../../qemu/tallyvm-pmu.c")),
    ("tallyvm-pmu.h", include_str!("../../../qemu/tallyvm-pmu.h")),
];

/// Only the devices that a lab has, which saves much of the build.
const DEVICES_FILE: &str = "configs/devices/x86_64-softmmu/lab.mak";
const DEVICES: &str = "CONFIG_Q35=y
CONFIG_HPET=y
CONFIG_VIRTIO_PCI=y
CONFIG_VIRTIO_SERIAL=y
CONFIG_VHOST_USER_FS=y
";

const CONFIGURE: &[&str] = &[
    "--target-list=x86_64-softmmu",
    "--without-default-features",
    "--without-default-devices",
    "--with-devices-x86_64=lab",
    "--enable-tcg",
    // For the peer in benchmarks, which must know PerfMonV2 too.
    "--enable-kvm",
    "--enable-vhost-user",
    "--enable-fdt=system",
    "--disable-install-blobs",
    "--with-git-submodules=ignore",
    "--disable-werror",
    "--disable-debug-info",
    // These slow every helper that translated code calls.
    "--disable-qom-cast-debug",
    "--disable-stack-protector",
    "--disable-pie",
    "--extra-ldflags=-no-pie",
];

/// How to tell that a package is installed.
enum Sign {
    Program(&'static str),
    Library(&'static str),
    File(&'static str, &'static str),
}

const NEEDS: [(&str, Sign); 13] = [
    ("dpkg-dev", Sign::Program("dpkg-source")),
    ("gcc", Sign::Program("cc")),
    ("make", Sign::Program("make")),
    ("meson", Sign::Program("meson")),
    ("ninja-build", Sign::Program("ninja")),
    ("patch", Sign::Program("patch")),
    ("pkg-config", Sign::Program("pkg-config")),
    ("libglib2.0-dev", Sign::Library("glib-2.0")),
    ("libpixman-1-dev", Sign::Library("pixman-1")),
    ("zlib1g-dev", Sign::Library("zlib")),
    ("libfdt-dev", Sign::File("/usr/include", "libfdt.h")),
    ("qemu-system-data", Sign::File(FIRMWARE[0], "pvh.bin")),
    ("seabios", Sign::File(FIRMWARE[1], "bios-256k.bin")),
];

/// Why the `--pmu` flavour's QEMU could not be had.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error("{OVERRIDE_VAR} names {0}, which is not a file; correct or unset it")]
    Override(PathBuf),
    #[error("the --pmu lab is built from Debian 12's source of QEMU; build it on Debian 12")]
    NoApt,
    #[error("building the --pmu lab needs more packages; run `sudo apt install {0}`")]
    MissingPackages(String),
    #[error("apt offers no source of QEMU {RELEASE}; add Debian 12 to its sources, as deb-src")]
    NoSource,
    #[error("cannot download QEMU's source; check that `apt-get update` works")]
    Download(#[from] apt::Error),
    #[error("cannot build the --pmu lab's QEMU")]
    Compile(#[from] tool::Error),
    #[error(transparent)]
    Cache(#[from] cache::Error),
}

/// The emulator, if it needs no building.
pub(in crate::lab) fn find(cache: &Cache) -> Option<PathBuf> {
    overridden().or_else(|| Some(cache.find(SHELF, &key())?.join(PROGRAM)))
}

pub(in crate::lab) fn find_or_build(cache: &Cache) -> Result<PathBuf, Error> {
    match overridden() {
        Some(path) if path.is_file() => return Ok(path),
        Some(path) => return Err(Error::Override(path)),
        None => {}
    }
    let entry = cache.find_or_build(SHELF, &key(), build)?;
    // Deleting the tree can take a minute, in which an interruption must not cost the build.
    if entry.join(WORK).exists() {
        let _progress = Progress::start("deleting QEMU's build tree");
        let _ = fs::remove_dir_all(entry.join(WORK));
    }
    Ok(entry.join(PROGRAM))
}

fn overridden() -> Option<PathBuf> {
    // Absolute, or a bare file name would be looked up on the PATH.
    std::path::absolute(env::var_os(OVERRIDE_VAR)?).ok()
}

fn key() -> String {
    let options = CONFIGURE.join(" ");
    cache::key(&[HOOKS, MODEL[0].1, MODEL[1].1, DEVICES, &options].map(str::as_bytes))
}

fn build(entry: &Path) -> Result<(), Error> {
    check_needs()?;
    log::info!("building QEMU with the PMU model; this takes some minutes, once");
    let work = entry.join(WORK);
    let (source, objects) = (work.join("qemu"), work.join("objects"));
    let full = cache::Error::at(entry);

    download(&work.join("apt"), &source)?;
    for (name, text) in MODEL {
        fs::write(source.join(MODEL_FOLDER).join(name), text).map_err(&full)?;
    }
    fs::write(source.join(DEVICES_FILE), DEVICES).map_err(&full)?;
    fs::write(source.join("hooks.patch"), HOOKS).map_err(&full)?;
    let mut patch = Command::new("patch");
    tool::run(
        patch
            .args(["-p1", "--batch", "-i", "hooks.patch"])
            .current_dir(&source),
    )?;

    fs::create_dir(&objects).map_err(&full)?;
    compile(&source, &objects)?;
    Ok(fs::rename(objects.join(PROGRAM), entry.join(PROGRAM)).map_err(&full)?)
}

fn check_needs() -> Result<(), Error> {
    if !apt::is_installed() {
        return Err(Error::NoApt);
    }
    let is_there = |sign: &Sign| match *sign {
        Sign::Program(name) => tool::find(name).is_some(),
        Sign::Library(name) => tool::run(Command::new("pkg-config").arg(name)).is_ok(),
        Sign::File(folder, name) => Path::new(folder).join(name).exists(),
    };
    let missing = NEEDS.iter().filter(|(_, sign)| !is_there(sign));
    match missing.map(|(package, _)| *package).collect::<Vec<_>>() {
        packages if packages.is_empty() => Ok(()),
        packages => Err(Error::MissingPackages(packages.join(" "))),
    }
}

fn download(lists: &Path, source: &Path) -> Result<(), Error> {
    let apt = Apt::private_sources(lists)?;
    // Repositories that publish no sources fail here, which matters only if QEMU's is not found.
    let updated = apt.update();
    let wanted = |version: &String| version.starts_with(&format!("1:{RELEASE}"));
    let versions = apt.source_versions("qemu").into_iter().filter(wanted);
    // They differ only in a trailing number, so a longer one is later.
    let Some(version) = versions.max_by_key(|version| (version.len(), version.clone())) else {
        updated?;
        return Err(Error::NoSource);
    };
    let _progress = Progress::start(format!("downloading the source of QEMU {version}"));
    Ok(apt.source("qemu", &version, source)?)
}

fn compile(source: &Path, objects: &Path) -> Result<(), tool::Error> {
    let configuring = Progress::start("configuring QEMU");
    let mut configure = Command::new(source.join("configure"));
    tool::run(configure.args(CONFIGURE).current_dir(objects))?;
    drop(configuring);

    let mut progress = Progress::start("compiling QEMU");
    let mut ninja = Command::new("ninja");
    ninja.arg(PROGRAM).env("NINJA_STATUS", "[%f/%t] ");
    tool::watch(ninja.current_dir(objects), |line| {
        if let Some((done, total)) = ninja_status(line) {
            progress.set(done, total);
        }
    })
}

fn ninja_status(line: &str) -> Option<(u64, u64)> {
    let (done, total) = line.strip_prefix('[')?.split_once(']')?.0.split_once('/')?;
    Some((done.parse().ok()?, total.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ninja_reports_its_progress() {
        assert_eq!(
            ninja_status("[12/1400] Compiling a[1/2].c"),
            Some((12, 1400))
        );
        assert_eq!(ninja_status("warning: [-Wunused]"), None);
    }
}
