//! Compiles the workloads.

mod random_program;

use std::path::Path;
use std::process::Command;

const STATIC: &str = "-static";
const NO_LIBC: &str = "-static -nostdlib";
const SESSION: &str = "session/main.c session/counting.c session/guards.c session/reloads.c \
    session/stress.c session/tracing.c";
const WITH_UAPI: &str = "-static -I../../guest-kmod/include/uapi -I../../host-kmod/include/uapi";
const BARE_METAL: &str = "-static -m32 -ffreestanding -nostdlib -fno-pic -fno-stack-protector \
    -fno-omit-frame-pointer -mgeneral-regs-only -Wl,-Ttext-segment=0x100000,--build-id=none";

/// A source with `$` in front is generated.
const WORKLOADS: [(&str, &str, &str); 37] = [
    ("loop", "loop.S", NO_LIBC),
    ("pair", "pair.S", NO_LIBC),
    ("mix", "mix.S", NO_LIBC),
    ("split", "split.c", STATIC),
    ("costs", "costs.c", STATIC),
    ("rdpmc", "rdpmc.c", STATIC),
    ("compat", "compat.c", "-static -m32"),
    ("echo-init", "echo-init.c", STATIC),
    ("tower", "tower.c", "-pie -fPIE -fomit-frame-pointer"),
    (
        "tower32",
        "tower.c",
        "-m32 -fno-omit-frame-pointer -fno-jump-tables",
    ),
    ("branches", "branches.S", NO_LIBC),
    ("calls", "calls.c", STATIC),
    ("trapflag", "trapflag.c", STATIC),
    ("sorter32", "sorter.c", "-static -m32"),
    ("bare-bts", "bare-start.S bare-bts.c", BARE_METAL),
    ("random1", "$random1.s", NO_LIBC),
    ("random2", "$random2.s", NO_LIBC),
    ("session", SESSION, WITH_UAPI),
    ("host-session", "host-session.c", WITH_UAPI),
    (
        "self-monitor",
        "../../guest-kmod/examples/self-monitor.c",
        WITH_UAPI,
    ),
    ("bare", "bare-start.S bare.c", BARE_METAL),
    ("bare-saved", "bare-start.S bare-saved.c", BARE_METAL),
    (
        "bare-hostile",
        "bare-start.S bare-hostile.c -Wl,-Ttext-segment=0x3000000",
        BARE_METAL,
    ),
    (
        "bare-racing",
        "bare-start.S bare-racing.c -Wl,-Ttext-segment=0x3000000",
        BARE_METAL,
    ),
    ("sampled", "sampled.c", STATIC),
    ("span", "span.c", STATIC),
    ("signals", "signals.c", "-g"),
    ("hazards", "hazards.c", STATIC),
    ("interrupted", "interrupted.S", NO_LIBC),
    (
        "lopsided",
        "lopsided.c",
        "-g -fno-reorder-blocks-and-partition -Wl,--emit-relocs",
    ),
    ("watched", "watched.c", "-g -static"),
    ("static-tower", "tower.c", STATIC),
    ("service", "service.cc -lstdc++", "-g"),
    ("generator", "generator.c", "-fno-omit-frame-pointer"),
    ("odd-frames", "odd-frames.S", ""),
    ("unnamed", "unnamed.c", STATIC),
    ("bursts", "bursts.c", STATIC),
];

fn main() {
    for folder in [
        "workloads",
        "../guest-kmod/examples",
        "../guest-kmod/include",
        "../host-kmod/include",
    ] {
        println!("cargo::rerun-if-changed={folder}");
    }
    let folder = std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR");
    let folder = Path::new(&folder);
    for seed in [1, 2] {
        let program = random_program::generate(seed, 2000);
        std::fs::write(folder.join(format!("random{seed}.s")), program)
            .expect("cargo's folder is writable");
    }
    for (name, sources, flags) in WORKLOADS {
        let sources = sources.split(' ').map(|source| {
            source
                .strip_prefix('$')
                .map_or(source.into(), |generated| folder.join(generated))
        });
        let mut cc = Command::new("cc");
        cc.args(["-O2", "-Wall", "-Wextra", "-Werror", "-o"])
            .arg(folder.join(name));
        compile(name, cc.args(flags.split_whitespace()).args(sources));
    }

    let mut rustc = Command::new(std::env::var_os("RUSTC").expect("cargo sets RUSTC"));
    compile(
        "inlined",
        rustc
            .args(["-O", "-g", "inlined.rs", "--out-dir"])
            .arg(folder),
    );
    for (name, flags) in [("gopher", "-ldflags="), ("bare-gopher", "-ldflags=-s -w")] {
        let mut go = Command::new("go");
        go.env("GOCACHE", folder.join("go-cache"))
            .env("CGO_ENABLED", "0");
        compile(
            name,
            go.args(["build", flags, "-o"])
                .arg(folder.join(name))
                .arg("gopher.go"),
        );
    }
}

fn compile(name: &str, command: &mut Command) {
    let built = command
        .current_dir("workloads")
        .status()
        .is_ok_and(|status| status.success());
    assert!(built, "cannot build {name}; run `scripts/setup.sh check`");
}
