//! Stock rr, on a host without a PMU.

use tallyvm_tests::{Guest, cpu};

pub(crate) fn rr_goes_back_to_a_watchpoint() {
    const OUTPUT: &str = "watched 42, signals 20";
    let mut guest = Guest::boot("--cpus 1 --vpmu=source=exact");
    assert_eq!(
        guest.sh("rr record -n -o /tmp/trace $WORKLOADS/watched"),
        OUTPUT
    );
    assert_eq!(guest.sh("rr replay -a /tmp/trace"), OUTPUT);
    // On Zen, rr allows for so much skid that a step back takes minutes in a lab.
    let step_back = if cpu::is_intel() { "reverse-stepi" } else { "" };
    let said = guest.sh(&format!(
        "printf '%s\\n' 'handle SIGUSR1 nostop' 'break finish' continue 'watch -l watched' reverse-continue \\
             'set $was = $pc' {step_back} 'print $pc != $was' | rr replay /tmp/trace -- -q -nx",
    ));
    assert_eq!(said.contains("$1 = 1"), cpu::is_intel(), "{said}");
    let (_, back) = said
        .split_once("Old value = 42\nNew value = 1\n")
        .expect(&said);
    assert!(back.lines().next().unwrap().contains("culprit"), "{said}");
    assert!(!guest.stderr().contains("r825"), "{}", guest.stderr());
}
