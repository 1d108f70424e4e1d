#!/bin/sh
# Installs what a make target needs, and says nothing when nothing is missing.
#
#   setup.sh build|check|demo|test|hosts|bench|soak|fuzz
#   setup.sh --path      prints the PATH on which the right cargo is, or will be, found
set -eu

scripts=$(dirname "$0")
tools=${CARGO_TARGET_DIR:-$scripts/../target}/tools
rust_version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' "$scripts/../Cargo.toml")
cargo_bin=${CARGO_HOME:-$HOME/.cargo}/bin

build_packages="build-essential ca-certificates libcap-ng0 libprotobuf-dev protobuf-compiler"
# QEMU for the plain lab, and what it takes to build the one with a PMU, and Bochs.
lab_packages="qemu-system-x86 ninja-build meson pkg-config libglib2.0-dev libpixman-1-dev
    libfdt-dev dpkg-dev patch flex bison xz-utils"

say() {
    echo "setup: $*" >&2
}

die() {
    say "$@"
    exit 1
}

as_root() {
    if [ "$(id -u)" = 0 ]; then
        "$@"
    elif command -v sudo >/dev/null; then
        sudo "$@"
    else
        die "there is no sudo; run this as root, then try again: $*"
    fi
}

# Takes one list of packages, separated by white space.
install_packages() {
    # Elsewhere the names differ. Whatever is missing will say so when it is needed.
    command -v dpkg-query >/dev/null || return 0

    wanted=$1
    set --
    for package in $wanted; do
        dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null | grep -qx installed ||
            set -- "$@" "$package"
    done
    [ $# -gt 0 ] || return 0

    say "installing $*"
    as_root sh -c "apt-get -qq update; DEBIAN_FRONTEND=noninteractive \
apt-get -qq -o DPkg::Lock::Timeout=600 install --no-install-recommends $*"
}

# Ubuntu has no linux-perf, and a perf from anywhere will do.
perf_package() {
    perf --version >/dev/null 2>&1 || echo linux-perf
}

# Debian has pprof only as a part of Go, in which a workload is written too.
pprof_package() {
    go tool -n pprof >/dev/null 2>&1 || echo golang-go
}

# Installed, these would start servers. The tests need only their programs.
unpack_servers() {
    command -v apt-get >/dev/null || return 0
    [ -x "$tools/usr/bin/etcd" ] && [ -x "$tools/usr/bin/promtool" ] && return

    say "unpacking etcd-server and prometheus"
    mkdir -p "$tools"
    (
        cd "$tools"
        apt-get -qq download etcd-server prometheus 2>/dev/null ||
            { as_root apt-get -qq update && apt-get -qq download etcd-server prometheus; }
        for package in ./*.deb; do
            dpkg -x "$package" . && rm "$package"
        done
    )
}

make_debian_root() {
    if [ -f "$tools/debian.img" ] && [ -f "$tools/debian.qcow2" ] || ! grep -qx 'VERSION_CODENAME=bookworm' /etc/os-release; then
        return 0
    fi
    say "making a Debian root with debootstrap"
    as_root rm -rf "$tools/debian" "$tools"/debian.*
    as_root "$scripts/debian-root.sh" "$(realpath "$tools")/debian"
}

cargo_is_recent() {
    found=$(cargo --version 2>/dev/null | cut -d ' ' -f 2)
    [ -n "$found" ] && printf '%s\n' "$rust_version" "$found" | sort -C -V
}

install_rust() {
    cargo_is_recent && return
    PATH=$cargo_bin:$PATH
    cargo_is_recent && return

    say "installing Rust $rust_version with rustup"
    if ! command -v rustup >/dev/null; then
        install_packages curl
        installer=$(curl --proto '=https' --tlsv1.2 -sSf https://sh.rustup.rs) ||
            die "cannot fetch rustup; install Rust $rust_version or later (https://rustup.rs), then try again"
        echo "$installer" | sh -s -- -y -q --no-modify-path --default-toolchain none
    fi
    rustup toolchain install "$rust_version" --profile minimal -c rustfmt -c clippy
    # For this checkout only: the user's default toolchain stays as it is.
    rustup override set --path "$scripts/.." "$rust_version"
}

install_linters() {
    cargo fmt --version >/dev/null 2>&1 && cargo clippy --version >/dev/null 2>&1 && return
    command -v rustup >/dev/null || die "install rustfmt and clippy for your Rust toolchain"
    rustup component add rustfmt clippy
}

case ${1-} in
--path)
    if cargo_is_recent; then echo "$PATH"; else echo "$cargo_bin:$PATH"; fi
    ;;
build)
    install_packages "$build_packages"
    install_rust
    ;;
check)
    install_packages "$build_packages dwz e2fsprogs gcc-multilib qemu-utils shellcheck sparse xz-utils $(perf_package) $(pprof_package)"
    install_rust
    install_linters
    ;;
demo)
    "$scripts/kvm-capable.sh" && lab_packages=
    install_packages "$(perf_package) $lab_packages"
    ;;
test)
    command -v node >/dev/null || install_packages nodejs
    install_packages "$(perf_package) $(pprof_package) bsdutils busybox-static chromium curl e2fsprogs
        fdisk gdb iproute2 kmod likwid openssl passt python3-jsonschema rr util-linux $lab_packages"
    # Last, since installing QEMU removes a backported version of this.
    install_packages qemu-utils
    unpack_servers
    ;;
hosts)
    install_packages "bc bison bolt-19 debootstrap dwarves flex libelf-dev llvm-14 valgrind"
    make_debian_root
    "$scripts/frame-pointer-kernel.sh" -j"$(nproc)"
    ;;
bench)
    install_packages "python3 sqlite3 valgrind"
    ;;
soak)
    install_packages debootstrap
    make_debian_root
    ;;
fuzz)
    install_packages "e2fsprogs qemu-utils"
    cargo fuzz --version >/dev/null 2>&1 || cargo install --locked cargo-fuzz
    ;;
*)
    die "usage: $0 build|check|demo|test|hosts|bench|soak|fuzz"
    ;;
esac
