//! Building Debian's Bochs with our board and our model of the PMU.

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, thread};

use super::Error;
use crate::apt::{self, Apt};
use crate::cache::{self, Cache, Shelf};
use crate::progress::Progress;
use crate::tool;

const SHELF: Shelf = Shelf {
    name: "bochs",
    keep: 3,
};
pub(super) const OVERRIDE_VAR: &str = "TALLYVM_LAB_BOCHS";
const PROGRAM: &str = "bochs";
/// It has Bochs 3.0, which the hooks apply to.
const SUITE: &str = "trixie";

macro_rules! files {
    ($($name:literal),+) => { [$(($name, include_str!(concat!("../../../bochs/", $name)))),+] };
}
const FILES: [(&str, &str); 5] = files![
    "hooks.patch",
    "tallyvm.h",
    "tallyvm-board.cc",
    "tallyvm-cpu.cc",
    "tallyvm-pmu.cc"
];

/// Programs and their packages.
const NEEDS: [(&str, &str); 4] = [
    ("g++", "g++"),
    ("make", "make"),
    ("patch", "patch"),
    ("xz", "xz-utils"),
];

/// There is no AMX, since Linux cannot boot with that but no XFD, which Bochs lacks.
const CONFIGURE: &str = "--with-nogui --enable-x86-64 --enable-cpu-level=6 --enable-vmx=2 \
    --enable-avx --enable-evex --enable-cet --enable-protection-keys \
    --enable-x86-debugger --enable-smp --enable-long-phy-address --enable-all-optimizations \
    --disable-pci --disable-plugins --disable-docbook --disable-readline --disable-debugger \
    --disable-usb --disable-large-ramfile --disable-cdrom --disable-show-ips \
    --disable-assert-checks --disable-stats LDFLAGS=-no-pie";
/// Each emulated instruction is a function, so what a compiler adds to every function counts.
const CXXFLAGS: &str = "CXXFLAGS=-O2 -fno-stack-protector -fcf-protection=none -fno-pie";

pub(in crate::lab) fn find_or_build(cache: &Cache) -> Result<PathBuf, Error> {
    // Absolute, or a bare file name would be looked up on the PATH.
    match env::var_os(OVERRIDE_VAR).and_then(|path| std::path::absolute(path).ok()) {
        Some(path) if path.is_file() => return Ok(path),
        Some(path) => return Err(Error::Override(path)),
        None => {}
    }
    let texts = FILES.map(|(_, text)| text).into_iter();
    let parts = Vec::from_iter(texts.chain([CONFIGURE, CXXFLAGS]).map(str::as_bytes));
    let entry = cache.find_or_build(SHELF, &cache::key(&parts), build)?;
    Ok(entry.join(PROGRAM))
}

fn build(entry: &Path) -> Result<(), Error> {
    check_needs()?;
    log::info!("building Bochs for the Intel lab; this takes some minutes, once");
    let full = cache::Error::at(entry);
    let source = entry.join("source");
    fs::create_dir(&source).map_err(&full)?;
    let run = |command: &mut Command| tool::run(command.current_dir(&source));

    let downloading = Progress::start("downloading the source of Bochs");
    let apt = Apt::private_suite(&source.join("apt"), &[SUITE])?;
    apt.update()?;
    let tarball = apt.upstream_tarball("bochs", &source.join("apt"))?;
    let unpack = ["--no-same-owner", "--strip-components=1", "-xf"];
    run(Command::new("tar").args(unpack).arg(tarball))?;
    drop(downloading);

    let _compiling = Progress::start("compiling Bochs");
    for (name, text) in FILES {
        fs::write(source.join(name), text).map_err(&full)?;
    }
    run(Command::new("patch").args(["-p1", "--batch", "-i", "hooks.patch"]))?;
    let options = CONFIGURE.split_whitespace().chain([CXXFLAGS]);
    run(Command::new("sh").arg("configure").args(options))?;
    let jobs = thread::available_parallelism().map_or(1, NonZero::get);
    let mut make = Command::new("make");
    // What an outer make passes down is not meant for this one.
    make.env_remove("MAKEFLAGS");
    run(make.arg(format!("-j{jobs}")).arg(PROGRAM))?;

    fs::rename(source.join(PROGRAM), entry.join(PROGRAM)).map_err(&full)?;
    Ok(fs::remove_dir_all(source).map_err(&full)?)
}

fn check_needs() -> Result<(), Error> {
    if !apt::is_installed() {
        return Err(Error::NoApt);
    }
    let missing = NEEDS.iter().filter(|(name, _)| tool::find(name).is_none());
    match Vec::from_iter(missing.map(|(_, package)| *package)) {
        packages if packages.is_empty() => Ok(()),
        packages => Err(Error::MissingPackages(packages.join(" "))),
    }
}
