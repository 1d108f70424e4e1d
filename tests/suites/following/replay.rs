//! Stock rr, on a host without a PMU.

use tallyvm_tests::Guest;

pub(crate) fn rr_goes_back_to_a_watchpoint() {
    const OUTPUT: &str = "watched 42, signals 20";
    let mut guest = Guest::boot("--cpus 1 --vpmu=source=exact");
    assert_eq!(
        guest.sh("rr record -n -o /tmp/trace $WORKLOADS/watched"),
        OUTPUT
    );
    assert_eq!(guest.sh("rr replay -a /tmp/trace"), OUTPUT);
    let said = guest.sh(
        "printf '%s\\n' 'handle SIGUSR1 nostop' 'break finish' continue 'watch -l watched' reverse-continue |
         rr replay /tmp/trace -- -q -nx",
    );
    let (_, back) = said
        .split_once("Old value = 42\nNew value = 1\n")
        .expect(&said);
    assert!(back.lines().next().unwrap().contains("culprit"), "{said}");
    assert!(!guest.stderr().contains("r825"), "{}", guest.stderr());
}
