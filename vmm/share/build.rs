//! Lets the build go through without libcap-ng's development package.
//!
//! virtiofsd links `-lcap-ng`. The library itself is on every system that has util-linux; all
//! that the development package would add for us is the unversioned symbolic link.

use std::path::{Path, PathBuf};
use std::{env, fs, io, os::unix};

const LIBRARY_FOLDERS: [&str; 4] = [
    "/usr/lib/x86_64-linux-gnu",
    "/lib/x86_64-linux-gnu",
    "/usr/lib64",
    "/usr/lib",
];

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let mut candidates = LIBRARY_FOLDERS
        .iter()
        .map(|folder| Path::new(folder).join("libcap-ng.so.0"));
    let Some(library) = candidates.find(|path| path.exists()) else {
        return Ok(());
    };
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or(io::ErrorKind::NotFound)?);
    let link = out.join("libcap-ng.so");
    let _ = fs::remove_file(&link);
    unix::fs::symlink(library, link)?;
    println!("cargo::rustc-link-search=native={}", out.display());
    Ok(())
}
