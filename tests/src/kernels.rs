//! The guest kernels that are tested.

use tallyvm_images::{Cache, Kernel};

/// Versions and their packages. The first is the default.
pub const KERNELS: [(&str, &str); 2] = [
    ("6.12", "linux-image-6.12-cloud-amd64"),
    ("6.1", "linux-image-cloud-amd64"),
];

/// Those of [`KERNELS`] that apt has.
pub fn stock_kernels() -> Vec<(&'static str, Kernel)> {
    let cache = Cache::open().unwrap();
    let fetch = |(version, package)| match Kernel::from_package(&cache, package) {
        Ok(kernel) => Some((version, kernel)),
        // This is not Debian 12.
        Err(tallyvm_images::kernel::Error::NoSuchPackage(_)) => {
            eprintln!("skipped: Linux {version}, since apt has no {package}");
            None
        }
        Err(error) => panic!("{error}"),
    };
    KERNELS.into_iter().filter_map(fetch).collect()
}
