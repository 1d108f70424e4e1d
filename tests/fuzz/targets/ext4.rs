//! See `src/lib.rs`.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| tallyvm_fuzz::run("ext4", input));
