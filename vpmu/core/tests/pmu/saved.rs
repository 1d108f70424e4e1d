//! A vPMU that is saved on one host, and restored on another.

use vpmu_core::{Fault, Layout, Vendor, Vpmu};

use crate::rig::{ENABLE, FakeSource, Host, INSTRUCTIONS, INTERRUPT, RANGE, Rig, USER, VENDORS};

fn moved(from: &mut Rig) -> Rig {
    let mut to = Rig::new(from.layout.vendor(), 6);
    to.vpmu.restore(&from.vpmu.save(), to.now).unwrap();
    assert_eq!(to.vpmu.save(), from.vpmu.save());
    to.enter();
    to
}

#[test]
fn counts_go_on_and_an_overflow_interrupts_once() {
    for vendor in VENDORS {
        let mut before = Rig::new(vendor, 6);
        before.preset(0, RANGE - 15_000);
        before.select(0, INSTRUCTIONS | INTERRUPT);
        before.preset(1, 7 << 32);
        before.select(1, 0xc0 | USER | ENABLE);
        before.run(10);

        let mut after = moved(&mut before);
        after.run(10);
        assert_eq!([after.count(0), after.count(1)], [5000, (7 << 32) + 20_000]);
        assert_eq!((after.status(), after.apic.interrupts), (1, 1));

        let mut later = moved(&mut after);
        later.run(10);
        assert_eq!((later.status(), later.apic.interrupts), (1, 0));
    }
}

#[test]
fn an_interrupt_that_was_still_owed_comes_after_the_restore() {
    for vendor in VENDORS {
        let mut before = Rig::new(vendor, 6);
        before.preset(0, RANGE - 1);
        before.select(0, INSTRUCTIONS | INTERRUPT);
        before.host.borrow_mut().step();
        let after = moved(&mut before);
        assert_eq!([before.apic.interrupts, after.apic.interrupts], [0, 1]);
    }
}

#[test]
fn another_layout_is_refused() {
    let mut rig = Rig::new(Vendor::Amd, 6);
    for (vendor, counters) in [(Vendor::Amd, 5), (Vendor::Intel, 6)] {
        let layout = Layout::new(vendor, counters, |_| true);
        let mut other = Vpmu::new(layout, Box::new(FakeSource(Host::new(6))));
        assert_eq!(other.restore(&rig.vpmu.save(), rig.now), Err(Fault));
    }
}
