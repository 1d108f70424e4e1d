#!/bin/sh
# Runs fuzz targets in turn, and says which of them failed.
#
#   fuzz.sh SECONDS [TARGET...]
set -eu

cd "$(dirname "$0")/.."
work=${CARGO_TARGET_DIR:-$PWD/target}/fuzz
seconds=$1
shift
# The code is safe Rust, and sanitizers need a nightly compiler.
fuzz() {
    verb=$1
    shift
    cargo fuzz "$verb" --fuzz-dir tests/fuzz --features libfuzzer --sanitizer none \
        --codegen-units 16 --target-dir "$work" "$@"
}

cargo run --quiet --locked -p tallyvm-fuzz --example seeds "$work/corpus"
fuzz build
failed=
[ $# -gt 0 ] || set -- "$work"/corpus/*
for path; do
    target=${path##*/}
    mkdir -p "$work/found/$target"
    fuzz run "$target" "$work/corpus/$target" -- -max_total_time="$seconds" -timeout=20 \
        -rss_limit_mb=1024 -artifact_prefix="$work/found/$target/" -verbosity=0 -print_final_stats=1 ||
        failed="$failed $target"
done
[ -z "$failed" ] || {
    echo "failed:$failed; mend them, and move their inputs from $work/found to tests/fuzz/found" >&2
    exit 1
}
