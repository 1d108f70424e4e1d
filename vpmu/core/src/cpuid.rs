//! What CPUID must say for a guest's stock driver to bind to the virtual PMU, or to none.

use serde::{Deserialize, Serialize};

use crate::bank::COUNTER_WIDTH;
use crate::event::Vendor;
use crate::layout::{BranchTrace, Layout};
use crate::model::intel;
use crate::paravirt;
use crate::stack::STACK_DEPTH;

pub(crate) const VENDOR: u32 = 0;
pub(crate) const FEATURES: u32 = 1;
const STRUCTURED_FEATURES: u32 = 7;
const INTEL_PERFMON: u32 = 0xa;
const INTEL_PT: u32 = 0x14;
const INTEL_ARCH_LBR: u32 = 0x1c;
const INTEL_PERFMON_EXTENDED: u32 = 0x23;
/// The first range of hypervisor leaves after KVM's.
const PARAVIRT: u32 = 0x4000_0100;
pub(crate) const EXTENDED_VENDOR: u32 = 0x8000_0000;
pub(crate) const EXTENDED_FEATURES: u32 = 0x8000_0001;
const AMD_IBS: u32 = 0x8000_001b;
const AMD_PERFMON: u32 = 0x8000_0022;

// Leaf 1.
const ECX_DTES64: u32 = 1 << 2;
const ECX_DS_CPL: u32 = 1 << 4;
const ECX_PDCM: u32 = 1 << 15;
const EDX_DS: u32 = 1 << 21;
// Leaf 7. Bus-lock detection goes because it is switched on through DEBUGCTL.
const EBX_PT: u32 = 1 << 25;
const ECX_BUS_LOCK_DETECT: u32 = 1 << 24;
const EDX_HYBRID: u32 = 1 << 15;
const EDX_ARCH_LBR: u32 = 1 << 19;
// Leaf 0x8000_0001.
const ECX_IBS: u32 = 1 << 10;
const ECX_PERFCTR_CORE: u32 = 1 << 23;
const ECX_PERFCTR_NB: u32 = 1 << 24;
const ECX_PERFCTR_LLC: u32 = 1 << 28;
// Leaf 0x8000_0022.
const EAX_PERFMON_V2: u32 = 1;
const EAX_LBR_V2: u32 = 1 << 1;

/// One CPUID leaf.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the registers are named by the architecture")]
pub struct Leaf {
    /// The value of EAX that selects it.
    pub function: u32,
    /// The value of ECX that selects it, if ECX matters.
    pub index: Option<u32>,
    pub eax: u32,
    pub ebx: u32,
    pub ecx: u32,
    pub edx: u32,
}

/// A vCPU's CPUID table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cpuid(pub Vec<Leaf>);

impl Cpuid {
    /// The leaf, or its first subleaf; added as zeros if it is missing.
    pub fn leaf(&mut self, function: u32) -> &mut Leaf {
        let is_first = |leaf: &Leaf| leaf.function == function && leaf.index.unwrap_or(0) == 0;
        let place = self.0.iter().position(is_first).unwrap_or_else(|| {
            self.0.push(Leaf {
                function,
                ..Leaf::default()
            });
            self.0.len() - 1
        });
        &mut self.0[place]
    }

    /// Removes every kind of performance monitoring.
    pub fn hide_pmu(&mut self) {
        const LEAVES: [u32; 6] = [
            INTEL_PERFMON,
            INTEL_PT,
            INTEL_ARCH_LBR,
            INTEL_PERFMON_EXTENDED,
            AMD_IBS,
            AMD_PERFMON,
        ];
        self.0.retain(|leaf| !LEAVES.contains(&leaf.function));
        let features = self.leaf(FEATURES);
        features.ecx &= !(ECX_DTES64 | ECX_DS_CPL | ECX_PDCM);
        features.edx &= !EDX_DS;
        let structured = self.leaf(STRUCTURED_FEATURES);
        structured.ebx &= !EBX_PT;
        structured.edx &= !(EDX_HYBRID | EDX_ARCH_LBR);
        self.leaf(EXTENDED_FEATURES).ecx &=
            !(ECX_IBS | ECX_PERFCTR_CORE | ECX_PERFCTR_NB | ECX_PERFCTR_LLC);
    }

    /// Describes the virtual PMU, and no other.
    pub fn advertise(&mut self, layout: &Layout) {
        self.hide_pmu();
        let general = u32::from(layout.general);
        match layout.vendor {
            Vendor::Intel => {
                const VERSION: u32 = 2;
                let events = intel::EVENTS.len() as u32;
                self.extend_to(VENDOR, INTEL_PERFMON);
                let features = self.leaf(FEATURES);
                features.ecx |= ECX_PDCM;
                if let Some(format) = layout.branch_trace {
                    features.edx |= EDX_DS;
                    features.ecx |= ECX_DS_CPL;
                    features.ecx |= if format == BranchTrace::Wide {
                        ECX_DTES64
                    } else {
                        0
                    };
                }
                self.leaf(STRUCTURED_FEATURES).ecx &= !ECX_BUS_LOCK_DETECT;
                let perfmon = self.leaf(INTEL_PERFMON);
                perfmon.eax = VERSION | general << 8 | COUNTER_WIDTH << 16 | events << 24;
                perfmon.ebx = layout.hidden_events;
                perfmon.edx = u32::from(layout.fixed) | COUNTER_WIDTH << 5;
            }
            Vendor::Amd => {
                self.extend_to(EXTENDED_VENDOR, AMD_PERFMON);
                self.leaf(EXTENDED_FEATURES).ecx |= ECX_PERFCTR_CORE;
                let perfmon = self.leaf(AMD_PERFMON);
                perfmon.eax = EAX_PERFMON_V2;
                perfmon.ebx = general;
                if layout.has_lbr {
                    perfmon.eax |= EAX_LBR_V2;
                    perfmon.ebx |= (STACK_DEPTH as u32) << 4;
                }
            }
        }
    }

    /// Describes a paravirtual PMU with so many counters, and no other PMU.
    pub fn advertise_paravirt(&mut self, counters: u8, can_trace: bool) {
        self.hide_pmu();
        let signature = self.leaf(PARAVIRT);
        signature.eax = PARAVIRT + 1;
        [signature.ebx, signature.ecx, signature.edx] =
            paravirt::abi::SIGNATURE.map(u32::from_le_bytes);
        let features = self.leaf(PARAVIRT + 1);
        features.eax = paravirt::DOORBELL;
        features.ebx = counters.into();
        features.ecx = u32::from(can_trace) | paravirt::abi::CAN_RELOAD;
    }

    /// Adds branch stacks to that.
    pub fn advertise_paravirt_stacks(&mut self) {
        self.leaf(PARAVIRT + 1).ecx |= paravirt::abi::CAN_STACK;
    }

    fn extend_to(&mut self, range: u32, function: u32) {
        let last = &mut self.leaf(range).eax;
        *last = function.max(*last);
    }
}
