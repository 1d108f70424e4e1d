//! Segment descriptors (Intel SDM volume 3A, 3.4.5).

use kvm_bindings::kvm_segment;

/// An entry of a GDT or an LDT.
#[derive(Clone, Copy, Debug)]
pub struct Descriptor(pub u64);

impl Descriptor {
    /// The segment register after loading this descriptor through `selector`.
    pub fn load(self, selector: u16) -> kvm_segment {
        const ACCESSED: u8 = 1;
        let bits = |first: u32, count: u32| self.0 >> first & ((1 << count) - 1);
        let flag = |bit| bits(bit, 1) as u8;
        let limit = (bits(0, 16) | bits(48, 4) << 16) as u32;
        kvm_segment {
            base: bits(16, 24) | bits(56, 8) << 24,
            limit: if flag(55) == 1 {
                limit << 12 | 0xfff
            } else {
                limit
            },
            selector,
            type_: bits(40, 4) as u8 | ACCESSED,
            s: flag(44),
            dpl: bits(45, 2) as u8,
            present: flag(47),
            avl: flag(52),
            l: flag(53),
            db: flag(54),
            g: flag(55),
            unusable: 1 - flag(47),
            padding: 0,
        }
    }
}

pub(crate) fn paging(sregs: &kvm_bindings::kvm_sregs) -> vpmu_guest::PagingRegisters {
    vpmu_guest::PagingRegisters {
        cr0: sregs.cr0,
        cr3: sregs.cr3,
        cr4: sregs.cr4,
        efer: sregs.efer,
    }
}
