//! Our modules build without a word from `W=1` or sparse. It boots nothing.

#![allow(clippy::unwrap_used)]

use std::process::ExitCode;

use tallyvm_images::{Cache, kmod};
use tallyvm_tests::{Needs, Place, Test, run_suite, stock_kernels};

fn main() -> ExitCode {
    run_suite(Place::Outside, || {
        let mut tests = Vec::new();
        for (name, module) in [("guest", &kmod::GUEST), ("host", &kmod::HOST)] {
            tests.extend(stock_kernels().iter().map(|(version, kernel)| {
                let name = format!("{name}::{version}::builds_clean");
                Test::new(&name, Needs::Nothing, move || {
                    let (cache, work) = (Cache::open().unwrap(), tempfile::tempdir().unwrap());
                    let said = module.compile(&cache, kernel, work.path(), &["W=1", "C=1"]);
                    assert_eq!(said.unwrap(), "");
                })
            }));
        }
        tests
    })
}
