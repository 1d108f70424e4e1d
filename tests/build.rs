//! Compiles the workloads.

use std::path::Path;
use std::process::Command;

const STATIC: &str = "-static";
const NO_LIBC: &str = "-static -nostdlib";
const SESSION: &str = "session/main.c session/counting.c session/guards.c session/stress.c";
const WITH_UAPI: &str = "-static -I../../guest-kmod/include/uapi";
const BARE_METAL: &str = "-static -m32 -ffreestanding -nostdlib -fno-pic -fno-stack-protector \
    -fno-omit-frame-pointer -mgeneral-regs-only -Wl,-Ttext-segment=0x100000,--build-id=none";

const WORKLOADS: [(&str, &str, &str); 12] = [
    ("loop", "loop.S", NO_LIBC),
    ("pair", "pair.S", NO_LIBC),
    ("mix", "mix.S", NO_LIBC),
    ("split", "split.c", STATIC),
    ("rdpmc", "rdpmc.c", STATIC),
    ("compat", "compat.c", "-static -m32"),
    ("echo-init", "echo-init.c", STATIC),
    ("tower", "tower.c", "-pie -fPIE -fomit-frame-pointer"),
    (
        "tower32",
        "tower.c",
        "-m32 -fno-omit-frame-pointer -fno-jump-tables",
    ),
    ("session", SESSION, WITH_UAPI),
    (
        "self-monitor",
        "../../guest-kmod/examples/self-monitor.c",
        WITH_UAPI,
    ),
    ("bare", "bare-start.S bare.c", BARE_METAL),
];

fn main() {
    for folder in [
        "workloads",
        "../guest-kmod/examples",
        "../guest-kmod/include",
    ] {
        println!("cargo::rerun-if-changed={folder}");
    }
    let folder = std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR");
    for (name, sources, flags) in WORKLOADS {
        let status = Command::new("cc")
            .current_dir("workloads")
            .args(["-O2", "-Wall", "-Wextra", "-Werror"])
            .args(flags.split_whitespace().chain(sources.split(' ')))
            .arg("-o")
            .arg(Path::new(&folder).join(name))
            .status();
        let built = status.is_ok_and(|status| status.success());
        assert!(built, "cannot build {name}; run `scripts/setup.sh check`");
    }
}
