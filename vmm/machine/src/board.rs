//! The parts of a machine that all of its threads share.

use std::sync::{Arc, Mutex};

use kvm_ioctls::VmFd;
use tallyvm_jail::Role;
use vpmu_core::Cpuid;
use vpmu_kvm::VmPmu;

use crate::boot::Boot;
use crate::devices::virtio::{Block, Net};
use crate::devices::{Bus, BusState, chipset};
use crate::ending::Ending;
use crate::error::{Error, Result};
use crate::memory::Memory;
use crate::vcpu_state;

pub(crate) struct Board {
    pub(crate) is_linux: bool,
    pub(crate) boot: Boot,
    /// What every vCPU has in common.
    pub(crate) cpuid: Cpuid,
    pub(crate) tsc_khz: u32,
    /// The registers that hold a vCPU's state.
    pub(crate) msrs: Vec<u32>,
    pub(crate) vm: Arc<VmFd>,
    pub(crate) memory: Memory,
    pub(crate) bus: Bus,
    pub(crate) disks: Vec<Arc<Mutex<Block>>>,
    pub(crate) nets: Vec<Arc<Mutex<Net>>>,
    /// Whether part of the guest's state is outside: in a file server, or in a session.
    pub(crate) is_tied_to_host: bool,
    pub(crate) pmu: Arc<VmPmu>,
    pub(crate) ending: Arc<Ending>,
    pub(crate) on_reset: Option<Box<dyn Fn() + Send + Sync>>,
    /// There if `on_reset` is.
    pub(crate) power_on: Option<PowerOn>,
    pub(crate) is_jailed: bool,
}

/// The state in which a machine starts to boot.
pub(crate) struct PowerOn {
    pub(crate) vcpus: Vec<vcpu_state::State>,
    pub(crate) chipset: chipset::State,
    pub(crate) bus: BusState,
}

impl Board {
    pub(crate) fn jail(&self, role: Role) -> Result<()> {
        match self.is_jailed {
            true => Ok(tallyvm_jail::enter(role)?),
            false => Ok(()),
        }
    }

    pub(crate) fn power_on(&self) -> Result<&PowerOn> {
        self.power_on
            .as_ref()
            .ok_or_else(|| Error::refused("reboot this machine"))
    }
}
