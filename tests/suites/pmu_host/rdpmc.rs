//! RDPMC in a stock guest's user mode.

use tallyvm_tests::Guest;

pub(crate) const SEGFAULT: i32 = 128 + 11;

/// The loop, the first RDPMC and the move after it.
pub(crate) fn is_exact(guest: &mut Guest) {
    assert_eq!(guest.sh("rdpmc loop"), "2000002");
}

/// Each line has the least and the most that 1,000 runs of five instructions counted.
pub(crate) fn forced_exits_add_nothing(guest: &mut Guest) {
    assert_eq!(guest.sh("rdpmc exits"), "emulated 5 5\nfaulting 5 5");
}

pub(crate) fn bad_ones_fault(guest: &mut Guest) {
    assert_eq!(guest.try_sh("rdpmc bad-index").0, SEGFAULT);
    assert_eq!(guest.try_sh("rdpmc unasked").0, SEGFAULT);
}
