//! Spends its time in a function that is inlined twice over.

use std::hint::black_box;

#[inline(always)]
fn stir(mut value: u64, mut left: u64) -> u64 {
    while left > 0 {
        value = (value * value) ^ left;
        left -= 1;
    }
    value
}

#[inline(always)]
fn digest(value: u64) -> u64 {
    stir(value, black_box(100_000)) + 1
}

#[inline(never)]
fn serve(value: u64) -> u64 {
    black_box(digest(value))
}

fn main() {
    let mut value = 1;
    loop {
        value = serve(value);
    }
}
