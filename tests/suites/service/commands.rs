//! Further commands in a running guest, and what any command finds there.

use std::fs;

use tallyvm_tests::Guest;
use tallyvm_tests::host::{self, wait_for};

pub(crate) fn exec_behaves_as_run_does(guest: &mut Guest) {
    let (name, folder) = (guest.name().to_owned(), guest.folder());
    let exec = |before: &str, command: &str| {
        host::try_sh(&format!(
            "cd {}; {before} tallyvm exec {name} {command}",
            folder.display()
        ))
    };
    guest.sh("echo inside > /run/note");
    let script =
        "-- sh -c 'cat - /run/note; echo $MINE $(umask) $(ulimit -n) $(ulimit -s) > here; exit 7'";
    let before = "umask 027; ulimit -S -n 3000; ulimit -S -s 4096; echo piped | MINE=1";
    assert_eq!(exec(before, script), (7, "piped\ninside\n".into()));
    assert_eq!(
        fs::read_to_string(folder.join("here")).unwrap(),
        "1 0027 3000 4096\n"
    );

    let apart = "--user nobody -- sh -c 'id -un; echo error >&2; kill -USR1 $$' 2> /dev/null";
    assert_eq!(exec("", apart), (138, "nobody\n".into()));
    let (status, said) = exec("", "-- nonesuch");
    assert!(
        status == 127 && said.contains("nonesuch: command not found"),
        "{said}"
    );

    let on_a_terminal = format!("stty rows 11 cols 77; tallyvm exec {name} -- stty size");
    let said = host::sh(&format!("script -qec '{on_a_terminal}' /dev/null"));
    assert!(said.contains("11 77"), "{said}");

    host::sh(&format!("tallyvm pause {name}"));
    assert_eq!(guest.ps()["state"], "paused");
    host::assert_refused(&format!("tallyvm exec {name} true"), &["paused", "resume"]);
    host::sh(&format!("tallyvm resume {name}"));
    assert_eq!(exec("", "true").0, 0);
}

pub(crate) fn exec_leaves_the_background_but_hangs_up(guest: &mut Guest) {
    let exec = format!("tallyvm exec {} -- sh -c", guest.name());
    let pid = host::sh(&format!("{exec} 'sleep 999 & echo $!'"));
    guest.sh(&format!("kill {pid}"));

    for (signal, heard) in [("TERM", "TERM"), ("KILL", "HUP")] {
        let trap = format!("trap \"touch /run/{heard}; exit\" {heard}; echo; sleep 999 & wait");
        let mut client = host::start_and_hold(&format!("exec {exec} '{trap}'"));
        host::sh(&format!("kill -{signal} {}", client.id()));
        client.wait().unwrap();
        wait_for(heard, || {
            guest.try_sh(&format!("test -e /run/{heard}")).0 == 0
        });
    }
}

pub(crate) fn the_kernels_modules_load(guest: &mut Guest) {
    guest.sh("PATH=$PATH:/sbin:/usr/sbin; modprobe loop && test -c /dev/loop-control");
}

pub(crate) fn unnamed_files_work_in_a_share(guest: &mut Guest) {
    assert_eq!(guest.sh("mkdir unnamed; cd unnamed; unnamed"), "0 1");
    let folder = guest.folder().join("unnamed");
    assert_eq!(
        fs::read_to_string(folder.join("named")).unwrap(),
        "before after"
    );
    // The guest closes files in the background.
    wait_for("the others to go", || {
        fs::read_dir(&folder).unwrap().count() == 1
    });
}
