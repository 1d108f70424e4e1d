# Each target installs what it needs first: see scripts/setup.sh.

PREFIX ?= /usr/local
# Where setup.sh's rustup puts cargo. It goes first only when the cargo on PATH will not do.
export PATH := $(shell scripts/setup.sh --path)

TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
TALLYVM := $(TARGET)/release/tallyvm
# Always the whole workspace: fewer packages would have other features, and be compiled again.
CARGO_TEST := TALLYVM=$(TALLYVM) cargo test --locked --workspace

.PHONY: build demo test test-hosts check check-source bench soak fuzz deb install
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

check-source:
	@scripts/setup.sh check
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	@# The lab's suites are not among all targets, since `cargo test` must leave them out.
	cargo clippy --locked --workspace --test '*' -- -D warnings
	shellcheck .ci/run scripts/*.sh dist/postinst dist/prerm
	$(CARGO_TEST)

check: check-source
	$(CARGO_TEST) --test kmod_lint

# The tables are in tests/jobs/tables.rs. JOBS="NAME..." runs only those.
test: $(if $(JOBS),,check-source) build
	@scripts/setup.sh test
	$(CARGO_TEST) --test jobs -- $(JOBS)

test-hosts: build
	@scripts/setup.sh test
	@scripts/setup.sh hosts
	TALLYVM_TEST_LAB=1 $(CARGO_TEST) --test jobs -- --hosts $(JOBS)

bench: build
	@scripts/setup.sh test
	@scripts/setup.sh bench
	mkdir -p $(TARGET)/bench
	TALLYVM=$(TALLYVM) TALLYVM_PAGES=$(TARGET)/bench cargo bench --locked -p vpmu-profile --bench report
	for page in $(TARGET)/bench/*.html; do TALLYVM_PAGE=$$page $(CARGO_TEST) --quiet --test browser || exit; done
	$(CARGO_TEST) --test broker_bench --test cost_bench --test follower_bench --test module_bench \
		--test profiler_bench

soak: build
	@scripts/setup.sh test
	@scripts/setup.sh soak
	TALLYVM_TEST_TIMEOUT=60m $(CARGO_TEST) --test soak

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
