//! The guest's module builds without a word from `W=1` or sparse. It boots nothing.

#![allow(clippy::unwrap_used)]

use std::process::ExitCode;

use tallyvm_images::{Cache, kmod};
use tallyvm_tests::{Needs, Place, Test, run_suite, stock_kernels};

fn main() -> ExitCode {
    run_suite(Place::Outside, || {
        let test = |(version, kernel)| {
            Test::new(
                &format!("{version}::builds_clean"),
                Needs::Nothing,
                move || {
                    let (cache, work) = (Cache::open().unwrap(), tempfile::tempdir().unwrap());
                    let said =
                        kmod::compile(&cache, &kernel, work.path(), &["W=1", "C=1"]).unwrap();
                    assert!(said.is_empty(), "{said}");
                },
            )
        };
        stock_kernels().into_iter().map(test).collect()
    })
}
