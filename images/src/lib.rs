//! Guest kernels, the initramfs and its init, and the lab.
//!
//! A VMM runs a command in a guest like this:
//!
//! ```no_run
//! use std::os::unix::net::UnixStream;
//! use tallyvm_images::session::{Plan, Session};
//! use tallyvm_images::{Cache, Kernel, Layout, init, initramfs};
//!
//! # fn boot<T>(_: T) {}
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! if init::is_guest_init() {
//!     init::main();
//! }
//! let cache = Cache::open()?;
//! let kernel = Kernel::find_default(&cache)?;
//! let initramfs = initramfs::build(&cache, &kernel)?;
//! let layout = Layout::new(&std::env::current_dir()?, &[])?;
//!
//! let (ours, port) = UnixStream::pair()?;
//! boot((kernel.elf(&cache)?, initramfs, init::KERNEL_ARGS, &layout.exports, port));
//!
//! let plan = Plan::new(vec!["uname".into()], &layout);
//! let outcome = Session::new(ours)?.run(plan, || true)?;
//! std::process::exit(outcome.exit_code().into());
//! # }
//! ```

pub mod apt;
pub mod cache;
pub mod init;
pub mod initramfs;
pub mod kernel;
pub mod kmod;
pub mod lab;
pub mod layout;
pub mod modules_disk;
pub mod modules_index;
mod progress;
pub mod session;
pub mod suite;
mod sys;
pub mod tool;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::{env, io};

pub use cache::Cache;
pub use kernel::Kernel;
pub use layout::{Layout, Share};

/// The path of the running binary, or of the newer one that has replaced it.
fn own_path() -> io::Result<PathBuf> {
    let path = env::current_exe()?;
    let path = path.as_os_str().as_bytes();
    Ok(OsStr::from_bytes(path.strip_suffix(b" (deleted)").unwrap_or(path)).into())
}

/// Property tests try the same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
