//! The kernels and the versions of perf that are tested. Each is fetched when it is first asked for.
//!
//! A lab has no network, so ask while the tests are listed, which also happens outside it.

use std::env;
use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, OnceLock};

use tallyvm_images::{Cache, Kernel, kernel, suite};

use crate::Test;

const TESTED: [&str; 3] = ["6.12", "6.1", "7"];
/// Debian 12's versions and their packages.
const STOCK: [(&str, &str); 2] = [
    ("6.12", "linux-image-6.12-cloud-amd64"),
    ("6.1", "linux-image-cloud-amd64"),
];
const TRIXIE: &[&str] = &["trixie"];
const BACKPORTS: &[&str] = &["trixie", "trixie-backports"];

/// Tells a lab, which cannot ask apt, the versions that there are.
pub(crate) const VERSIONS: &str = "TALLYVM_TEST_KERNELS";

/// Something that was fetched, or why it could not be.
type Fetched<T> = OnceLock<Result<T, String>>;

fn fetch_once<T>(
    slot: &'static Fetched<T>,
    what: &str,
    fetch: impl FnOnce(&Cache) -> Result<T, Box<dyn Error>>,
) -> Result<&'static T, &'static str> {
    let explain = |error: Box<dyn Error>| {
        let causes = std::iter::successors(Some(&*error), |&error| error.source());
        let causes: Vec<_> = causes.map(ToString::to_string).collect();
        // A test's outcome has one line.
        let text = format!("needs {what}: {}", causes.join(": "));
        text.split_whitespace().collect::<Vec<_>>().join(" ")
    };
    let fetched = slot.get_or_init(|| fetch(&Cache::open().unwrap()).map_err(explain));
    fetched.as_ref().map_err(String::as_str)
}

/// Debian's cloud kernel of version "6.12", "6.1" or "7", or why it is unavailable.
///
/// "7" is the newest of Debian 13's backports, with its headers and their compiler.
pub fn kernel(version: &str) -> Result<&'static Kernel, &'static str> {
    static SLOTS: [Fetched<Kernel>; 3] = [const { OnceLock::new() }; 3];
    let what = format!("Linux {version}");
    if let Some(index) = STOCK.iter().position(|(known, _)| *known == version) {
        return fetch_once(&SLOTS[index], &what, |cache| {
            match Kernel::from_package(cache, STOCK[index].1) {
                // Suites loop over these, so their tests would vanish.
                Err(error @ kernel::Error::Download(..)) => panic!("{error}: {error:?}"),
                result => Ok(result?),
            }
        });
    }
    assert_eq!(version, "7", "no such kernel is tested");
    fetch_once(&SLOTS[2], &what, |cache| {
        let packages = ["linux-image-cloud-amd64", "linux-headers-cloud-amd64"];
        let root = suite::unpack(cache, BACKPORTS, &packages)?;
        let modules = root.join("usr/lib/modules").read_dir()?.next();
        let image = modules.ok_or("its package is empty")??.path();
        let kernel = Kernel::from_file(cache, &image.join("vmlinuz"))?;
        kernel.elf(cache)?;
        Ok(kernel)
    })
}

/// Debian 12's kernels by version, as far as apt has them. The first is the default.
pub fn stock_kernels() -> &'static [(&'static str, Kernel)] {
    static ALL: LazyLock<Vec<(&str, Kernel)>> = LazyLock::new(|| {
        let is_wanted = |version: &&str| {
            env::var(VERSIONS).map_or(true, |all| all.split(',').any(|it| it == *version))
        };
        let fetch = |version| {
            let kernel = kernel(version).inspect_err(|why| eprintln!("skipped: {why}"));
            Some((version, kernel.ok()?.clone()))
        };
        let versions = STOCK.into_iter().map(|(version, _)| version);
        versions.filter(is_wanted).filter_map(fetch).collect()
    });
    &ALL
}

/// The [`kernel()`] for which `uname -r` prints this.
pub fn stock_kernel(release: &str) -> &'static Kernel {
    let is_of = |version: &&str| release.starts_with(&format!("{version}."));
    let version = TESTED.into_iter().find(is_of).expect(release);
    let kernel = kernel(version).unwrap();
    assert_eq!(kernel.release(), release.trim());
    kernel
}

/// The command of perf "6.1", "6.12" or "7", or why it is unavailable. It runs here, in a lab and
/// in a guest.
pub fn perf_command(version: &str) -> Result<&'static Path, &'static str> {
    static SLOTS: [Fetched<PathBuf>; 3] = [const { OnceLock::new() }; 3];
    let (slot, suites) = match version {
        "6.1" => (&SLOTS[0], &["bookworm"][..]),
        "6.12" => (&SLOTS[1], TRIXIE),
        "7" => (&SLOTS[2], BACKPORTS),
        _ => panic!("no perf {version} is tested"),
    };
    let fetch = |cache: &Cache| {
        let installed = Command::new("/usr/bin/perf").arg("--version").output();
        let wanted = format!("perf version {version}.");
        Ok(
            match installed.is_ok_and(|it| it.stdout.starts_with(wanted.as_bytes())) {
                true => "/usr/bin/perf".into(),
                false => suite::unpack(cache, suites, &["linux-perf"])?.join("usr/bin/perf"),
            },
        )
    };
    fetch_once(slot, &format!("perf {version}"), fetch).map(PathBuf::as_path)
}

/// The tests that `make` gives for each version. Those of a missing kernel are ignored.
pub fn for_each_kernel(make: impl Fn(&'static str, &'static Kernel) -> Vec<Test>) -> Vec<Test> {
    // Tests that will not run still need a kernel to be made from.
    static STAND_IN: LazyLock<Kernel> =
        LazyLock::new(|| Kernel::find_default(&Cache::open().unwrap()).unwrap());
    let tests = |version| match kernel(version) {
        Ok(kernel) => make(version, kernel),
        Err(reason) => (make(version, &STAND_IN).into_iter())
            .map(|test| test.ignored(reason))
            .collect(),
    };
    TESTED.into_iter().flat_map(tests).collect()
}
