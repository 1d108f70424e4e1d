//! Guests that take their CPU for another than the host's.

use tallyvm_tests::Guest;

const ILLEGAL_INSTRUCTION: i32 = 128 + 4;

/// On an AMD host, a guest that thinks it is on Intel is open to a SYSCALL from 32-bit code.
pub(crate) fn programs_of_32_bits_work(guest: &mut Guest) {
    assert_eq!(guest.sh("compat"), "32 bits");
    if guest.ps()["model"] == "intel" {
        for cpu in 0..2 {
            let (status, _) = guest.try_sh(&format!("taskset -c {cpu} compat syscall"));
            assert_eq!(status, ILLEGAL_INSTRUCTION);
        }
    }
}

pub(crate) fn linux_knows_the_cpu(guest: &mut Guest) {
    let name = guest.sh("cat /sys/bus/event_source/devices/cpu/caps/pmu_name");
    assert!(
        ["skylake", "sapphire_rapids"].contains(&name.as_str()),
        "{name}"
    );
}
