//! Guests and the host on the same counters.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use tallyvm_tests::cpu::{self, raw_events, spell};
use tallyvm_tests::host::{self, Agent, Setting};
use tallyvm_tests::perf::{Profile, RECORD, assert_near, stat};
use tallyvm_tests::profile::Watcher;
use tallyvm_tests::{Guest, Vm};

const ROUNDS: u64 = 500_000;

/// Pairs of events, and what the bare-metal kernel's `mix` has of them.
fn pairs() -> [(String, [u64; 2]); 3] {
    // Two instructions end the count, and the last branch is not taken.
    const AT_THE_END: [i64; 6] = [2, 0, -1, 0, 0, 0];
    let events = raw_events();
    [[0, 1], [2, 3], [4, 5]].map(|pair| {
        let count = |n: usize| (events[n].per_round * ROUNDS).strict_add_signed(AT_THE_END[n]);
        let codes = pair.map(|n| format!("{:04x}", events[n].code));
        (codes.join(" "), pair.map(count))
    })
}

/// How many counters the module reserves by default, of those that this host has.
pub(crate) fn reserved() -> usize {
    cpu::general_counters().min(if cpu::is_intel() { 7 } else { 4 })
}

/// Three VMs that count six distinct events, over and over.
pub(crate) struct Trio(pub(crate) [Vm; 3]);

impl Trio {
    pub(crate) fn start(prefix: &str) -> Self {
        let options = "--kernel $WORKLOADS/bare --cpus 1 --memory 16M --vpmu=on-loss=fail";
        let start =
            |(events, _)| Vm::start_under(prefix, &format!("{options} --append 'mix {events}'"));
        Self(pairs().map(start))
    }

    pub(crate) fn assert_exact(&mut self, times: usize) {
        for _ in 0..times {
            for (vm, (_, truth)) in self.0.iter_mut().zip(pairs()) {
                let counts = ["first", "second"].map(|line| vm.read_to(line).1.parse::<u64>());
                assert_eq!(counts, truth.map(Ok));
            }
        }
    }

    /// Goes on checking until `work` is done, and a little longer.
    pub(crate) fn assert_exact_during(&mut self, work: impl FnOnce() + Send) {
        thread::scope(|scope| {
            let work = scope.spawn(work);
            while !work.is_finished() {
                self.assert_exact(1);
            }
        });
        self.assert_exact(5);
    }

    /// Checks what the faster ones have printed beyond the slowest.
    pub(crate) fn finish(self) {
        for (mut vm, (_, [first, second])) in self.0.into_iter().zip(pairs()) {
            host::sh(&format!("tallyvm stop {}", vm.name()));
            let ended = vm.finish();
            let round = format!("first {first}\nsecond {second}\n");
            assert!(
                round.starts_with(&ended.stdout.replace(&round, "")),
                "{ended:?}"
            );
            assert_eq!(ended.summary["losses"], serde_json::json!([]));
        }
    }
}

pub(crate) fn three_vms_share_two_counters() {
    let _limit = Setting::reservation(2);
    let mut trio = Trio::start("taskset -c 0");
    let sessions_come_and_go = || {
        host::sh(&format!(
            "perf stat -a -e cycles:D,branches:D,instructions:D sleep 0.3
             perf stat -a -e cycles,{} sleep 0.3",
            spell(&raw_events())
        ));
        host::sh(&format!(
            "{RECORD} --synth no -a -e instructions -c 1000003 sleep 0.3"
        ));
    };
    trio.assert_exact(1);
    assert!(trio.0.iter().all(|vm| vm.ps()["reserved"] == 2));
    trio.assert_exact_during(sessions_come_and_go);

    let pids = trio.0.each_ref().map(Vm::pid);
    let mut counter = Watcher::start("stat --all --json -e instructions");
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            for turn in (0..).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                host::move_to(pids[turn % 3], turn % 2);
                thread::sleep(std::time::Duration::from_millis(3));
            }
        });
        trio.assert_exact_during(|| {
            let _ends_bouncing = Flag(&is_done);
            sessions_come_and_go()
        });
    });
    for vm in counter.json()["vms"].as_array().unwrap() {
        assert!(vm["switches"][0]["migrations"].as_u64() > Some(10), "{vm}");
    }
    trio.finish();
}

struct Flag<'a>(&'a AtomicBool);

impl Drop for Flag<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// How many general counters pinned events get on each CPU.
pub(crate) fn left_to_the_host() -> usize {
    let events = vec!["branches:D"; cpu::general_counters()].join(",");
    let text = host::sh(&format!("perf stat -x, -a -A -e {events} true"));
    let counted = |cpu| {
        let counts = text.lines().filter_map(|line| line.strip_prefix(cpu));
        counts
            .filter(|count| count.starts_with(|digit| ('1'..='9').contains(&digit)))
            .count()
    };
    assert_eq!(counted("CPU0,"), counted("CPU1,"), "{text}");
    counted("CPU0,")
}

pub(crate) fn a_reservation_outranks_later_events() {
    let mut guest = Guest::boot("--vpmu=on-loss=fail");
    assert_eq!(left_to_the_host(), cpu::general_counters() - reserved());
    assert!(host::sh("tallyvm ps").contains("hardware+kmod"));
    assert!(host::sh("tallyvm doctor").contains(&format!("reserves {} counters", reserved())));

    let _agent = Agent::leave(0);
    let events = &raw_events()[..4];
    let group = format!("{{{}}}", spell(events));
    assert_eq!(stat(&mut guest, &group, "loop"), cpu::in_loop(events));
    guest.sh(&format!("{RECORD} -e instructions:u -c 2000003 split 5"));
    assert_near(Profile::read(&mut guest).total(), 100, 2);
    guest.assert_clean_log();
}

pub(crate) fn kvms_own_vpmu_is_ousted() {
    let mut qemu = host::shell(
        "exec timeout 5m qemu-system-x86_64 -nodefaults -display none -serial stdio -accel kvm \
         -cpu host -kernel $WORKLOADS/bare -append busy 2>/dev/null",
    );
    let mut qemu = qemu.stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(qemu.stdout.take().unwrap()).lines();
    let mut counts = lines.filter_map(|line| line.ok()?.strip_prefix("loop ")?.parse::<u64>().ok());
    assert!(counts.next() > Some(2_000_000));
    let _agent = Agent::leave(0);
    // It still counts the WRMSR that it emulates.
    let is_ousted = counts.any(|count| count <= 2);
    host::sh(&format!("kill {}", qemu.id()));
    qemu.wait().unwrap();
    assert!(is_ousted);
}

pub(crate) fn earlier_events_keep_theirs() {
    let _agent = Agent::leave(1);
    let mut vm = Vm::bare("--vpmu --append busy");
    assert_eq!(vm.read_to("loop").1, "2000002");
    assert_eq!(vm.ps()["reserved"], 1);
}
