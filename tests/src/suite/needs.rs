//! What a test may need of its host.

use std::sync::LazyLock;

use tallyvm_images::lab::Flavour;
use tallyvm_machine::host::{answers_rdpmc, counters};

use crate::lab::uses_labs;
use crate::{cpu, host, stock_kernels};

/// What a test needs beyond its suite's host.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Needs {
    /// Nothing.
    Nothing,
    /// Hardware counters.
    Counters,
    /// Hardware counters for the profiler, beside a guest that takes all that it can.
    SpareCounters,
    /// The modelled PMU's exactness, or a host whose settings may be changed.
    Lab,
    /// A lab with the host's module.
    Module,
    /// A lab without it.
    NoModule,
    /// A host on which tallyvm gets to serve every RDPMC.
    ServedRdpmc,
    /// A lab that is such a host.
    Rdpmc,
    /// A KVM that makes RDPMC fault in a guest without a PMU.
    StrictKvm,
    /// QEMU, to start a lab of its own.
    Emulator,
    /// Hardware counters, and a stock kernel other than the default.
    OtherKernel,
    /// A lab with an AMD CPU.
    AmdLab,
    /// A lab with that CPU's model number. On a Core's or a Xeon's, likwid wants an uncore.
    Goldmont,
}

static ANSWERS_RDPMC: LazyLock<bool> = LazyLock::new(|| answers_rdpmc().unwrap_or(false));

impl Needs {
    /// Why this host will not do.
    pub(super) fn lack(self) -> Option<&'static str> {
        match self {
            Self::SpareCounters | Self::NoModule if host::has_module() => {
                Some("needs a host without the module")
            }
            Self::OtherKernel if stock_kernels().len() < 2 => Some("needs two stock kernels"),
            Self::Counters | Self::SpareCounters | Self::OtherKernel if counters().is_err() => {
                Some("needs hardware counters")
            }
            Self::AmdLab if cpu::is_intel() => Some("needs an AMD CPU"),
            Self::Goldmont if std::arch::x86_64::__cpuid(1).eax != 0x506c9 => {
                Some("needs signature=506c9")
            }
            Self::Lab
            | Self::AmdLab
            | Self::Goldmont
            | Self::Rdpmc
            | Self::Module
            | Self::NoModule
                if Flavour::current().is_none() =>
            {
                Some("needs a lab: set TALLYVM_TEST_LAB")
            }
            Self::Module if !host::has_module() => Some("needs the host's module"),
            Self::ServedRdpmc | Self::Rdpmc if !host::has_module() && *ANSWERS_RDPMC => {
                Some("needs Linux 6.9, or the host's module")
            }
            Self::StrictKvm if *ANSWERS_RDPMC => Some("needs Linux 6.9"),
            Self::Emulator if !uses_labs() => Some("needs QEMU: set TALLYVM_TEST_LAB"),
            _ => None,
        }
    }
}
