# Each target installs what it needs first: see scripts/setup.sh.

PREFIX ?= /usr/local
# Where setup.sh's rustup puts cargo. It goes first only when the cargo on PATH will not do.
export PATH := $(shell scripts/setup.sh --path)

TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
TALLYVM := $(TARGET)/release/tallyvm

.PHONY: build demo test test-hosts check bench soak fuzz deb install
.NOTPARALLEL:

build:
	@scripts/setup.sh build
	cargo build --release --locked -p tallyvm

# Counts a loop of 2,000,004 instructions and 1,000,000 branches in a guest, then profiles another
# guest from the host.
demo: build
	@scripts/setup.sh demo
	@scripts/kvm-capable.sh || $(TALLYVM) lab --pmu -- true
	$(CC) -nostdlib -static -o $(TARGET)/loop tests/workloads/loop.S
	$(TALLYVM) run --vpmu -- perf stat -e cycles:u,instructions:u,branches:u $(TARGET)/loop
	$(CC) -O2 -o $(TARGET)/tower tests/workloads/tower.c
	$(TALLYVM) run --record $(TARGET)/demo.rec -- $(TARGET)/tower ssssssssssssssssxk 150000
	$(TALLYVM) report $(TARGET)/demo.rec -o $(TARGET)/demo.svg
	@echo "The flame graph is $(TARGET)/demo.svg"

check:
	@scripts/setup.sh check
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	shellcheck .ci/run scripts/*.sh dist/postinst dist/prerm
	cargo test --locked --workspace --exclude tallyvm-tests
	cargo test --locked -p tallyvm-tests --test kmod_lint

test: check build
	@scripts/setup.sh test
	TALLYVM=$(TALLYVM) cargo test --locked -p tallyvm-tests --no-fail-fast

# `test` runs the vPMU's suites on one host, and this on the other three.
test-hosts: build
	@scripts/setup.sh test
	for host in 6.12+kmod 6.1+kmod 6.1; do \
	    TALLYVM=$(TALLYVM) TALLYVM_TEST_HOST=$$host TALLYVM_TEST_LAB=1 cargo test --locked \
	        -p tallyvm-tests --test pmu_host --test plain_host --test following || exit; \
	done
	TALLYVM=$(TALLYVM) TALLYVM_TEST_HOST=6.1+kmod TALLYVM_TEST_LAB=1 cargo test --locked \
	    -p tallyvm-tests --test host_module

bench: build
	TALLYVM=$(TALLYVM) cargo bench --locked -p vpmu-profile --bench report
	@scripts/setup.sh test
	TALLYVM=$(TALLYVM) cargo test --locked -p tallyvm-tests \
	    --test broker_bench --test cost_bench --test follower_bench --test module_bench -- --nocapture

soak: build
	@scripts/setup.sh test
	@scripts/setup.sh soak
	TALLYVM=$(TALLYVM) TALLYVM_TEST_TIMEOUT=60m cargo test --locked -p tallyvm-tests --test soak -- --nocapture

# SECONDS for each of TARGETS, or of all.
SECONDS ?= 180
fuzz:
	@scripts/setup.sh build
	@scripts/setup.sh fuzz
	scripts/fuzz.sh $(SECONDS) $(TARGETS)

deb: build
	scripts/deb.sh $(TALLYVM) $(TARGET)

# Under sudo this installs what `make` built, since root seldom has a Rust toolchain.
install: $(if $(and $(SUDO_USER),$(wildcard $(TALLYVM))),,build)
	install -D -m 755 $(TALLYVM) $(DESTDIR)$(PREFIX)/bin/tallyvm
	$(TALLYVM) manuals $(DESTDIR)$(PREFIX)/share
