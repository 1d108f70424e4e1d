//! The family and model that a guest is shown. Linux and perf choose their PMU code by them.

use crate::cpuid::{Cpuid, EXTENDED_FEATURES, EXTENDED_VENDOR, FEATURES, VENDOR};
use crate::event::Vendor;

const KVM_FEATURES: u32 = 0x4000_0001;
/// KVM's PV_UNHALT, PV_SEND_IPI and PV_SCHED_YIELD: the features that make hypercalls.
const KVM_HYPERCALL_FEATURES: u32 = 1 << 7 | 1 << 11 | 1 << 13;
const ECX_PCID: u32 = 1 << 17;

const INTEL: [[u8; 4]; 3] = [*b"Genu", *b"ineI", *b"ntel"];
const AMD: [[u8; 4]; 3] = [*b"Auth", *b"enti", *b"cAMD"];

/// Linux mitigates MMIO stale data and Retbleed on this model, and neither its PMU driver nor
/// perf knows it.
const LAKEFIELD: u32 = 0x0008_06a1;

/// A CPU that the guest can be told it runs on, in place of the host's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Identity {
    /// For Intel, a model that no kernel knows, so that it expects architectural events only.
    /// For AMD, whose events depend on the family, Zen 2.
    Generic(Vendor),
    /// Intel family 6, model 0x55.
    Skylake,
    /// Intel family 6, model 0x8f.
    SapphireRapids,
}

impl Identity {
    /// Who makes it.
    pub fn vendor(self) -> Vendor {
        match self {
            Self::Generic(vendor) => vendor,
            Self::Skylake | Self::SapphireRapids => Vendor::Intel,
        }
    }

    fn signature(self) -> u32 {
        match self {
            Self::Generic(Vendor::Intel) => 0x000f_06e0,
            Self::Generic(Vendor::Amd) => 0x0083_0f10,
            Self::Skylake => 0x0005_0654,
            Self::SapphireRapids => 0x0008_06f8,
        }
    }
}

impl Cpuid {
    /// Changes the vendor, family and model. The features stay the host's.
    pub fn impersonate(&mut self, identity: Identity) {
        let (name, extended_signature) = match identity.vendor() {
            Vendor::Intel => (INTEL, 0),
            Vendor::Amd => (AMD, identity.signature()),
        };
        let name = name.map(u32::from_le_bytes);
        if self.leaf(VENDOR).ebx != name[0] {
            // The guest would make hypercalls with the other vendor's instruction. KVM
            // mends that by writing to the guest's text, which is read-only.
            self.leaf(KVM_FEATURES).eax &= !KVM_HYPERCALL_FEATURES;
        }
        for function in [VENDOR, EXTENDED_VENDOR] {
            let leaf = self.leaf(function);
            [leaf.ebx, leaf.edx, leaf.ecx] = name;
        }
        self.leaf(FEATURES).eax = identity.signature();
        self.leaf(EXTENDED_FEATURES).eax = extended_signature;
    }

    /// Replaces an Intel model number for which Linux or perf would expect more than the virtual
    /// PMU has: top-down metrics from Ice Lake on, and a PMU for each kind of core on hybrids.
    /// The guest keeps the mitigations that Linux would have chosen by that number.
    /// Returns whether it was replaced.
    pub fn fit_model_number(&mut self) -> bool {
        if self.leaf(VENDOR).ebx != u32::from_le_bytes(INTEL[0]) {
            return false;
        }
        let features = self.leaf(FEATURES);
        let generic = Identity::Generic(Vendor::Intel).signature();
        features.eax = match family_and_model(features.eax) {
            _ if is_before_ice_lake(features.eax) => return false,
            // Ice Lake and Rocket Lake.
            (6, 0x6a | 0x6c | 0x7d | 0x7e | 0x9d | 0xa7) => LAKEFIELD,
            // Alder Lake and Raptor Lake. For an erratum in INVLPG, Linux does without PCIDs.
            (6, 0x97 | 0x9a | 0xb7 | 0xba | 0xbe | 0xbf) => {
                features.ecx &= !ECX_PCID;
                generic
            }
            // Later flaws are told by IA32_ARCH_CAPABILITIES, or assumed in any guest.
            _ => generic,
        };
        true
    }

    /// Shows a model that rr knows, and whose branch events are the exact source's: Skylake, or
    /// the nearest Zen for which Linux chooses the host's mitigations.
    pub fn fit_model_to_exact_source(&mut self) {
        const ZEN_1: u32 = 0x0080_0f12;
        const ZEN_3: u32 = 0x00a0_0f11;
        let vendor = self.leaf(VENDOR).ebx.to_le_bytes();
        if vendor == INTEL[0] {
            self.leaf(FEATURES).eax = Identity::Skylake.signature();
        } else if vendor == AMD[0] {
            let signature = match family_and_model(self.leaf(FEATURES).eax) {
                (0x17, ..0x30) => ZEN_1,
                (0x17, _) => Identity::Generic(Vendor::Amd).signature(),
                (0x19.., _) => ZEN_3,
                _ => return,
            };
            self.leaf(FEATURES).eax = signature;
            self.leaf(EXTENDED_FEATURES).eax = signature;
        }
    }
}

fn family_and_model(signature: u32) -> (u32, u32) {
    let family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
    (family, signature >> 4 & 0xf | signature >> 12 & 0xf0)
}

/// Whether an Intel CPU with this value of CPUID.01H:EAX has the PMU of Skylake, or an older one.
pub fn is_before_ice_lake(signature: u32) -> bool {
    // Up to Cannon Lake; Kaby and Comet Lake; Knights Mill; Atoms up to Tremont.
    matches!(
        family_and_model(signature),
        (
            6,
            ..=0x66 | 0x8e | 0x9e | 0xa5 | 0xa6 | 0x85 | 0x75 | 0x7a | 0x86 | 0x8a | 0x96 | 0x9c
        )
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The signature that a guest sees, and whether it has PCIDs.
    fn shown(vendor: Vendor, signature: u32) -> (u32, bool) {
        let mut cpuid = Cpuid(Vec::new());
        cpuid.impersonate(Identity::Generic(vendor));
        (cpuid.leaf(FEATURES).eax, cpuid.leaf(FEATURES).ecx) = (signature, ECX_PCID);
        let was_replaced = cpuid.fit_model_number();
        let features = cpuid.leaf(FEATURES);
        assert_eq!(was_replaced, features.eax != signature);
        (features.eax, features.ecx == ECX_PCID)
    }

    #[test]
    fn a_model_number_stays_only_if_its_pmu_is_the_virtual_one() {
        let generic = 0xf06e0;
        for (host, guest) in [
            (0x306f2, (0x306f2, true)),   // Haswell
            (0x50657, (0x50657, true)),   // Cascade Lake
            (0x906c0, (0x906c0, true)),   // Tremont
            (0x606a6, (LAKEFIELD, true)), // Ice Lake
            (0x806f8, (generic, true)),   // Sapphire Rapids
            (0x906a3, (generic, false)),  // Alder Lake
            (0xa06a4, (generic, true)),   // Meteor Lake
            (0x400f10, (generic, true)),  // Diamond Rapids, of family 19
        ] {
            assert_eq!(shown(Vendor::Intel, host), guest, "{host:#x}");
        }
        assert_eq!(shown(Vendor::Amd, 0xb40f40), (0xb40f40, true));
    }

    #[test]
    fn the_exact_source_shows_a_model_that_rr_knows() {
        for (vendor, host, guest) in [
            (Vendor::Intel, 0xf06e0, 0x50654),
            (Vendor::Amd, 0x810f81, 0x800f12), // Zen+
            (Vendor::Amd, 0x860f81, 0x830f10), // Zen 2
            (Vendor::Amd, 0xb40f40, 0xa00f11), // Zen 5
            (Vendor::Amd, 0x600f20, 0x600f20), // Piledriver
        ] {
            let mut cpuid = Cpuid(Vec::new());
            cpuid.impersonate(Identity::Generic(vendor));
            cpuid.leaf(FEATURES).eax = host;
            cpuid.fit_model_to_exact_source();
            assert_eq!(cpuid.leaf(FEATURES).eax, guest, "{host:#x}");
        }
    }
}
