//! Each model's registers, against the manuals.

use vpmu_core::{Cpuid, Fault, Identity, Layout, Rings, Vendor, Vpmu};

use crate::rig::*;

#[test]
fn each_counter_counts_only_while_enabled() {
    for vendor in VENDORS {
        let mut rig = Rig::new(vendor, 6);
        for index in 0..COUNTERS.into() {
            rig.enable(0);
            rig.select(index, INSTRUCTIONS);
            rig.run(5);
            rig.enable(1 << index);
            rig.run(7);
            rig.select(index, 0);
            rig.run(5);
            assert_eq!(rig.count(index), 7000, "{vendor} counter {index}");
        }
    }
}

#[test]
fn ring_filters_apply_to_the_source_and_to_credits() {
    for vendor in VENDORS {
        let mut rig = Rig::new(vendor, 6);
        rig.select(0, INSTRUCTIONS);
        rig.select(1, INSTRUCTIONS & !USER | KERNEL);
        rig.select(2, INSTRUCTIONS & !USER);
        rig.run(1);
        rig.vpmu.retire(Rings::KERNEL);
        assert_eq!([0, 1, 2].map(|index| rig.count(index)), [1000, 1, 0]);
    }
}

#[test]
fn intel_fixed_counters_count_their_own_events() {
    let mut rig = Rig::new(Vendor::Intel, 6);
    rig.write(0x38d, 0x22);
    rig.enable(3 << 32);
    rig.run(2);
    assert_eq!([0, 1].map(|index| rig.count(1 << 30 | index)), [2000, 600]);
    assert_eq!(rig.vpmu.rdpmc(1 << 30 | 2), Err(Fault));
}

#[test]
fn intel_reserved_bits_fault_and_change_nothing() {
    let valid_bits = [
        (0x186, 0x3_ffdf_ffff),
        (0x1d9, 0x5803),
        (0x309, RANGE - 1),
        (0x38d, 0xbb),
        (0x38f, 0x3_0000_003f),
        (0x390, 0xc000_0003_0000_003f),
        (0x4c1, RANGE - 1),
        (0x345, 0),
        (0x38e, 0),
    ];
    for (msr, valid) in valid_bits {
        for bit in (0..64).map(|bit| 1u64 << bit) {
            let mut rig = Rig::new(Vendor::Intel, 6);
            let before = rig.vpmu.read_msr(msr);
            let faulted = rig.vpmu.write_msr(msr, bit).is_err();
            assert_eq!(faulted, valid & bit == 0, "bit {bit:#x} of MSR {msr:#x}");
            assert!(!faulted || rig.vpmu.read_msr(msr) == before);
        }
    }
}

#[test]
fn a_refused_write_is_a_loss_if_it_would_have_started_something() {
    const ENABLE: u64 = 1 << 22;
    for (vendor, msr, value, is_loss) in [
        // As Linux does on Alder Lake, for top-down metrics.
        (Vendor::Intel, 0x38f, 1 << 48 | 1, true),
        (Vendor::Intel, 0x38d, 0x3000, true),
        (Vendor::Intel, 0x1d9, 0xc0, true),
        (Vendor::Intel, 0x186, 1 << 21 | ENABLE, true),
        (Vendor::Intel, 0x186, 1 << 21, false),
        (Vendor::Intel, 0x4c1, RANGE, false),
        (Vendor::Amd, 0xc001_020a, ENABLE, true),
        (Vendor::Amd, 0xc001_020b, ENABLE, false),
    ] {
        let mut rig = Rig::new(vendor, 6);
        let source = FakeSource(rig.host.clone());
        rig.vpmu = Vpmu::new(Layout::new(vendor, 2, |_| true), Box::new(source));
        assert_eq!(rig.vpmu.write_msr(msr, value), Err(Fault));
        assert_eq!(
            rig.vpmu.is_start(msr, value),
            is_loss,
            "{value:#x} to MSR {msr:#x}"
        );
    }
}

#[test]
fn intel_narrow_writes_extend_their_sign() {
    let mut rig = Rig::new(Vendor::Intel, 6);
    rig.write(0xc1, 0x1234_8000_0000);
    assert_eq!(rig.count(0), 0xffff_8000_0000);
    rig.write(0xc1, 0x1234_7000_0000);
    assert_eq!(rig.count(0), 0x7000_0000);
}

#[test]
fn amd_reserved_bits_read_as_zero() {
    let kept_bits = [
        (0xc001_0200, 0x30f_ffd7_ffff),
        (0xc001_0201, RANGE - 1),
        (0xc000_0301, 0x3f),
        (0xc000_0300, 0),
    ];
    for (msr, kept) in kept_bits {
        let mut rig = Rig::new(Vendor::Amd, 6);
        rig.write(msr, u64::MAX);
        assert_eq!(rig.vpmu.read_msr(msr), Ok(kept), "MSR {msr:#x}");
    }
}

#[test]
fn amd_legacy_registers_are_aliases() {
    let mut rig = Rig::new(Vendor::Amd, 6);
    rig.write(0xc001_0003, INSTRUCTIONS);
    rig.write(0xc001_0007, 5);
    rig.run(1);
    assert_eq!(rig.vpmu.read_msr(0xc001_0206), Ok(INSTRUCTIONS));
    assert_eq!(rig.vpmu.read_msr(0xc001_0207), Ok(1005));
}

#[test]
fn counters_past_the_last_do_not_exist() {
    for vendor in VENDORS {
        let mut rig = Rig::new(vendor, 6);
        for msr in [0xc1 + 6, 0x186 + 6, 0x4c1 + 6, 0x30b, 0xc001_020c] {
            assert_eq!(rig.vpmu.read_msr(msr), Err(Fault));
            assert_eq!(rig.vpmu.write_msr(msr, 0), Err(Fault));
        }
        for index in [6, 256, 1 << 31, u32::MAX] {
            assert_eq!(rig.vpmu.rdpmc(index), Err(Fault));
        }
    }
}

#[test]
fn cpuid_hides_what_the_source_lacks() {
    let mut cpuid = Cpuid(Vec::new());
    cpuid.advertise(&Rig::new(Vendor::Intel, 6).layout);
    let leaf = *cpuid.leaf(0xa);
    assert_eq!(
        (leaf.eax, leaf.ebx, leaf.edx),
        (0x0730_0602, 0b001_1100, 0x602)
    );
    cpuid.hide_pmu();
    assert_eq!(cpuid.leaf(0xa).eax, 0);
}

#[test]
fn only_a_change_of_vendor_costs_the_hypercalls() {
    const SEND_IPI: u32 = 1 << 11;
    let mut cpuid = Cpuid(Vec::new());
    cpuid.impersonate(Identity::Skylake);
    cpuid.leaf(0x4000_0001).eax = SEND_IPI;
    cpuid.impersonate(Identity::SapphireRapids);
    assert_eq!(cpuid.leaf(0x4000_0001).eax, SEND_IPI);
    cpuid.impersonate(Identity::Generic(Vendor::Amd));
    assert_eq!(cpuid.leaf(0x4000_0001).eax, 0);
}

#[test]
fn amd_counts_after_linuxs_reset_for_a_tool_that_knows_no_global_control() {
    let all = (1 << COUNTERS) - 1;
    let mut rig = Rig::new(Vendor::Amd, 6);
    rig.enable(0);
    rig.acknowledge(1 << 58 | all);
    rig.select(0, INSTRUCTIONS);
    rig.run(3);
    assert_eq!(rig.count(0), 3000);

    // A handler that finds all counters overflowed keeps them stopped.
    rig.enable(0);
    rig.acknowledge(all);
    rig.run(3);
    assert_eq!(rig.count(0), 3000);
}
