//! Ring 0 of a 32-bit guest.

use tallyvm_tests::{Needs, Test, Vm};

pub(crate) fn tests() -> Vec<Test> {
    let test = |name, body: fn()| Test::new(&format!("bare_metal::{name}"), Needs::Nothing, body);
    vec![
        Test::new(
            "bare_metal::is_counted_exactly",
            Needs::ServedRdpmc,
            is_counted_exactly,
        ),
        test("works_the_debug_store", works_the_debug_store),
        test(
            "a_triple_fault_shows_its_last_branches",
            a_triple_fault_shows_its_last_branches,
        ),
    ]
}

fn is_counted_exactly() {
    for model in ["intel", "amd"] {
        let ended = Vm::bare(&format!(
            "--vpmu=model={model},source=exact,counters=2,on-loss=fail"
        ))
        .finish();
        let counts =
            "loop 2000002\nloop 2000002\nexact-sequences 1000\nunmasked 1\nstatus 1\nmasked 0\n";
        assert!(
            ended.stdout.contains(counts) && ended.status == Some(42),
            "{ended:?}"
        );
    }
}

fn works_the_debug_store() {
    for how in ["fast", "step"] {
        let ended = Vm::start(&format!(
            "--kernel $WORKLOADS/bare-bts --vpmu=bts=on,follow={how}"
        ))
        .finish();
        let sound =
            "filtered 0\ncircular 3\nright 1\nbeyond 0\ninterrupts 1\nat-once 1\nfull 10\ntail 1\n";
        assert_eq!(
            ended.stdout,
            format!("{sound}misaligned 3\nalive 1\n"),
            "{ended:?}"
        );
        assert_eq!(ended.summary["dropped_branches"], 12 + 300);
        assert!(ended.status == Some(42) && ended.lost("branches-dropped"));
    }
}

fn a_triple_fault_shows_its_last_branches() {
    let ended = Vm::start("--kernel $WORKLOADS/bare-bts --vpmu=bts=on --append crash").finish();
    let leads_there = |line: &str| line.contains(" kernel_main => ") && line.ends_with(" crash");
    assert!(ended.stderr.lines().any(leads_there), "{ended:?}");
    assert_eq!(ended.summary["exit"]["reason"], "triple-fault");
}
