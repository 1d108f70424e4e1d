//! The guest kernels that are tested.

use std::env;
use std::sync::LazyLock;

use tallyvm_images::kernel::Error;
use tallyvm_images::{Cache, Kernel};

/// Versions and their packages.
const KERNELS: [(&str, &str); 2] = [
    ("6.12", "linux-image-6.12-cloud-amd64"),
    ("6.1", "linux-image-cloud-amd64"),
];

/// Tells a lab, which cannot ask apt, the versions that there are.
pub(crate) const VERSIONS: &str = "TALLYVM_TEST_KERNELS";

static STOCK: LazyLock<Vec<(&str, Kernel)>> = LazyLock::new(|| {
    let cache = Cache::open().unwrap();
    let is_wanted = |(version, _): &(&str, _)| {
        env::var(VERSIONS).map_or(true, |all| all.split(',').any(|it| it == *version))
    };
    let fetch = |(version, package)| match Kernel::from_package(&cache, package) {
        Ok(kernel) => Some((version, kernel)),
        // This is not Debian 12, or it lacks the security archive.
        Err(Error::NoSuchPackage(_)) => {
            eprintln!("skipped: Linux {version}, since apt has no {package}");
            None
        }
        Err(error) => panic!("{error}"),
    };
    (KERNELS.into_iter().filter(is_wanted).filter_map(fetch)).collect()
});

/// Debian's kernels by version, as far as apt has them. The first is the default.
pub fn stock_kernels() -> &'static [(&'static str, Kernel)] {
    &STOCK
}

/// The one of them for which `uname -r` prints this.
pub fn stock_kernel(release: &str) -> &'static Kernel {
    let mut kernels = stock_kernels().iter().map(|(_, kernel)| kernel);
    (kernels.find(|kernel| kernel.release() == release.trim())).expect(release)
}
