//! Compiling our kernel modules, whose sources this binary carries.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::cache::{self, Cache, Shelf};
use crate::progress::Progress;
use crate::{Kernel, kernel, tool};

const SHELF: Shelf = Shelf {
    name: "kmod",
    keep: 12,
};

/// One of our modules.
pub struct Kmod {
    /// As `lsmod` shows it.
    pub(crate) name: &'static str,
    whose: &'static str,
    sources: &'static [(&'static str, &'static str)],
}

macro_rules! sources {
    ($folder:literal: $($name:literal)+) => {
        &[$(($name, include_str!(concat!("../../", $folder, "/", $name)))),+]
    };
}

/// The guest's driver for the `paravirt` model.
pub const GUEST: Kmod = Kmod {
    name: "vpmu",
    whose: "guest",
    sources: sources!("guest-kmod":
        "Kbuild" "cpu.c" "include/uapi/linux/vpmu.h" "linger.c" "mailbox.c" "main.c" "paravirt.h"
        "pmu.c" "session.c" "set.c" "siblings.c" "stack.c" "sysfs.c" "trace.c" "unexported.c"
        "vpmu.h"),
};

/// The host's module.
pub const HOST: Kmod = Kmod {
    name: "vpmu_host",
    whose: "host",
    sources: sources!("host-kmod":
        "Kbuild" "counters.c" "events.c" "exits.c" "hooks.c" "include/uapi/linux/vpmu_host.h"
        "include/uapi/linux/vpmu_plan.h" "main.c" "plan.c" "plan.h" "pool.c" "redirect.c" "serve.c"
        "session.c" "switch.c" "vpmu_host.h"),
};

/// Why there is no module.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error(
        "compiling the {0}'s module takes {1}; install that, as with `sudo apt install {1} libelf1`"
    )]
    Tools(&'static str, String),
    #[error(
        "cannot compile the {0}'s module for Linux {1}; it needs 6.1 or later, the compiler that \
         built it, and libelf"
    )]
    Compile(&'static str, String, #[source] tool::Error),
    #[error(transparent)]
    Headers(#[from] kernel::HeadersError),
    #[error(transparent)]
    Cache(#[from] cache::Error),
}

impl Kmod {
    /// The module for `kernel`. It is compiled once.
    pub fn build(&self, cache: &Cache, kernel: &Kernel) -> Result<PathBuf, Error> {
        let identity = kernel.identity();
        let sources = self.sources.iter().map(|(_, text)| text.as_bytes());
        let parts: Vec<_> = sources.chain([&identity[..]]).collect();
        let key = format!("{}-{}", kernel.release(), cache::key(&parts));
        let file = format!("{}.ko", self.name);
        let entry = cache.find_or_build(SHELF, &key, |entry| {
            let work = entry.join("work");
            self.compile(cache, kernel, &work, &[])?;
            fs::rename(work.join(&file), entry.join(&file))
                .and_then(|()| fs::remove_dir_all(&work))
                .map_err(|error| Error::from(cache::Error::at(entry)(error)))
        })?;
        Ok(entry.join(file))
    }

    /// Compiles the module in the folder `work`, with more `arguments` for kbuild, and returns what
    /// that printed.
    pub fn compile(
        &self,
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
            return Err(Error::Tools(self.whose, missing.join(" ")));
        }
        let headers = kernel.headers(cache)?;

        let _progress = Progress::start(format!(
            "compiling the {}'s module for Linux {}",
            self.whose,
            kernel.release()
        ));
        for (name, text) in self.sources {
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
        make.arg("PAHOLE_VERSION=$(CONFIG_PAHOLE_VERSION)");
        tool::run(make.args(arguments).arg("modules"))
            .map_err(|error| Error::Compile(self.whose, kernel.release().into(), error))
    }
}
