//! Our modules build without a word from `W=1` or sparse. It boots nothing.

#![allow(clippy::unwrap_used)]

use std::process::ExitCode;

use tallyvm_images::{Cache, kmod};
use tallyvm_tests::{Needs, Place, Test, for_each_kernel, run_suite};

fn main() -> ExitCode {
    run_suite(Place::Outside, || {
        let mut tests = Vec::new();
        for (name, module) in [("guest", &kmod::GUEST), ("host", &kmod::HOST)] {
            tests.extend(for_each_kernel(|version, kernel| {
                let name = format!("{name}::{version}::builds_clean");
                vec![Test::new(&name, Needs::Nothing, move || {
                    let (cache, work) = (Cache::open().unwrap(), tempfile::tempdir().unwrap());
                    // Linux 7 refuses a sparse as old as Debian 12's.
                    let sparse = if version == "7" { "C=0" } else { "C=1" };
                    let said = module.compile(&cache, kernel, work.path(), &["W=1", sparse]);
                    assert_eq!(said.unwrap(), "");
                })]
            }));
        }
        tests
    })
}
