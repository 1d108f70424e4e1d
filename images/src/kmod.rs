//! Compiling the guest's driver for the `paravirt` model, whose sources this binary carries.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::cache::{self, Cache, Shelf};
use crate::progress::Progress;
use crate::{Kernel, kernel, tool};

const SHELF: Shelf = Shelf {
    name: "kmod",
    keep: 8,
};
const MODULE: &str = "vpmu.ko";

macro_rules! sources {
    ($($name:literal),+) => {
        [$(($name, include_str!(concat!("../../guest-kmod/", $name)))),+]
    };
}

const SOURCES: &[(&str, &str)] = &sources![
    "Kbuild",
    "cpu.c",
    "include/uapi/linux/vpmu.h",
    "linger.c",
    "mailbox.c",
    "main.c",
    "paravirt.h",
    "pmu.c",
    "session.c",
    "set.c",
    "sysfs.c",
    "trace.c",
    "unexported.c",
    "vpmu.h"
];

/// Why there is no module.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error(
        "model=paravirt compiles a module for the guest, which takes {0}; install that, as with \
         `sudo apt install {0} libelf1`"
    )]
    Tools(String),
    #[error(
        "cannot compile the guest's module for Linux {0}; it needs 6.1 or later, the compiler that \
         built it, and libelf"
    )]
    Compile(String, #[source] tool::Error),
    #[error(transparent)]
    Headers(#[from] kernel::HeadersError),
    #[error(transparent)]
    Cache(#[from] cache::Error),
}

/// The module for `kernel`. It is compiled once.
pub fn build(cache: &Cache, kernel: &Kernel) -> Result<PathBuf, Error> {
    let identity = kernel.identity();
    let sources = SOURCES.iter().map(|(_, text)| text.as_bytes());
    let parts: Vec<_> = sources.chain([&identity[..]]).collect();
    let key = format!("{}-{}", kernel.release(), cache::key(&parts));
    let entry = cache.find_or_build(SHELF, &key, |entry| {
        let work = entry.join("work");
        compile(cache, kernel, &work, &[])?;
        fs::rename(work.join(MODULE), entry.join(MODULE))
            .and_then(|()| fs::remove_dir_all(&work))
            .map_err(|error| Error::from(cache::Error::at(entry)(error)))
    })?;
    Ok(entry.join(MODULE))
}

/// Compiles the module in the folder `work`, with more `arguments` for kbuild, and returns what
/// that printed.
pub fn compile(
    cache: &Cache,
    kernel: &Kernel,
    work: &Path,
    arguments: &[&str],
) -> Result<String, Error> {
    let missing = ["make", "gcc"]
        .into_iter()
        .filter(|name| tool::find(name).is_none());
    let missing: Vec<_> = missing.collect();
    if !missing.is_empty() {
        return Err(Error::Tools(missing.join(" ")));
    }
    let headers = kernel.headers(cache)?;

    let _progress = Progress::start(format!(
        "compiling the guest's module for Linux {}",
        kernel.release()
    ));
    for (name, text) in SOURCES {
        let path = work.join(name);
        (path.parent().map_or(Ok(()), fs::create_dir_all))
            .and_then(|()| fs::write(&path, text))
            .map_err(cache::Error::at(&path))?;
    }
    let jobs = std::thread::available_parallelism().map_or(1, usize::from);
    let mut make = Command::new("make");
    // What an outer make passes down is not meant for kbuild.
    make.env_remove("MAKEFLAGS").env_remove("MAKELEVEL");
    make.args(["--silent", &format!("--jobs={jobs}"), "-C"])
        .arg(headers);
    make.arg(format!("M={}", work.display()));
    // Type information would take pahole, and debug information is nine tenths of the file.
    make.args(["CONFIG_DEBUG_INFO_BTF_MODULES=", "KCFLAGS=-g0"]);
    tool::run(make.args(arguments).arg("modules"))
        .map_err(|error| Error::Compile(kernel.release().into(), error))
}
