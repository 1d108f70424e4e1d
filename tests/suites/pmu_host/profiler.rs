//! `record`, `stat` and `top`, on hardware events.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use nix::sys::signal::Signal;
use tallyvm_images::Cache;
use tallyvm_tests::host;
use tallyvm_tests::perf::{assert_near, stat};
use tallyvm_tests::profile::{Stacks, Watcher, wait_for_samples};
use tallyvm_tests::stacks::{assert_shares_follow_counts, of_process, sample_tower};
use tallyvm_tests::{Guest, Needs, Test, Vm, stock_kernels};
use vpmu_profile::State;

use crate::sampling;

/// With the host's module the guests here have all the counters. Its own suite has the profiler.
pub(crate) fn tests() -> Vec<Test> {
    let shared = |name, needs, body| {
        Test::in_guest(&format!("profiler::{name}"), needs, "--cpus 2 --vpmu", body)
            .needing(Needs::SpareCounters)
    };
    let alone = |name, body| Test::new(&format!("profiler::{name}"), Needs::SpareCounters, body);
    vec![
        shared(
            "shares_follow_counts",
            Needs::Lab,
            shares_follow_counts as fn(&mut Guest),
        ),
        shared(
            "halt_polling_is_the_hypervisors",
            Needs::Lab,
            halt_polling_is_the_hypervisors,
        ),
        shared(
            "the_guests_perf_is_undisturbed",
            Needs::Lab,
            the_guests_perf_is_undisturbed,
        ),
        shared(
            "vms_and_the_host_stay_apart",
            Needs::Lab,
            vms_and_the_host_stay_apart,
        ),
        shared(
            "sampling_tells_of_its_own_cost",
            Needs::Lab,
            sampling_tells_of_its_own_cost,
        ),
        shared(
            "stacks_pass_through_signal_handlers",
            Needs::Counters,
            stacks_pass_through_signal_handlers,
        ),
        shared(
            "only_cut_stacks_are_marked",
            Needs::Counters,
            only_cut_stacks_are_marked,
        ),
        shared(
            "a_recording_may_go_to_stdout",
            Needs::Counters,
            a_recording_may_go_to_stdout,
        ),
        shared("stat_counts_by_state", Needs::Lab, stat_counts_by_state),
        shared(
            "hostile_names_stay_text",
            Needs::Counters,
            hostile_names_stay_text,
        ),
        shared(
            "another_kernels_symbols_are_refused",
            Needs::OtherKernel,
            another_kernels_symbols_are_refused,
        ),
        shared(
            "symbols_come_from_a_folder",
            Needs::Counters,
            symbols_come_from_a_folder,
        ),
        shared(
            "a_recorder_may_stall_or_die",
            Needs::Counters,
            a_recorder_may_stall_or_die,
        ),
        shared(
            "a_full_disk_ends_only_the_recording",
            Needs::Lab,
            a_full_disk_ends_only_the_recording,
        ),
        alone(
            "bare_metal_is_named_from_its_elf",
            bare_metal_is_named_from_its_elf as fn(),
        ),
    ]
}

fn shares_follow_counts(guest: &mut Guest) {
    let stacks = assert_shares_follow_counts(
        guest,
        1_000_003,
        "tower U 100; tower k 50000; tower x 100000 exiter",
    );
    let cost_of_exits = stacks.with(";hypervisor;exiter;");
    cost_of_exits.assert_most_have(";main;a;b;", 80.0);
    cost_of_exits
        .with(";main;a;b;")
        .assert_most_have(";[exit:cpuid];", 80.0);
}

fn halt_polling_is_the_hypervisors(guest: &mut Guest) {
    // An emulated host's halts are long, so it has to poll for longer.
    let limit = "/sys/module/kvm/parameters/halt_poll_ns";
    let usual = fs::read_to_string(limit).unwrap();
    fs::write(limit, "20000000").unwrap();
    let mut counter = Watcher::start(&format!("stat {} --json -e cpu-clock", guest.name()));
    let stacks = assert_shares_follow_counts(guest, 500_009, "taskset 1 tower H 1500");
    fs::write(limit, usual).unwrap();

    let vcpu = &counter.json()["vms"][0]["vcpus"][0];
    assert!(
        vcpu["successful_polls"].as_u64() > Some(0) && vcpu["polling"].as_f64() > Some(0.0),
        "{vcpu}"
    );
    stacks
        .with(";kvm_vcpu_halt;")
        .assert_most_have(";hypervisor;", 100.0);
}

fn the_guests_perf_is_undisturbed(guest: &mut Guest) {
    let mut recorder = Watcher::record(&format!("{} -c 3000017", guest.name()));
    for _ in 0..2 {
        assert_eq!(
            stat(guest, "instructions:u,branches:u", "loop"),
            [2_000_004, 1_000_000]
        );
    }
    sampling::samples_follow_the_work(guest);
    let split = recorder.stacks().with(";guest-user;split;");
    split.assert_most_have(";main;heavy;", 65.0);
    assert_eq!(guest.ps()["losses"], serde_json::json!([]));
}

fn vms_and_the_host_stay_apart(idle: &mut Guest) {
    let mut recorder = Watcher::record("--all -c 10000019");
    // It starts after the recorder.
    let mut busy = Vm::bare("--vpmu --append busy");
    busy.read_to("counters");
    host::sh("tower U 1500");
    recorder.wait_for(|hot| hot.vm == busy.name() && hot.state == State::GuestKernel);
    let of =
        |stacks: &Stacks, vm: &str| stacks.such_that(|stack| stack.starts_with(&format!(";{vm};")));
    let while_idle = Stacks::read(&recorder.file());
    assert!(
        of(&while_idle, idle.name()).total() * 5 < of(&while_idle, busy.name()).total(),
        "{while_idle:?}"
    );

    sample_tower(idle, &recorder, "tower U", "inside");
    let stacks = recorder.stacks();
    stacks
        .with(";inside;")
        .assert_most_have(&format!(";{};", idle.name()), 100.0);
    stacks
        .with(";kernel_main;")
        .assert_most_have(&format!(";{};", busy.name()), 100.0);
    of(&stacks, "-")
        .with(";host;tower;")
        .assert_most_have(";main;a;b;", 95.0);
}

fn sampling_tells_of_its_own_cost(guest: &mut Guest) {
    for (period, is_distorted) in [(50_021, true), (5_000_011, false)] {
        let mut recorder =
            Watcher::record(&format!("{} -e instructions -c {period}", guest.name()));
        guest.try_sh("timeout 2 tower U");
        recorder.signal(Signal::SIGINT);
        let report = format!("tallyvm report {}", recorder.file().display());
        for text in [recorder.wait().1, &host::sh(&report)] {
            assert_eq!(text.contains("sampling's own work"), is_distorted, "{text}");
        }
    }
}

fn stacks_pass_through_signal_handlers(guest: &mut Guest) {
    let mut recorder = Watcher::record(guest.name());
    sample_tower(guest, &recorder, "tower S", "signalled");
    (recorder.stacks().with(";handler;")).assert_most_have(";main;a;b;", 95.0);
}

fn only_cut_stacks_are_marked(guest: &mut Guest) {
    let mut recorder = Watcher::record(guest.name());
    sample_tower(guest, &recorder, "tower DU", "diver");
    let stacks = of_process(&recorder.stacks(), "diver");
    stacks
        .with(";dive;")
        .assert_most_have(";diver;[truncated];dive;", 95.0);
    let whole = stacks.with(";main;");
    assert!(
        whole.total() > 0 && whole.with("[truncated]").total() == 0,
        "{whole:?}"
    );
}

fn a_recording_may_go_to_stdout(guest: &mut Guest) {
    let record = format!("tallyvm record {} --duration 500ms -o -", guest.name());
    let report = host::sh(&format!("{record} | tallyvm report /dev/stdin"));
    assert!(
        report.contains("samples") && !report.contains("cut short"),
        "{report}"
    );
}

fn stat_counts_by_state(guest: &mut Guest) {
    const ROUNDS: u64 = 500;
    let mut counter = Watcher::start("stat --all --json -e instructions");
    guest.sh(&format!("taskset 2 tower Ux {ROUNDS}"));
    let report = counter.json();
    let vm = &report["vms"][0];
    let count = |state: &str| vm["events"][0][state]["count"].as_u64().unwrap();
    assert_near(count("guest-user"), ROUNDS * 2_000_006, 1);
    assert!(
        count("guest-kernel") > 0 && count("hypervisor") > 0,
        "{report}"
    );
    assert!(
        report["host"]["instructions"]["count"].as_u64() > Some(0),
        "{report}"
    );

    let [idle, busy] = [0, 1].map(|id| &vm["vcpus"][id]);
    assert!(busy["exits"]["cpuid"].as_u64() >= Some(ROUNDS), "{busy}");
    assert!(idle["exits"]["cpuid"].as_u64() < Some(ROUNDS), "{idle}");
    assert!(
        busy["running"].as_f64() > idle["running"].as_f64(),
        "{report}"
    );
    assert!(
        idle["halted"].as_f64() > busy["halted"].as_f64(),
        "{report}"
    );
}

fn hostile_names_stay_text(guest: &mut Guest) {
    guest.sh(r#"tower U 0 "$(printf '<script>;\n\033[2J')" >/dev/null & echo $! >/tmp/pid"#);
    let mut recorder = Watcher::record(guest.name());
    let top = host::sh("tallyvm top -I 2s --duration 4s");
    let stacks = recorder.stacks();
    guest.sh("kill $(cat /tmp/pid)");

    let is_hot = |line: &str| {
        line.contains("<script>") && line.contains("guest-user") && line.ends_with(" b")
    };
    assert!(top.lines().any(is_hot) && top.contains("HALTED"), "{top}");
    assert!(stacks.with("<script>").total() > 0, "{stacks:?}");
    let report = |format| {
        host::sh(&format!(
            "tallyvm report {} --format {format}",
            recorder.file().display()
        ))
    };
    let svg = report("svg");
    assert!(svg.contains("&lt;script&gt;") && !svg.contains("<script>;"));
    for text in [top, svg, report("text"), report("folded")] {
        assert!(!text.contains('\x1b'));
    }
}

fn another_kernels_symbols_are_refused(guest: &mut Guest) {
    let cache = Cache::open().unwrap();
    let (_, other) = &stock_kernels()[1];
    let folder = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(other.elf(&cache).unwrap(), folder.path().join("vmlinux")).unwrap();
    let symbols = format!("--symbols {}", folder.path().display());

    let mut recorder = Watcher::record(&format!("{} {symbols}", guest.name()));
    guest.sh("tower k 20000");
    recorder.signal(Signal::SIGINT);
    let (status, said) = recorder.wait();
    assert!(
        status == Some(1) && said.contains("vmlinux") && said.contains("build"),
        "{said}"
    );
    let (status, text) = host::try_sh(&format!(
        "tallyvm report {} {symbols} --format folded",
        recorder.file().display()
    ));
    assert!(
        status == 1 && text.contains("vmlinux") && text.contains(";do_syscall_64;"),
        "{text}"
    );
}

/// The guest has only a stripped copy of the program.
fn symbols_come_from_a_folder(guest: &mut Guest) {
    let folder = tempfile::tempdir().unwrap();
    let symbols = format!("--symbols {}", folder.path().display());
    host::sh(&format!(
        "cp $WORKLOADS/tower {}/elsewhere",
        folder.path().display()
    ));
    guest.sh("strip $WORKLOADS/tower -o /dev/shm/private");
    let mut with = Watcher::record(&format!("{} {symbols}", guest.name()));
    let mut without = Watcher::record(guest.name());
    sample_tower(guest, &without, "/dev/shm/private U", "private");

    of_process(&with.stacks(), "private").assert_most_have(";main;a;b;", 90.0);
    without
        .stacks()
        .with(";guest-user;private;")
        .assert_most_have(";[private];", 90.0);
    let later = host::sh(&format!(
        "tallyvm report {} {symbols} --format folded --comm private",
        without.file().display()
    ));
    assert!(later.contains(";b "), "{later}");
}

fn a_recorder_may_stall_or_die(guest: &mut Guest) {
    let mut recorder = Watcher::record(&format!("{} -F 499", guest.name()));
    assert_eq!(
        recorder.file().metadata().unwrap().permissions().mode() & 0o077,
        0
    );
    let report = format!("tallyvm report {}", recorder.file().display());
    let mut seconds = 4;
    host::wait_for("the loss to show", || {
        // A slow host takes longer to fill the ring.
        seconds *= 2;
        recorder.signal(Signal::SIGSTOP);
        guest.try_sh(&format!("timeout {seconds} tower U"));
        recorder.signal(Signal::SIGCONT);
        guest.sh("tower U 100");
        host::sh(&report).contains("fell behind")
    });

    recorder.signal(Signal::SIGKILL);
    recorder.wait();
    assert!(Stacks::read(&recorder.file()).with(";main;a;b;").total() > 0);
    assert!(host::sh(&report).contains("cut short"));
    guest.sh("tower U 10");
}

fn a_full_disk_ends_only_the_recording(guest: &mut Guest) {
    host::sh("mkdir -p /run/small && mount -t tmpfs -o size=16k small /run/small");
    let mut recorder = Watcher::start(&format!("record {} -o /run/small/recording", guest.name()));
    guest.sh("tower Ukx >/dev/null & echo $! >/tmp/pid");
    let (status, said) = recorder.wait();
    assert!(
        status == Some(1) && said.contains("No space left"),
        "{said}"
    );
    guest.sh("kill $(cat /tmp/pid)");
    assert!(Stacks::read("/run/small/recording".as_ref()).total() > 0);
    host::sh("umount /run/small");
}

fn bare_metal_is_named_from_its_elf() {
    let mut vm = Vm::bare("--vpmu --append spin --record recording -F 199");
    vm.read_to("counters");
    let file = vm.folder().join("recording");
    wait_for_samples(&file, |hot| hot.comm == "bare");
    vm.signal(Signal::SIGINT);
    let ended = vm.finish();
    assert!(
        ended.status == Some(130) && ended.stderr.contains("samples are in recording"),
        "{ended:?}"
    );
    let spinning = Stacks::read(&file).with(";bare;").with("kernel_main;");
    let exit = format!(";[exit:{}];", tallyvm_tests::cpu::wrmsr_exit());
    assert!(spinning.with(&exit).total() > 20, "{spinning:?}");
}
