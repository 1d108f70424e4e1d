//! A C++ service with two bugs, as its engineer would look for them.

use tallyvm_tests::perf::assert_near;
use tallyvm_tests::profile::{Stacks, Watcher};
use tallyvm_tests::{Guest, Vm, host};

const SOURCE: &str = include_str!("../../workloads/service.cc");

/// The first row of the table that has this title.
fn first_row(report: &str, title: &str) -> String {
    let mut lines = report.lines().skip_while(|line| !line.starts_with(title));
    Vec::from_iter(lines.nth(2).expect(report).split_whitespace()).join(" ")
}

pub(crate) fn its_two_bugs_are_found(guest: &mut Guest) {
    let mut recorder = Watcher::record(&format!("{} --off-cpu", guest.name()));
    let said = guest.sh("service 3000");
    let stacks = recorder.stacks().with(";guest-user;service;");
    stacks.assert_most_have(";handle;Index::find;", 55.0);

    let report = recorder.report("--threads");
    assert!(
        first_row(&report, "Hottest functions").ends_with(" Index::find"),
        "{report}"
    );
    assert!(
        first_row(&report, "Threads").contains("service worker ("),
        "{report}"
    );
    let hot = SOURCE
        .lines()
        .position(|line| line.ends_with("// HOT"))
        .unwrap()
        + 1;
    let report = recorder.report("--lines --thread worker");
    let line = format!(" Index::find (service.cc:{hot})");
    assert!(
        first_row(&report, "Hottest lines").ends_with(&line),
        "{report}"
    );
    let report = recorder.report("--no-inline");
    assert!(
        first_row(&report, "Hottest functions").ends_with(" handle"),
        "{report}"
    );

    let waits =
        |thread| Stacks::read_with(&recorder.file(), &format!("--off-cpu --thread {thread}"));
    let sleeping = waits("flusher")
        .with(";Journal::flush;")
        .with(";do_nanosleep;");
    let waiting = waits("worker").with(";handle;Journal::append;");
    assert!(
        waiting.percent(&waiting.with("futex_wait")) > 90.0,
        "{waiting:?}"
    );
    for (found, own) in [sleeping, waiting].iter().zip(said.split(' ')) {
        println!(
            "{} us off the CPU, where the service measured {own}",
            found.total()
        );
        assert_near(found.total(), own.parse().unwrap(), 10);
    }
    let report = recorder.report("--off-cpu --comm service");
    for words in ["worker (2 threads)", "Journal::append", "Journal::flush"] {
        assert!(report.contains(words), "{report}");
    }
}

pub(crate) fn a_slower_function_is_named(guest: &mut Guest) {
    let [older, newer] = [0, 20].map(|percent| {
        let mut recorder = Watcher::record(&format!("{} -e instructions -c 700001", guest.name()));
        guest.sh(&format!("service 3000 {percent}"));
        recorder.stacks();
        recorder
    });
    let report = newer.report(&format!(
        "--diff {} --state guest-user",
        older.file().display()
    ));
    println!("{report}");
    assert!(first_row(&report, "Functions whose share grew").ends_with(" checksum"));
}

pub(crate) fn top_takes_a_name(guest: &mut Guest) {
    let mut other = Vm::bare("--append spin");
    other.read_to("cmdline");
    let pid = guest.sh("service 100000000 >/dev/null & echo $!");
    let mut top = String::new();
    host::wait_for("the function to show", || {
        top = host::sh(&format!(
            "tallyvm top {} -F 99 -I 2s --duration 8s",
            guest.name()
        ));
        top.contains("Index::find")
    });
    guest.sh(&format!("kill {pid}"));
    assert!(!top.contains(other.name()), "{top}");
}

pub(crate) fn run_takes_the_options() {
    let mut vm = Vm::start("--record rec -e instructions -c 500009 --off-cpu -- sleep 2");
    assert_eq!(vm.finish().status, Some(0));
    let report = |words| {
        host::sh(&format!(
            "tallyvm report {}/rec {words}",
            vm.folder().display()
        ))
    };
    let (samples, waits) = (report(""), report("--off-cpu --comm sleep"));
    assert!(
        first_row(&samples, "Sources").contains("instructions 500009"),
        "{samples}"
    );
    assert!(
        samples.contains("tallyvm [host]") || samples.contains("share [host]"),
        "{samples}"
    );
    assert!(waits.contains("do_nanosleep"), "{waits}");
}
